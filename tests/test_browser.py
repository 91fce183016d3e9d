"""The report and MLflow's pages, in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.clusters import serving
from tests.samples import HARDNEG, family, tracked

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
