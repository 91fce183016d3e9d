"""Decides what is logged to MLflow, and keeps a backlog of it while MLflow is down."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from hardneg.experiments.io.json_files import read_json
from hardneg.experiments.io.storage import Storage, redacted
from hardneg.experiments.runs import folder
from hardneg.experiments.runs.state import EpochRecord
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners import InputError
from hardneg.orchestration.tracking.mlflow_runs import MlflowRuns
from hardneg.orchestration.tracking.store import TrackingStore

BACKLOG = "untracked.json"
FORMAT = 1  # of that file
METHODS = ("open", "epoch", "once", "files", "end")  # of `MlflowRuns`. A stored call may name no other

LONGEST_VALUE = 6000  # of a parameter or a tag, in characters
LONGEST_CAUSE = 300  # of a failure that is printed, in characters
BACKOFF_FACTOR = 20  # after a failed call, the next try waits this many times as long as the call took

# A call of `MlflowRuns`, as the backlog stores it: the method's name, the run's key, and then the other arguments.
Call = list[Any]

# Calls that must wait after a failure: those of one method for one run, as (method, key), or else `ALL_CALLS`.
CallGroup = tuple[str, ...]
ALL_CALLS: CallGroup = ("all",)

logger = logging.getLogger(__name__)


class Tracker:
    """Sends one folder's runs to MLflow.

    Once the work has begun, a store that fails never stops it. The calls that did not get through wait in the folder's
    `untracked.json`, for this command or a later one to send.

    Args:
        store: Where MLflow keeps its records.
        storage: The folder of a run or of a study.
        say: Is told when MLflow fails, and when it has caught up.

    Attributes:
        backlog: The calls that have not got through, oldest first.

    Raises:
        InputError: If the store cannot be used. A server that is merely down is no error, since it may come back.
    """

    def __init__(self, store: TrackingStore, storage: Storage, say: Callable[[str], None]) -> None:
        self.store = store
        self.storage = storage
        self.say = say
        self.backlog: list[Call] = []
        self._runs: MlflowRuns | None = None  # None after a failure, until the store is opened again
        self._failure_was_reported = False
        self._has_backlog_file = False
        self._paused_until: dict[CallGroup, float] = {}  # by `time.monotonic`
        try:
            self._runs = MlflowRuns(store, storage)
        except Exception as error:  # each kind of store raises its own
            if not (store.is_server and _is_server_error(error)):
                raise InputError(f"Cannot use MLflow at {store}: {store.cause(error)}") from None
            self._on_failure(error)

    @classmethod
    def catch_up(cls, store: TrackingStore, storage: Storage, say: Callable[[str], None]) -> None:
        """Send the backlog of a folder whose work is finished, if it has one. The arguments are those of the class."""
        if BACKLOG in storage.names():
            with storage.locked(), cls(store, storage, say).sending():
                pass  # leaving `sending` does the work

    @contextmanager
    def sending(self) -> Iterator[Tracker]:
        """Take over the backlog that an earlier command left, and make a last try to send everything on leaving.

        The folder's lock must be held meanwhile.

        Raises:
            InputError: If the backlog is meant for another store, and the user has named none.
        """
        if BACKLOG in self.storage.names():
            self._load_backlog()
        try:
            yield self
            self._paused_until.clear()
            self.send()
        finally:
            if self.backlog:
                self.say(f"MLflow has not got everything. Once it works, repeat the command with --out {self.storage}")

    def open(
        self, key: str, name: str, parameters: dict[str, Any], storage: Storage, parent: TrackedRun | None = None
    ) -> TrackedRun:
        """Start an MLflow run, or go on with the one that has this key, and return it.

        Args:
            key: The id in the run's run.json or study.json.
            name: What MLflow calls the run.
            parameters: Its settings. They are logged as text, without the secrets of any URI.
            storage: The run's own folder, which is the tracker's or lies inside it.
            parent: The run that it is a child of, if any.
        """
        texts = {setting: redacted(str(value))[:LONGEST_VALUE] for setting, value in parameters.items()}
        tags = {"hardneg.folder": str(storage)}
        parent_key = parent.key if parent else None
        self.send(["open", key, name, texts, tags, parent_key])
        subfolder = str(storage).removeprefix(str(self.storage))
        return TrackedRun(self, key, subfolder)

    def open_run(self, job: TrainingJob, name: str | None = None, parent: TrackedRun | None = None) -> TrackedRun:
        """Open the MLflow run of a training job, with its recipe and the sizes of its data as parameters.

        Args:
            job: A job whose run has been started.
            name: What MLflow calls the run. By default, the name of its folder.
            parent: The run of the study that the job is a trial of, if any.
        """
        parameters = {key: value for key, value in job.recipe.flat().items() if not key.startswith("hardware.")}
        parameters["data.hash"] = job.data.digest
        for split, count in job.data.counts().items():
            parameters[f"data.rows.{split}"] = count
        folder_name = str(job.run).rpartition("/")[2]
        return self.open(job.run.record["id"], name or folder_name, parameters, job.run.storage, parent)

    def send(self, *calls: Call) -> None:
        """Try the backlog and then these calls, and save all that did not get through.

        Calls of one method for one run keep their order. One that keeps failing holds up no others, except that a
        run's calls wait for its `open`.
        """
        self.backlog = [*self.backlog, *calls]
        # Pauses are judged by this one moment, or a call could overtake one of its group that has just failed.
        now = time.monotonic()
        for call in self.backlog.copy():
            if not self._is_paused(call, now):
                self._try_call(call)
        with suppress(InputError):  # a full disk is the checkpoint's to report
            self._save_backlog()

    def _is_paused(self, call: Call, now: float) -> bool:
        method, key, *_ = call
        groups = [ALL_CALLS, ("open", key), (method, key)]
        return any(self._paused_until.get(group, 0) > now for group in groups)

    def _try_call(self, call: Call) -> None:
        """Make a call and take it off the backlog or, if it fails, pause its group."""
        method, key, *arguments = call
        began = time.monotonic()
        try:
            if self._runs is None:
                self._runs = MlflowRuns(self.store, self.storage)
            getattr(self._runs, method)(key, *arguments)
            self.backlog.remove(call)
        except Exception as error:  # each kind of store raises its own
            store_is_open = self._runs is not None
            group = (method, key) if store_is_open else ALL_CALLS
            duration = time.monotonic() - began
            self._paused_until[group] = began + BACKOFF_FACTOR * duration
            self._on_failure(error)

    def _on_failure(self, error: Exception) -> None:
        """Tell the user, once for each outage, and have the next call open the store anew."""
        if not self._failure_was_reported:
            cause = self.store.cause(error)[:LONGEST_CAUSE]
            self.say(f"MLflow at {self.store} failed, and gets its points later: {cause}")
        self._failure_was_reported = True
        self._runs = None

    def _load_backlog(self) -> None:
        content = read_json(self.storage, BACKLOG, FORMAT)
        if content["store"] != str(self.store) and not os.environ.get("MLFLOW_TRACKING_URI"):
            raise InputError(f"{self.storage} holds points for MLflow at {content['store']}. Set MLFLOW_TRACKING_URI.")
        self.backlog = [call for call in content["calls"] if call[0] in METHODS]
        self._has_backlog_file = True
        logger.info("%s holds %d calls that MLflow has not got yet.", self.storage, len(self.backlog))

    def _save_backlog(self) -> None:
        """Write the backlog's file, or delete it once the backlog is empty."""
        if self.backlog:
            content = {"format": FORMAT, "store": str(self.store), "calls": self.backlog}
            self.storage.write(BACKLOG, json.dumps(content).encode())
        elif self._has_backlog_file:
            self.storage.delete(BACKLOG)
            self.say("MLflow has caught up.")
        self._has_backlog_file = bool(self.backlog)
        self._failure_was_reported = bool(self.backlog)


