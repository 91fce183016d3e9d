"""A run in MLflow."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hardneg.experiments import runs
from hardneg.experiments.job import Job
from hardneg.experiments.storage import redacted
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

        self.store, self.entities, self.errors = store, mlflow.entities, mlflow.exceptions
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "hardneg"
        try:
            with store.opening():
                self.client = mlflow.MlflowClient(store.uri)
                if self.client.get_experiment_by_name(name) is None:
                    self.client.create_experiment(name, store.artifacts and (store.artifacts / name).as_uri())
                self.experiment = self.client.get_experiment_by_name(name)
        except Exception as error:  # each kind of store raises its own
            raise InputError(f"Cannot use MLflow at {store}: {store.cause(error)}") from None
        if self.experiment.lifecycle_stage != "active":
            raise InputError(f"The MLflow experiment {name!r} is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME.")
        self.run_id, self.logged = "", 0
        self.missed: list[Record] = []

    @contextmanager
    def tracking(self, job: Job) -> Iterator[None]:
        """Find or create the job's run, and mark how it ended."""
        experiment, tag = self.experiment.experiment_id, job.run.record["id"]
        found = self.client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{tag}'")
        name = str(job.run).rpartition("/")[2]
        run = found[0] if found else self.client.create_run(experiment, tags={RUN_TAG: tag}, run_name=name)
        self.run_id = run.info.run_id
        settings = {key: value for key, value in job.recipe.flat().items() if not key.startswith("hardware.")}
        settings |= {"data.hash": job.digest} | {f"data.rows.{name}": count for name, count in job.counts().items()}
        new = [
            (key, redacted(str(value))[:LONGEST_VALUE]) for key, value in settings.items() if key not in run.data.params
        ]
        self.client.log_batch(self.run_id, params=[self.entities.Param(*pair) for pair in new])
        self.client.set_tag(self.run_id, "hardneg.folder", str(job.run))
        self.client.update_run(self.run_id, "RUNNING")
        self.logged = int(run.data.metrics.get("epoch", 0))
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        except self.errors.MlflowException as error:
            raise InputError(
                f"Training is complete, but MLflow at {self.store} failed: {self.store.cause(error)} "
                "Once it is back, the same command with the same --out finishes the run."
            ) from None
        finally:
            with suppress(self.errors.MlflowException):
                self.client.set_terminated(self.run_id, status)

    def log_epoch(self, record: Record) -> None:
        """A store that is down does not stop training: it gets the missed epochs with a later one."""
        if record["epoch"] > self.logged:
            self.missed.append(record)
        with suppress(self.errors.MlflowException):
            self._catch_up()

    def _catch_up(self) -> None:
        while self.missed:
            self._log(self.missed[0]["metrics"] | {"epoch": self.missed[0]["epoch"]}, self.missed[0]["epoch"])
            self.logged = self.missed.pop(0)["epoch"]

    def log_result(self, job: Job, result: dict[str, Any]) -> None:
        """MLflow shows a curve's last point, so the chosen weights' validation metrics go under `best/`."""
        self._catch_up()
        if "best/epoch" not in self.client.get_run(self.run_id).data.metrics:
            metrics = {f"test/{name}": value for name, value in result["test"].items()}
            metrics |= {f"best/val/{name}": value for name, value in result["val"].items()}
            self._log(metrics | {"best/epoch": result["best_epoch"]}, result["best_epoch"])
        with TemporaryDirectory() as folder:
            for name in (runs.RECIPE, runs.WEIGHTS, runs.REPORT):
                (Path(folder) / name).write_bytes(job.run.storage.read(name))
            (Path(folder) / runs.RESULT).write_bytes(runs.to_json(result))
            self.client.log_artifacts(self.run_id, folder)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        self.client.log_batch(self.run_id, [self.entities.Metric(k, v, now, step) for k, v in metrics.items()])
