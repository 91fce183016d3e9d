"""A run that is stopped or damaged goes on to the same end."""

import shutil

import pytest

from hardneg.experiments.runs import checkpoints
from hardneg.experiments.runs.folder import Run
from hardneg.experiments.training import schedule
from hardneg.miners.distributed import WorkerGroup
from hardneg.miners.refresh import refresher
from tests.samples import (
    assert_same_run,
    refuses,
    succeeds,
)
from tests.stopping import logged_epochs, stopped_after

ALONE = ("--workers", 0)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda _: b""]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, pictures, finished, tmp_path):
    stopped_after(3, *(run := ("train", pictures, "--out", tmp_path / "run", *ALONE)))
    newest = tmp_path / "run/checkpoints/epoch-0003.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    both = shutil.copytree(tmp_path / "run", tmp_path / "both")
    assert "is damaged. Falling back to the checkpoint of epoch 2" in succeeds(*run)
    assert_same_run(tmp_path / "run", finished)
    assert logged_epochs(tmp_path / "run") == [1, 2, 3, 4]
    (both / "checkpoints/epoch-0002.safetensors").write_bytes(b"")
    assert "No older checkpoint" in refuses("train", pictures, "--out", both, *ALONE)


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_says_so(pictures, finished, tmp_path):
    stopped_after(1, *(run := ("train", pictures, "--out", tmp_path, *ALONE)))
    (tmp_path / "checkpoints/.epoch-0003.safetensors.partial").symlink_to("/dev/full")
    message = refuses(*run)
    assert "No space left" in message and "goes on from the checkpoint of epoch 2" in message
    succeeds(*run)
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize("settings", [[], ["planner.switch_epoch=1"], ["planner.memory=none"]])
def test_the_graph_planners_memory_survives_a_stop(settings, pictures, tmp_path):
    run = "train", pictures, "planner.use=graph", *settings, *ALONE, "--out"
    output = succeeds(*run, tmp_path / "unbroken")
    for position in [(0, 2), 2, (2, 4)]:
        stopped_after(position, *run, tmp_path / "run", "checkpoint_every=2")
    succeeds(*run, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert "4/4  graph" in output


def test_a_run_that_gave_up_mining_resumes_without_it(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(refresher, "is_overfitting", lambda history, *_: len(history) >= 2)
    run = "train", pictures, "planner.use=graph", *ALONE, "--out"
    stages = [
        line.split()[2] for line in succeeds(*run, tmp_path / "unbroken").splitlines() if line.startswith("epoch")
    ]
    assert stages == ["random", "graph", "random", "random"]
    stopped_after(3, *run, tmp_path / "run")
    succeeds(*run, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def history(run):
    """Each epoch's record without its times, and the report's examples."""
    state = checkpoints.final_state(Run.open(str(run)))
    metrics = [{key: value for key, value in r["metrics"].items() if "seconds" not in key} for r in state.history]
    return metrics, state.examples, state.step


@pytest.mark.parametrize("position", [(0, 1), (1, 3), (2, 2), (3, 4)])
def test_a_run_resumes_within_an_epoch(position, pictures, finished, tmp_path):
    run = "train", pictures, "--out", tmp_path, *ALONE
    stopped_after(position, *run, "checkpoint_every=1")
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == min(2, position[1])
    assert f"Resuming after step {position[1]} of epoch {position[0] + 1}." in succeeds(*run, "checkpoint_every=3")
    assert_same_run(tmp_path, finished)
    assert history(tmp_path) == history(finished) and logged_epochs(tmp_path) == [1, 2, 3, 4]
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_a_damaged_checkpoint_within_an_epoch_gives_way_too(pictures, finished, tmp_path):
    run = "train", pictures, "checkpoint_every=1", "--out", tmp_path, *ALONE
    stopped_after((1, 2), *run)
    (tmp_path / "checkpoints/step-0000002-of-epoch-0002.safetensors").write_bytes(b"cut")
    assert "Falling back to the checkpoint of step 1 of epoch 2" in succeeds(*run)
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize("seconds_a_step", [0.01, 2, 100, 1000])
def test_by_default_checkpoints_are_about_five_minutes_apart(seconds_a_step, monkeypatch):
    step = 0
    monkeypatch.setattr(schedule.time, "monotonic", lambda: step * seconds_a_step)
    timer = schedule.CheckpointSchedule(None, WorkerGroup.single(), 0)
    while not timer.is_due(step := step + 1):
        pass
    assert 300 <= step * seconds_a_step <= 300 + seconds_a_step


def test_a_run_that_fell_back_from_damaged_weights_can_be_stopped_again(pictures, tmp_path):
    run = "train", pictures, "checkpoint_every=1", "--out", tmp_path, *ALONE
    stopped_after(1, *run)
    (tmp_path / "checkpoints/best-0001.safetensors").write_bytes(b"cut")
    assert "Falling back to the start" in stopped_after((0, 1), *run)
    assert "Resuming after step 1 of epoch 1" in succeeds(*run)