def _is_server_error(error: Exception) -> bool:
    """Return whether an error is MLflow's, with an HTTP status of 500 or more. A server that is down gives one."""
    get_status = getattr(error, "get_http_status_code", None)
    return get_status is not None and get_status() >= HTTPStatus.INTERNAL_SERVER_ERROR


@dataclass(frozen=True)
class TrackedRun:
    """One MLflow run. Its methods do not fail with MLflow: what does not get through joins the tracker's backlog.

    Attributes:
        tracker: Sends the calls.
        key: The id in the run's run.json or study.json.
        subfolder: Where its files lie within the tracker's folder. Empty if they lie in that folder itself.
    """

    tracker: Tracker
    key: str
    subfolder: str

    @contextmanager
    def running(self) -> Iterator[TrackedRun]:
        """End the run on leaving: as `KILLED` after an interrupt, `FAILED` after an error, and else `FINISHED`."""
        status = "FAILED"
        try:
            yield self
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            self.end(status)

    def end(self, status: str, /, **tags: str) -> None:
        """End the run.

        Args:
            status: One of MLflow's: `FINISHED`, `FAILED` or `KILLED`.
            **tags: Are set on the run, each with `hardneg.` before its name. One of them may be called `status` too.
        """
        own_tags = {f"hardneg.{name}": value[:LONGEST_VALUE] for name, value in tags.items()}
        self.tracker.send(["end", self.key, status, own_tags])

    def log_epochs(self, *records: EpochRecord) -> None:
        """Log the metrics of these finished epochs. An epoch that MLflow already has is skipped."""
        calls = [["epoch", self.key, record["epoch"], record["metrics"]] for record in records]
        self.tracker.send(*calls)

    def log_best(self, epoch: int, val: dict[str, float], test: dict[str, float]) -> None:
        """Log the metrics of the best epoch's weights.

        Args:
            epoch: The epoch that did best on validation data.
            val: Its validation metrics. They go under `best/`, since under `val/` MLflow shows a curve's last point.
            test: Its test metrics, or an empty dictionary.
        """
        metrics = {f"best/val/{name}": value for name, value in val.items()}
        metrics["best/epoch"] = epoch
        metrics |= {f"test/{name}": value for name, value in test.items()}
        self.tracker.send(["once", self.key, epoch, metrics])

    def log_files(self, names: list[str], result: dict[str, Any]) -> None:
        """Upload the files of these names from the run's folder, and `result` as its `result.json`."""
        self.tracker.send(["files", self.key, self.subfolder, names, result])

    def log_result(self, result: dict[str, Any]) -> None:
        """Log the best metrics in a training run's result, and upload it with the recipe, weights and report."""
        self.log_best(result["best_epoch"], result["val"], result["test"])
        self.log_files([folder.RECIPE, folder.WEIGHTS, folder.REPORT], result)
