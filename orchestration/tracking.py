"""Runs in MLflow."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hardneg.experiments import runs
from hardneg.experiments.job import Job
from hardneg.experiments.storage import Storage, redacted
from hardneg.experiments.training.runtime import Record
from hardneg.miners import InputError
from hardneg.orchestration import privacy
from hardneg.orchestration.tracking_store import TrackingStore

RUN_TAG = "hardneg.run"  # the folder's id, by which a resume finds its run again
LONGEST_VALUE = 6000


class Tracker:
    """Each method may be repeated: no run and no point is ever logged twice."""

    def __init__(self, store: TrackingStore) -> None:
        """Open the store and the experiment, or say why not."""
        privacy.silence_mlflow()
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        import mlflow

        self.store, self.entities, self.error = store, mlflow.entities, mlflow.exceptions.MlflowException
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "hardneg"
        try:
            with store.opening():
                self.client = mlflow.MlflowClient(store.uri)
                if self.client.get_experiment_by_name(name) is None:
                    kind = {"mlflow.experimentKind": "custom_model_development"}  # the UI's pages for training
                    self.client.create_experiment(name, store.artifacts and (store.artifacts / name).as_uri(), kind)
                self.experiment = self.client.get_experiment_by_name(name)
        except Exception as error:  # each kind of store raises its own
            raise InputError(f"Cannot use MLflow at {store}: {store.cause(error)}") from None
        if self.experiment.lifecycle_stage != "active":
            raise InputError(f"The MLflow experiment {name!r} is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME.")

    def open(self, key: str, name: str, parameters: dict[str, Any], tags: dict[str, str]) -> "Tracked":
        """Find the run with this key, or create it."""
        experiment = self.experiment.experiment_id
        found = self.client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{key}'")
        run = found[0] if found else self.client.create_run(experiment, tags={RUN_TAG: key}, run_name=name)
        texts = {key: redacted(str(value))[:LONGEST_VALUE] for key, value in parameters.items()}
        new = [self.entities.Param(key, text) for key, text in texts.items() if key not in run.data.params]
        self.client.log_batch(run.info.run_id, params=new, tags=[self.entities.RunTag(*tag) for tag in tags.items()])
        self.client.update_run(run.info.run_id, "RUNNING")
        return Tracked(self, run.info.run_id, set(run.data.metrics), int(run.data.metrics.get("epoch", 0)))

    def open_run(self, job: Job, name: str | None = None, parent: "Tracked | None" = None) -> "Tracked":
        settings = {key: value for key, value in job.recipe.flat().items() if not key.startswith("hardware.")}
        settings |= {"data.hash": job.digest} | {f"data.rows.{split}": count for split, count in job.counts().items()}
        tags = {"hardneg.folder": str(job.run)} | ({"mlflow.parentRunId": parent.id} if parent else {})
        return self.open(job.run.record["id"], name or str(job.run).rpartition("/")[2], settings, tags)


@dataclass
class Tracked:
    """One MLflow run. `known` are the metrics that it had when opened, and `logged` is its last epoch."""

    tracker: Tracker
    id: str
    known: set[str]
    logged: int
    missed: list[Record] = field(default_factory=list)

    @contextmanager
    def running(self) -> Iterator["Tracked"]:
        """Marks how the run ended."""
        status, store = "FAILED", self.tracker.store
        try:
            yield self
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        except self.tracker.error as error:
            raise InputError(
                f"MLflow at {store} failed: {store.cause(error)} No training is lost: once it is back, "
                "the same command with the same --out goes on."
            ) from None
        finally:
            with suppress(self.tracker.error):
                self.end(status)

    def end(self, status: str, /, **tags: str) -> None:
        for name, value in tags.items():
            self.tracker.client.set_tag(self.id, f"hardneg.{name}", value[:LONGEST_VALUE])
        self.tracker.client.set_terminated(self.id, status)

    def log_epoch(self, record: Record) -> None:
        """A store that is down does not stop training: it gets the missed epochs with a later one."""
        if record["epoch"] > max([self.logged, *(missed["epoch"] for missed in self.missed)]):
            self.missed.append(record)
        with suppress(self.tracker.error):
            self._catch_up()

    def log_best(self, epoch: int, val: dict[str, float], test: dict[str, float]) -> None:
        """MLflow shows a curve's last point, so the chosen weights' validation metrics go under `best/`."""
        self._catch_up()
        metrics = {f"best/val/{name}": value for name, value in val.items()} | {"best/epoch": epoch}
        metrics |= {f"test/{name}": value for name, value in test.items()}
        self._log({name: value for name, value in metrics.items() if name not in self.known}, epoch)
        self.known |= set(metrics)

    def log_files(self, storage: Storage, names: list[str], result: dict[str, Any]) -> None:
        with TemporaryDirectory() as folder:
            for name in names:
                (Path(folder) / name).write_bytes(storage.read(name))
            (Path(folder) / runs.RESULT).write_bytes(runs.to_json(result))
            self.tracker.client.log_artifacts(self.id, folder)

    def log_result(self, run: runs.Run, result: dict[str, Any]) -> None:
        self.log_best(result["best_epoch"], result["val"], result["test"])
        self.log_files(run.storage, [runs.RECIPE, runs.WEIGHTS, runs.REPORT], result)

    def _catch_up(self) -> None:
        while self.missed:
            self._log(self.missed[0]["metrics"] | {"epoch": self.missed[0]["epoch"]}, self.missed[0]["epoch"])
            self.logged = self.missed.pop(0)["epoch"]

    def _log(self, metrics: dict[str, float], step: int) -> None:
        now, metric = int(time.time() * 1000), self.tracker.entities.Metric
        self.tracker.client.log_batch(self.id, [metric(name, value, now, step) for name, value in metrics.items()])
