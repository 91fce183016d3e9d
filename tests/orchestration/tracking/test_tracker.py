"""MLflow, when it fails."""

import os
import sqlite3
import sys
from contextlib import ExitStack, closing

import pytest

from hardneg.orchestration.tracking import tracker
from hardneg.orchestration.tracking.store import TrackingStore
from tests import clusters
from tests.samples import (
    SECRET,
    assert_no_secret,
    result_of,
    succeeds,
    tracked,
)
from tests.stopping import after_each_checkpoint, logged_epochs

ALONE = ("--workers", 0)


def test_a_store_that_fails_for_a_while_gets_every_epoch_once(pictures, tracking_uri, tmp_path, monkeypatch):
    def meddle(epoch):
        if rename := {2: "metrics RENAME TO away", 4: "away RENAME TO metrics"}.get(epoch):
            with closing(sqlite3.connect(tracking_uri.removeprefix("sqlite:///"))) as store:
                store.execute(f"ALTER TABLE {rename}")

    after_each_checkpoint(monkeypatch, meddle)
    assert "MLflow has caught up" in succeeds("train", pictures, "--out", tmp_path, *ALONE)
    assert logged_epochs(tmp_path) == [1, 2, 3, 4] and not (tmp_path / tracker.BACKLOG).exists()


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
    assert logged_epochs(tmp_path) == [1, 2, 3, 4] and len(client.list_artifacts(found.info.run_id)) == 4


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
        assert logged_epochs(tmp_path / "run", address) == [1, 2, 3, 4]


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
