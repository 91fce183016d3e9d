"""Writes to MLflow. Each call may be repeated: no run and no point is ever logged twice.

MLflow is imported only once a client is made, since it reads its privacy settings on import.
"""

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

DEFAULT_EXPERIMENT = "hardneg"
RUN_TAG = "hardneg.run"  # holds the folder's id, by which a resume finds its run again
LONGEST_NAME = 250  # of a metric or a parameter, in characters

TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
CALL_SECONDS = "20"  # a server that hangs must not hold up training
UPLOAD_SECONDS = "3600"  # weights are large


def mlflow_name(name: str) -> str:
    """Return a metric's or a setting's name in the characters that MLflow takes: `ndcg@10` is `ndcg_at_10`."""
    name = name.replace("@", "_at_")
    name = re.sub(r"[^\w./ :-]", "_", name)
    # MLflow reads a name as a path, and refuses one that could lead out of its folder.
    segments = [segment if segment.strip(".") else "_" for segment in name.split("/")]
    name = "/".join(segments).replace("..", "._")
    return name[:LONGEST_NAME]


@contextmanager
def _upload_timeout() -> Iterator[None]:
    """Lengthen the timeout of MLflow's requests for a while, unless the user has set their own."""
    before = os.environ[TIMEOUT_VARIABLE]
    if before == CALL_SECONDS:
        os.environ[TIMEOUT_VARIABLE] = UPLOAD_SECONDS
    try:
        yield
    finally:
        os.environ[TIMEOUT_VARIABLE] = before


class MlflowRuns:
    """The MLflow runs of one folder: that of a run, or those of a study and its trials.

    Each run is known by a `key`, which is the id in its run.json or study.json. What a run already holds is read only
    once, so make a new instance after a call has failed.

    untracked.json stores calls of the public methods by name, with their arguments by position. So neither may change.

    Args:
        store: Where MLflow keeps its records.
        storage: The folder, from which files are uploaded.

    Raises:
        InputError: If the experiment is deleted, or the environment names two different ones. A store that cannot be
            reached raises its own kind of error.
    """

    def __init__(self, store: TrackingStore, storage: Storage) -> None:
        privacy.silence_mlflow()
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault(TIMEOUT_VARIABLE, CALL_SECONDS)
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        import mlflow

        self.storage = storage
        self.entities = mlflow.entities
        with store.opening():
            self.client = mlflow.MlflowClient(store.uri)
            experiment = self._find_or_create_experiment(store)
        if experiment.lifecycle_stage != "active":
            raise InputError(
                f"Its experiment {experiment.name!r} is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME."
            )
        self.experiment_id = experiment.experiment_id
        self._runs_by_key: dict[str, Any] = {}

    def open(self, key: str, name: str, parameters: dict[str, str], tags: dict[str, str], parent: str | None) -> None:
        """Create a run unless it exists, and mark it as running.

        Args:
            key: The run's key.
            name: What MLflow calls the run, if it is new.
            parameters: Its settings. One that the run already has keeps its value.
            tags: Its tags.
            parent: The key of the run that it is a child of, if any.
        """
        run = self._find_or_create_run(key, name)
        if parent:
            tags = tags | {"mlflow.parentRunId": self._run_id(parent)}
        parameters = {mlflow_name(setting): value for setting, value in parameters.items()}
        new_parameters = [
            self.entities.Param(setting, value)
            for setting, value in parameters.items()
            if setting not in run.data.params
        ]
        run_tags = [self.entities.RunTag(tag, value) for tag, value in tags.items()]
        self.client.log_batch(run.info.run_id, params=new_parameters, tags=run_tags)
        self.client.update_run(run.info.run_id, "RUNNING")

    def epoch(self, key: str, number: int, metrics: dict[str, float]) -> None:
        """Log the metrics of the epoch with this number, unless the run already has that epoch or a later one."""
        last_logged = self._find_or_create_run(key).data.metrics.get("epoch", 0)
        if number > last_logged:
            self._log_metrics(key, metrics | {"epoch": number}, step=number)

    def once(self, key: str, step: int, metrics: dict[str, float]) -> None:
        """Log metrics that have a single value, such as the test metrics, at a step. Those that the run has stay."""
        logged = self._find_or_create_run(key).data.metrics
        new_metrics = {name: value for name, value in metrics.items() if mlflow_name(name) not in logged}
        self._log_metrics(key, new_metrics, step)

    def files(self, key: str, subfolder: str, names: list[str], result: dict[str, Any]) -> None:
        """Upload files as a run's artifacts.

        Args:
            key: The run's key.
            subfolder: Where the files lie within the folder. Empty if they lie in the folder itself.
            names: The files' names.
            result: Is uploaded as `result.json`. The folder gets that file only afterwards.
        """
        with TemporaryDirectory() as scratch:
            for name in names:
                content = self.storage.read(f"{subfolder}/{name}".lstrip("/"))
                Path(scratch, name).write_bytes(content)
            Path(scratch, folder.RESULT).write_bytes(to_json(result))
            run_id = self._run_id(key)
            with _upload_timeout():
                self.client.log_artifacts(run_id, scratch)

    def end(self, key: str, status: str, tags: dict[str, str]) -> None:
        """Set these tags on a run, and end it with a status of MLflow's: `FINISHED`, `FAILED` or `KILLED`."""
        run_id = self._run_id(key)
        for name, value in tags.items():
            self.client.set_tag(run_id, name, value)
        self.client.set_terminated(run_id, status)

    def _find_or_create_experiment(self, store: TrackingStore) -> Any:
        """Return the experiment that the environment names, by its id or by its name, or else the default one."""
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if experiment_id:
            experiment = self.client.get_experiment(experiment_id)
            if name and name != experiment.name:
                raise InputError(
                    f"MLFLOW_EXPERIMENT_ID is that of {experiment.name!r}, but MLFLOW_EXPERIMENT_NAME is {name!r}."
                )
            return experiment

        name = name or DEFAULT_EXPERIMENT
        if self.client.get_experiment_by_name(name) is None:
            location = (store.artifacts / name).as_uri() if store.artifacts else None
            tags = {"mlflow.experimentKind": "custom_model_development"}  # so that the UI shows its pages for training
            self.client.create_experiment(name, artifact_location=location, tags=tags)
        return self.client.get_experiment_by_name(name)

    def _find_or_create_run(self, key: str, name: str | None = None) -> Any:
        if key not in self._runs_by_key:
            found = self.client.search_runs([self.experiment_id], f"tags.`{RUN_TAG}` = '{key}'")
            if found:
                self._runs_by_key[key] = found[0]
            else:
                self._runs_by_key[key] = self.client.create_run(self.experiment_id, tags={RUN_TAG: key}, run_name=name)
        return self._runs_by_key[key]

    def _run_id(self, key: str) -> str:
        """Return MLflow's own id of a run."""
        return self._find_or_create_run(key).info.run_id

    def _log_metrics(self, key: str, metrics: dict[str, float], step: int) -> None:
        run = self._find_or_create_run(key)
        milliseconds = int(time.time() * 1000)
        metrics = {mlflow_name(name): value for name, value in metrics.items()}
        points = [self.entities.Metric(name, value, milliseconds, step) for name, value in metrics.items()]
        self.client.log_batch(run.info.run_id, points)
        run.data.metrics.update(metrics)  # the run is not read again, so this copy must know what it holds
