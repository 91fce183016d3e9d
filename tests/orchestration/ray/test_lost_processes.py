"""Real processes are killed in a step, in a refresh and while a checkpoint is written."""

import os
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from tests import clusters
from tests.samples import HARDNEG, assert_same_run, succeeds, tracked

slow = pytest.mark.slow
OWN = "encoder.use=own_encoder:Flat", "planner.use=graph", "planner.switch_epoch=2"


@pytest.fixture(scope="module")
def unbroken(pictures, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(pictures.parent)
        succeeds("train", pictures, *OWN, "--out", out := tmp_path_factory.mktemp("unbroken"), "--workers", 0)
    return out


class Held:
    """A run that stands still at each of `moments` in turn, until a test has killed something."""

    def __init__(self, pictures, folder, workers, environment=None):
        self.folder, self.pictures, self.environment = folder, pictures, environment
        self.arguments = [
            "train",
            pictures,
            *OWN,
            f"encoder.fail={folder}",
            "--out",
            folder / "run",
            "--workers",
            workers,
        ]

    def start(self, moment):
        (self.folder / moment).touch()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": self.environment}
        self.driver = subprocess.Popen([*HARDNEG, *map(str, self.arguments)], cwd=self.pictures.parent, **options)

    def worker(self):
        while not (link := self.folder / "pid").is_symlink():
            assert self.driver.poll() is None, self.driver.stdout.read()
            time.sleep(0.1)
        return psutil.Process(int(link.readlink().name))

    def kill(self, *processes, then=None):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for name in ("pid", "held"):
            (self.folder / name).unlink()
        if then:
            (self.folder / then).touch()

    def assert_ends_as(self, unbroken, tolerance):
        assert_same_run(self.folder / "run", unbroken, tolerance)
        client, run = tracked(self.folder / "run")
        assert [point.step for point in client.get_metric_history(run.info.run_id, "train/loss")] == [1, 2, 3, 4]
        assert run.info.status == "FINISHED" and not list(self.folder.glob("run/**/*.partial"))


@pytest.mark.parametrize("moment", [pytest.param("step", marks=slow), pytest.param("refresh", marks=slow), "write"])
def test_a_killed_driver_resumes_to_the_very_same_weights(moment, pictures, unbroken, tmp_path, monkeypatch):
    (run := Held(pictures, tmp_path, 0)).start(moment)
    run.kill(run.worker())
    run.driver.communicate()
    monkeypatch.setattr("os.fsync", os.fsync)  # the encoder wraps it
    monkeypatch.chdir(pictures.parent)
    assert "Resuming after epoch 1" in succeeds(*run.arguments)
    run.assert_ends_as(unbroken, 0)


@slow
@pytest.mark.parametrize("victim", ["worker", "table actor"])
def test_a_run_outlives_a_process_that_is_killed_at_each_moment(victim, pictures, unbroken, cluster, tmp_path):
    (run := Held(pictures, tmp_path, 2, cluster)).start("refresh")
    for then in ("step", "write", None):
        held = run.worker()
        tables = [p for p in held.parent().children() if "TableActor" in " ".join(command_of(p))]
        run.kill(*[held] if victim == "worker" else tables, then=then)
        if victim != "worker":  # its loss shows at the next call, so let that come before the next hold
            (tmp_path / str(then)).unlink(missing_ok=True)
            next(line for line in run.driver.stdout if "table actor was lost" in line)
            (tmp_path / str(then)).touch()
    output = run.driver.communicate(timeout=300)[0]
    assert run.driver.returncode == 0 and output.count("A worker was lost") == 3 * (victim == "worker"), output
    run.assert_ends_as(unbroken, 1e-4)


def command_of(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


@slow
def test_a_run_outlives_a_node_at_each_moment_on_the_workers_that_are_left(pictures, unbroken, tmp_path):
    (home := tmp_path / "home").mkdir()
    with clusters.running(home, [0, 1, 1, 1, 1]) as environment:
        (run := Held(pictures, tmp_path, 2, environment)).start("refresh")
        for then in ("step", "write", None):
            raylet = run.worker().parent()
            run.kill(raylet, *raylet.children(recursive=True), then=then)
        output = run.driver.communicate(timeout=400)[0]
    assert run.driver.returncode == 0 and "with 1 worker" in output, output
    run.assert_ends_as(unbroken, 1e-4)
