"""Disks, object stores and MLflow, when they fail."""

import os
import shutil
import sqlite3
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import requests

from hardneg.experiments.io import lease
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.runs import checkpoints
from hardneg.miners import Graph, InputError
from hardneg.orchestration.tracking import tracker
from hardneg.orchestration.tracking.store import TrackingStore
from tests import clusters
from tests.samples import assert_same_run, command, invoke, refuses, result_of, succeeds, tracked

ALONE, SECRET = ("--workers", 0), "hunter2"


def after_each_checkpoint(monkeypatch, action):
    save = checkpoints.save
    monkeypatch.setattr(checkpoints, "save", lambda run, state, *rest: [save(run, state, *rest), action(state.epoch)])


def stopped_after(epoch, *arguments):
    def stop(number):
        if number == epoch:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        after_each_checkpoint(patch, stop)
        result = invoke(*arguments)
    assert result.exit_code == 130, result.output
    return result.output


def steps(run, uri=None):
    client, found = tracked(run, uri)
    assert found.info.status == "FINISHED" and "test/recall_at_1" in found.data.metrics
    return [point.step for point in client.get_metric_history(found.info.run_id, "train/loss")]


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
    assert steps(tmp_path / "run") == [1, 2, 3, 4]
    (both / "checkpoints/epoch-0002.safetensors").write_bytes(b"")
    assert "No older checkpoint" in refuses("train", pictures, "--out", both, *ALONE)


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_says_so(pictures, finished, tmp_path):
    stopped_after(1, *(run := ("train", pictures, "--out", tmp_path, *ALONE)))
    (tmp_path / "checkpoints/.epoch-0003.safetensors.partial").symlink_to("/dev/full")
    message = refuses(*run)
    assert "No space left" in message and "goes on from the checkpoint of epoch 2" in message
    succeeds(*run)
    assert_same_run(tmp_path, finished)


def test_a_store_that_fails_for_a_while_gets_every_epoch_once(pictures, tracking_uri, tmp_path, monkeypatch):
    def meddle(epoch):
        if rename := {2: "metrics RENAME TO away", 4: "away RENAME TO metrics"}.get(epoch):
            with closing(sqlite3.connect(tracking_uri.removeprefix("sqlite:///"))) as store:
                store.execute(f"ALTER TABLE {rename}")

    after_each_checkpoint(monkeypatch, meddle)
    assert "MLflow has caught up" in succeeds("train", pictures, "--out", tmp_path, *ALONE)
    assert steps(tmp_path) == [1, 2, 3, 4] and not (tmp_path / tracker.BACKLOG).exists()


def assert_no_secret(folder, *outputs):
    texts = [file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()]
    assert texts and not any(SECRET.encode() in text for text in [*texts, *map(str.encode, outputs)])


