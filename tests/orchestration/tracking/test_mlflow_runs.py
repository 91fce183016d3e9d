"""What reaches MLflow."""

import os

from hardneg.experiments.io.storage import Storage
from hardneg.orchestration.tracking.mlflow_runs import MlflowRuns
from hardneg.orchestration.tracking.store import TrackingStore


def test_any_name_is_logged_in_the_experiment_of_that_id(tmp_path, monkeypatch):
    store, folder = TrackingStore.from_environment(), Storage(tmp_path)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", number := MlflowRuns(store, folder).client.create_experiment("by id"))
    runs = MlflowRuns(store, folder)
    runs.open("key", "run", {"encoder.k@[0]": "1"}, {}, None)
    runs.epoch("key", 1, {"val/ndcg@10": 0.5, "val/a+b (%)/../": 0.25, "train/loss": 1.0})
    (run,) = runs.client.search_runs([number])
    assert run.data.metrics["val/ndcg_at_10"] == 0.5 and len(run.data.metrics) == 4 and len(run.data.params) == 1


def test_an_upload_has_longer_than_other_calls(tmp_path, monkeypatch):
    runs, timeouts = MlflowRuns(TrackingStore.from_environment(), Storage(tmp_path)), []
    upload = runs.client.log_artifacts

    def noted(*arguments):
        timeouts.append(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"])
        upload(*arguments)

    monkeypatch.setattr(runs.client, "log_artifacts", noted)
    runs.files("upload", "", [], {})
    assert [*timeouts, os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"]] == ["3600", "20"]
