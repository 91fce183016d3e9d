"""Writes to MLflow. Each call may be repeated: no run and no point is ever logged twice."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hardneg.experiments.io.json_files import to_json
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.runs import folder
from hardneg.miners import InputError
from hardneg.orchestration import privacy
from hardneg.orchestration.tracking.store import TrackingStore

RUN_TAG = "hardneg.run"  # the folder's id, by which a resume finds its run again
TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
CALL_SECONDS, UPLOAD_SECONDS = "20", "3600"  # a server that hangs must not hold up training, but weights are large
LONGEST_NAME = 250


def mlflow_name(name: str) -> str:
    """Return a metric's or a setting's name in the characters that MLflow takes: `ndcg@10` is `ndcg_at_10`."""
    steps = re.sub(r"[^\w./ :-]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(step if step.strip(".") else "_" for step in steps).replace("..", "._")[:LONGEST_NAME]


@contextmanager
def _patient() -> Iterator[None]:
    """Lengthens our own timeout for an upload."""
    before = os.environ[TIMEOUT]
    os.environ[TIMEOUT] = UPLOAD_SECONDS if before == CALL_SECONDS else before
    try:
        yield
    finally:
        os.environ[TIMEOUT] = before


class MlflowRuns:
    """Runs are known by their folders' ids. What they already hold is read once, so make a new one after a failure."""

    def __init__(self, store: TrackingStore, folder: Storage) -> None:
        privacy.silence_mlflow()
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault(TIMEOUT, CALL_SECONDS)
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        import mlflow

        self.folder, self.entities = folder, mlflow.entities
        with store.opening():
            self.client = mlflow.MlflowClient(store.uri)
            experiment = self._experiment(store)
        if experiment.lifecycle_stage != "active":
            raise InputError(
                f"Its experiment {experiment.name!r} is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME."
            )
        self.experiment, self._runs = experiment.experiment_id, dict[str, Any]()

    def _experiment(self, store: TrackingStore) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            experiment = self.client.get_experiment(number)
            if name and name != experiment.name:
                raise InputError(
                    f"MLFLOW_EXPERIMENT_ID is that of {experiment.name!r}, but MLFLOW_EXPERIMENT_NAME is {name!r}."
                )
            return experiment
        name = name or "hardneg"
        if self.client.get_experiment_by_name(name) is None:
            kind = {"mlflow.experimentKind": "custom_model_development"}  # the UI's pages for training
            self.client.create_experiment(name, store.artifacts and (store.artifacts / name).as_uri(), kind)
        return self.client.get_experiment_by_name(name)

    def open(self, key: str, name: str, parameters: dict[str, str], tags: dict[str, str], parent: str | None) -> None:
        run = self._run(key, name)
        tags = tags | ({"mlflow.parentRunId": self._run(parent).info.run_id} if parent else {})
        parameters = {mlflow_name(name): text for name, text in parameters.items()}
        new = [self.entities.Param(name, text) for name, text in parameters.items() if name not in run.data.params]
        self.client.log_batch(run.info.run_id, params=new, tags=[self.entities.RunTag(*tag) for tag in tags.items()])
        self.client.update_run(run.info.run_id, "RUNNING")

    def epoch(self, key: str, number: int, metrics: dict[str, float]) -> None:
        if number > self._run(key).data.metrics.get("epoch", 0):
            self._log(key, metrics | {"epoch": number}, number)

    def once(self, key: str, step: int, metrics: dict[str, float]) -> None:
        logged = self._run(key).data.metrics
        self._log(key, {name: value for name, value in metrics.items() if mlflow_name(name) not in logged}, step)

    def files(self, key: str, inside: str, names: list[str], result: dict[str, Any]) -> None:
        with TemporaryDirectory() as scratch:
            for name in names:
                (Path(scratch) / name).write_bytes(self.folder.read(f"{inside}/{name}".lstrip("/")))
            (Path(scratch) / folder.RESULT).write_bytes(to_json(result))
            run_id = self._run(key).info.run_id
            with _patient():
                self.client.log_artifacts(run_id, scratch)

    def end(self, key: str, status: str, tags: dict[str, str]) -> None:
        for name, value in tags.items():
            self.client.set_tag(self._run(key).info.run_id, name, value)
        self.client.set_terminated(self._run(key).info.run_id, status)

    def _run(self, key: str, name: str | None = None) -> Any:
        if key not in self._runs:
            found = self.client.search_runs([self.experiment], f"tags.`{RUN_TAG}` = '{key}'")
            self._runs[key] = found[0] if found else self.client.create_run(self.experiment, None, {RUN_TAG: key}, name)
        return self._runs[key]

    def _log(self, key: str, metrics: dict[str, float], step: int) -> None:
        run, now = self._run(key), int(time.time() * 1000)
        metrics = {mlflow_name(name): value for name, value in metrics.items()}
        self.client.log_batch(run.info.run_id, [self.entities.Metric(*pair, now, step) for pair in metrics.items()])
        run.data.metrics.update(metrics)