def test_a_run_ends_while_its_server_is_down_and_a_later_command_tracks_it(
    pictures, tracking_uri, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{SECRET}@127.0.0.1:{clusters.free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    output = succeeds(*(run := ("train", pictures, "--out", tmp_path, *ALONE)))
    assert "MLflow at http://127.0.0.1" in output and "repeat the command" in output and result_of(tmp_path)
    assert_no_secret(tmp_path, output)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    assert "caught up" in succeeds(*run) and "caught up" not in succeeds(*run)
    client, found = tracked(tmp_path)
    assert steps(tmp_path) == [1, 2, 3, 4] and len(client.list_artifacts(found.info.run_id)) == 4


@pytest.mark.slow
def test_a_real_server_that_is_killed_and_comes_back_gets_the_missed_points(pictures, tmp_path, monkeypatch):
    server = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    options = {"cwd": tmp_path, "env": os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}}
    with ExitStack() as stack:
        address, _ = stack.enter_context(clusters.serving(server, port := clusters.free_port(), **options))
        actions = {2: stack.close, 4: lambda: stack.enter_context(clusters.serving(server, port, **options))}
        after_each_checkpoint(monkeypatch, lambda epoch: actions.get(epoch, int)())
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        assert "caught up" in succeeds("train", pictures, "--out", tmp_path / "run", *ALONE)
        assert steps(tmp_path / "run", address) == [1, 2, 3, 4]


@pytest.fixture(scope="module")
def bucket():
    """Makes URIs in a local S3 server. With a region and keys in the URI, the client asks no one else for them."""
    with (
        pytest.MonkeyPatch.context() as patch,
        clusters.serving([sys.executable, "-m", "moto.server", "--host", "127.0.0.1"]) as (address, _),
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        requests.put(f"{address}/bucket", timeout=10).raise_for_status()
        options = f"endpoint_override={address.removeprefix('http://')}&scheme=http&region=us-east-1"
        yield lambda name: f"s3://key:{SECRET}@bucket/{name}?{options}"


def downloaded(storage, folder):
    for name in [*storage.names(), *(f"checkpoints/{name}" for name in storage.names("checkpoints"))]:
        if "." in name[1:]:
            Storage(folder).write(name, storage.read(name))
    return folder


@pytest.mark.slow
def test_a_run_on_s3_resumes_on_ray_and_keeps_its_keys_to_itself(bucket, pictures, finished, cluster, tmp_path):
    output = stopped_after(2, *(run := ("train", pictures, "--out", bucket("run"))), *ALONE)
    done = command(*run, "--workers", 2, env=cluster | {"AWS_EC2_METADATA_DISABLED": "true"})
    assert "Resuming after epoch 2" in done.stdout and done.returncode == 0, done.stderr
    assert_same_run(copy := downloaded(Storage(bucket("run")), tmp_path / "copy"), finished, 1e-4)
    output += succeeds("mine", pictures.parent / "pairs.csv", "--model", bucket("run"), "--out", tmp_path / "out.csv")
    assert_no_secret(tmp_path, output, done.stdout, done.stderr, str(tracked(copy)[1]))


@pytest.mark.slow
def test_a_folder_on_s3_has_one_writer_and_outlives_a_dead_one(bucket, monkeypatch):
    monkeypatch.setattr(lease, "BEAT", 0.2)
    monkeypatch.setattr(lease, "STALE", 3)
    with (storage := Storage(bucket("locked"))).locked(), pytest.raises(InputError, match="Another command"):
        Storage(bucket("locked")).locked().__enter__()
    assert storage.names() == []
    storage.write(lease.FILE, b"of a command that died")
    with storage.locked():
        assert storage.read(lease.FILE) != b"of a command that died"


@pytest.mark.parametrize("settings", [[], ["planner.switch_epoch=1"], ["planner.memory=none", "planner.index=ivf"]])
def test_the_graph_planners_memory_survives_a_stop(settings, pictures, tmp_path):
    run = "train", pictures, "planner.use=graph", *settings, *ALONE, "--out"
    output = succeeds(*run, tmp_path / "unbroken")
    stopped_after(2, *run, tmp_path / "run")
    succeeds(*run, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert "4/4  graph" in output and ("index recall 1.000" in output) == ("planner.index=ivf" in settings)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("postgresql://db:5432/mlflow?user=me@corp&password=hunter2", "postgresql://db:5432/mlflow"),
        ("postgresql://me:a hunter2@db/mlflow?user=me@corp&password=hunter2", "postgresql://db/mlflow"),
        ("s3://key:a/b?hunter2@bucket/run", "s3://bucket/run"),
        ("https://hunter2@host", "https://host"),
        ("s3://bucket/run@v2", "s3://bucket/run@v2"),
    ],
)
def test_a_uri_is_shown_without_its_secrets(uri, shown):
    store = TrackingStore(uri)
    assert str(store) == shown and SECRET not in store.cause(
        OSError(f"{uri} failed at /?{uri.partition('?')[2] * ('=' in uri)}")
    )


def test_files_that_cannot_be_stored_hold_up_nothing_else(pictures, tracking_uri, tmp_path, monkeypatch):
    import mlflow

    (tmp_path / "artifacts").write_text("a file, where a folder should be")
    client = mlflow.MlflowClient(tracking_uri)
    experiment = client.create_experiment("unwritable", (tmp_path / "artifacts").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "unwritable")
    assert "has not got everything" in succeeds("train", pictures, "--out", tmp_path / "run", *ALONE)
    assert [run.info.status for run in client.search_runs([experiment])] == ["FINISHED"]


def test_a_run_that_gave_up_mining_resumes_without_it(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(Graph, "gives_up", lambda _, epoch, history: len(history) >= 2)
    run = "train", pictures, "planner.use=graph", *ALONE, "--out"
    stages = [
        line.split()[2] for line in succeeds(*run, tmp_path / "unbroken").splitlines() if line.startswith("epoch")
    ]
    assert stages == ["random", "graph", "random", "random"]
    stopped_after(3, *run, tmp_path / "run")
    succeeds(*run, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
