"""The docs' examples run, their links resolve, and the API reference is up to date.

A block that follows the comment `<!-- tested -->` is part of its page's example:

- A `python` or `yaml` block is saved under the name in its first line.
- An `sh` block is run, a line at a time.
- A `text` block is what the last line of the `sh` block before it prints.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import samples

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
WITH_EXAMPLES = ["own-data.md", "mine.md", "audit.md", "runs.md", "recipes.md"]
TESTED_BLOCK = re.compile(r"^<!-- tested -->\n```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ANY_BLOCK = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    return TESTED_BLOCK.findall(page.read_text())


def save(block):
    name = block.splitlines()[0].removeprefix("# ")
    Path(name).write_text(block)


def run(line):
    """What a line prints. Python and hardneg run in this process, since starting another takes seconds."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "hardneg":
        return samples.succeeds(*arguments)
    if program == "python":
        runpy.run_path(arguments[0], run_name="__main__")
        return ""
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=True).stdout


def prose_of(page):
    return ANY_BLOCK.sub("", page.read_text())


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        numbered = (f"{anchor}-{number}" for number in range(1, len(anchors) + 1))
        anchors.add(next(name for name in (anchor, *numbered) if name not in anchors))
    return anchors


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Works in a new folder, and forgets the modules that are imported from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name, empty_folder, monkeypatch):
    _, make_pairs = blocks_of(DOCS / "own-data.md")[0]
    save(make_pairs)  # other pages refer to it
    printed = None
    for language, block in blocks_of(DOCS / name):
        if language == "sh":
            for line in block.splitlines():
                printed = run(line)
        elif language == "text":
            assert printed == block
        else:
            save(block)
            for module in empty_folder.glob("*.py"):  # another test may have imported one of the same name
                monkeypatch.delitem(sys.modules, module.stem, raising=False)
    assert printed is not None


def test_every_marked_block_is_run():
    for page in PAGES:
        marks = len(re.findall(r"^<!-- tested -->", page.read_text(), re.MULTILINE))
        assert marks == (len(blocks_of(page)) if page.name in WITH_EXAMPLES else 0), page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_architecture_names_real_files_and_definitions():
    prose = prose_of(DOCS / "architecture.md")
    for path in re.findall(r"`((?:miners|models|experiments|orchestration|tests|docs)/[\w/.]+)`", prose):
        assert (ROOT / path).exists(), path
    for name, path in re.findall(r"`([\w.]+)`\s+\(`([\w/]+\.py)`\)", prose):
        for part in name.split("."):
            assert re.search(rf"(def|class) {part}\b", (ROOT / path).read_text()), (name, path)


def test_the_api_reference_is_up_to_date():
    page = runpy.run_path(str(DOCS / "build_api.py"))["page"]
    assert (DOCS / "api.md").read_text() == page(), "Run: python docs/build_api.py"
