"""The report and MLflow's pages, in Chromium."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.clusters import serving
from tests.samples import HARDNEG, family, sound_project, succeeds, tracked, twin_project, vector_project

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[only_loopback]).new_page()


@pytest.fixture
def ui(finished):
    with serving([*HARDNEG, "ui"]) as server:
        yield server


def test_the_report_shows_everything_without_fetching_anything(page, finished):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((finished / "report.html").as_uri())
    assert page.locator("svg").count() == 4 and len(fetched) == 1
    assert page.evaluate("document.images.length > 0 && [...document.images].every(image => image.naturalWidth)")
    page.set_viewport_size({"width": 420, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_mlflow_shows_the_run_and_its_report_on_loopback(page, finished, ui):
    (address, server), run = ui, tracked(finished)[1].info
    processes = [server, *server.children(recursive=True)]
    assert {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    assert len(processes) <= 3
    page.goto(url := f"{address}/#/experiments/{run.experiment_id}/runs/{run.run_id}")
    expect(page.get_by_text("test/recall_at_1", exact=True).first).to_be_visible(timeout=60_000)
    page.goto(f"{url}/artifacts/report.html")
    expect(page.frame_locator("iframe").get_by_text("Queries beside their negatives")).to_be_visible(timeout=60_000)


def test_a_sweeps_report_and_its_nested_runs(page, swept, ui):
    page.goto((swept[0] / "report.html").as_uri())
    assert page.locator("svg").count() == 3 and page.locator("table.heat").count() == 3
    parent, children = family(swept[0])
    done = [child.info.run_id for child in children if child.info.status == "FINISHED"]
    page.goto(f"{ui[0]}/#/compare-runs?runs={json.dumps(done)}&experiments={json.dumps([parent.info.experiment_id])}")
    expect(page.get_by_text("Parallel Coordinates Plot").first).to_be_visible(timeout=60_000)
    expect(page.get_by_text("planner.k", exact=True).first).to_be_visible(timeout=60_000)


def test_a_review_by_keyboard_survives_a_reload_and_comes_back_as_verdicts(page, tmp_path):
    succeeds(*twin_project(tmp_path), "--out", tmp_path / "out.csv")
    succeeds("audit", "draw", tmp_path / "out.csv", "--out", folder := tmp_path / "audit", "--budget", 5)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.goto((folder / "review.html").as_uri())
    expect(page.locator("#anchor p")).to_contain_text("</script><script>x")
    page.keyboard.press("p")
    page.locator("#reviewer").press_sequentially("=pun")  # these letters are no shortcuts here
    for key in ("Enter", "n", "u", "ArrowLeft", "N"):
        page.keyboard.press(key)
    page.reload()
    expect(page.locator("#status")).to_have_text("Pair 4 of 5. 3 answered.")
    with page.expect_download() as download:
        page.keyboard.press("e")
    download.value.save_as(tmp_path / "export.csv")
    assert "Added 3 new" in succeeds("audit", "add", folder, tmp_path / "export.csv") and not problems
    lines = [line.split(",")[2:5] for line in (folder / "verdicts.csv").read_text().splitlines()[1:]]
    assert lines == [[verdict, "'=pun", "person"] for verdict in ("positive", "negative", "negative")]


def test_the_review_shows_pictures_and_plays_sounds_without_fetching_anything(page, tmp_path):
    sound_project(tmp_path)
    table = pd.read_csv(tmp_path / "manifest.csv")[["id", "query", "reference"]]
    run = vector_project(tmp_path, table, *np.random.default_rng(0).normal(size=(2, len(table), 4)))
    succeeds(*run, "--out", tmp_path / "out.csv")
    succeeds("audit", "draw", tmp_path / "out.csv", "--out", tmp_path / "audit", "--budget", 3)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.set_viewport_size({"width": 420, "height": 800})
    page.goto((tmp_path / "audit/review.html").as_uri())
    page.keyboard.press("2")
    expect(page.locator("#candidate audio")).to_have_js_property("ended", True)
    expect(page.locator("#anchor img")).to_have_js_property("naturalWidth", 40)
    assert len([url for url in fetched if not url.startswith("data:")]) == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


@pytest.fixture
def review(page, tmp_path):
    """A page of four pairs, and a function that exports its answers and adds them."""
    succeeds(*twin_project(tmp_path), "--out", tmp_path / "out.csv")
    succeeds("audit", "draw", tmp_path / "out.csv", "--out", tmp_path / "audit", "--budget", 4)
    page.goto((tmp_path / "audit/review.html").as_uri())

    def export(name):
        with page.expect_download() as download:
            page.click("#export")
        download.value.save_as(tmp_path / name)
        return pd.read_csv(tmp_path / name)["verdict"].tolist()

    return export


def name_yourself(page, name):
    page.fill("#reviewer", name)
    page.keyboard.press("Enter")


def test_a_second_name_starts_its_own_answers(page, review):
    name_yourself(page, "Ann")
    page.keyboard.press("p")
    name_yourself(page, "Bob")
    expect(page.locator("#status")).to_have_text("Pair 1 of 4. 0 answered.")
    name_yourself(page, "ann")
    assert review("ann.csv") == ["positive"]


def test_a_name_after_an_export_keeps_the_answers_and_can_correct_them(page, review, tmp_path):
    page.keyboard.press("p")
    review("old.csv")
    name_yourself(page, "Ann")
    expect(page.locator("#status")).to_have_text("Pair 2 of 4. 1 answered.")
    for key in ("ArrowLeft", "n"):
        page.keyboard.press(key)
    review("new.csv")
    succeeds("audit", "add", tmp_path / "audit", tmp_path / "new.csv", tmp_path / "old.csv")
    result = json.loads((tmp_path / "audit/result.json").read_text())
    assert result["reviewed"] == 1 and result["disagreement"]["of"] == 0
    assert pd.read_csv(tmp_path / "audit/verdicts.csv")["verdict"].tolist() == ["negative"]


def test_no_key_overwrites_an_answer_after_a_skipped_pair(page, review):
    for key in ("ArrowRight", "p", "ArrowRight", "p", "n", "n", "u", "u"):
        page.keyboard.press(key)
    assert review("all.csv") == ["negative", "positive", "negative", "positive"]


def test_a_double_click_space_and_a_stray_name_record_nothing(page, review):
    page.dblclick("#positive")
    page.keyboard.press("Space")
    page.keyboard.type("Nunzia Pun", delay=50)
    assert review("one.csv") == ["positive"]
