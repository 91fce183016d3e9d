"""What an installed copy holds and does, away from the checkout."""

import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.samples import result_of

ROOT = Path(__file__).parent.parent
PACKAGES = ["miners", "models", "experiments", "orchestration"]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's files, without anything that git ignores."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "A copy"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_every_file_of_the_four_packages(source, wheel):
    expected = {f"hardneg/{name}" for name in run("git", "ls-files", *PACKAGES, cwd=source).splitlines()}
    expected |= {"hardneg/__init__.py", "hardneg/__main__.py", "hardneg/py.typed"}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("hardneg/")} == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_runs_the_main_job_elsewhere(kind, source, wheel, tmp_path):
    """The new environment borrows this one's packages, but not its editable hardneg."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    target = wheel if kind == "wheel" else f"git+{source.as_uri()}"
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", target, cwd=tmp_path)
    assert str(tmp_path) in run(python, "-c", "import hardneg.miners as m; print(m.__file__)", cwd=tmp_path)
    run(tmp_path / "venv/bin/hardneg", "train", "earth", "epochs=3", "--out", "run", cwd=tmp_path)
    assert result_of(tmp_path / "run")["test"]["recall_at_1"] > 0.02
