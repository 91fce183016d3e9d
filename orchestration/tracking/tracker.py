"""What is tracked, and the backlog that keeps it while MLflow is down."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from hardneg.experiments.io.json_files import read_json
from hardneg.experiments.io.storage import Storage, redacted
from hardneg.experiments.runs import folder
from hardneg.experiments.runs.state import EpochRecord
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners import InputError
from hardneg.orchestration.tracking.mlflow_runs import MlflowRuns
from hardneg.orchestration.tracking.store import TrackingStore

FORMAT, BACKLOG = 1, "untracked.json"
CALLS = ("open", "epoch", "once", "files", "end")  # of `MlflowRuns`
ALL = ("all",)  # calls wait when the store cannot be opened
LONGEST_VALUE = 6000
PATIENCE = 20  # after a failed call, the next one waits this many times as long as it took


class Tracker:
    """A store that fails never stops the work. Its calls wait in the folder, for this command or a later one."""

    def __init__(self, store: TrackingStore, folder: Storage, say: Callable[[str], None]) -> None:
        """A server that is merely down is let through. Any other fault is refused."""
        self.store, self.folder, self.say = store, folder, say
        self.backlog: list[list[Any]] = []
        self.runs: MlflowRuns | None = None
        self.down, self.stored, self.pauses = False, False, dict[tuple[str, ...], float]()
        try:
            self.runs = MlflowRuns(store, folder)
        except Exception as error:  # each kind of store raises its own
            if not (store.is_server and getattr(error, "get_http_status_code", int)() >= 500):
                raise InputError(f"Cannot use MLflow at {store}: {store.cause(error)}") from None
            self._went_down(error)

    @classmethod
    def catch_up(cls, store: TrackingStore, folder: Storage, say: Callable[[str], None]) -> None:
        """For a folder whose work is finished."""
        if BACKLOG in folder.names():
            with folder.locked(), cls(store, folder, say).sending():
                pass

    @contextmanager
    def sending(self) -> Iterator[Tracker]:
        """Enter it with the folder's lock. It takes over an earlier backlog, and makes a last try on leaving."""
        if BACKLOG in self.folder.names():
            content = read_json(self.folder, BACKLOG, FORMAT)
            if content["store"] != str(self.store) and not os.environ.get("MLFLOW_TRACKING_URI"):
                raise InputError(
                    f"{self.folder} holds points for MLflow at {content['store']}. Set MLFLOW_TRACKING_URI."
                )
            self.backlog, self.stored = [call for call in content["calls"] if call[0] in CALLS], True
        try:
            yield self
            self.pauses.clear()
            self.send()
        finally:
            if self.backlog:
                self.say(f"MLflow has not got everything. Once it works, repeat the command with --out {self.folder}")

    def open(
        self, key: str, name: str, parameters: dict[str, Any], folder: Storage, parent: TrackedRun | None = None
    ) -> TrackedRun:
        texts = {key: redacted(str(value))[:LONGEST_VALUE] for key, value in parameters.items()}
        self.send(["open", key, name, texts, {"hardneg.folder": str(folder)}, parent and parent.key])
        return TrackedRun(self, key, str(folder).removeprefix(str(self.folder)))

    def open_run(self, job: TrainingJob, name: str | None = None, parent: TrackedRun | None = None) -> TrackedRun:
        settings = {key: value for key, value in job.recipe.flat().items() if not key.startswith("hardware.")}
        settings |= {"data.hash": job.data.digest} | {
            f"data.rows.{split}": count for split, count in job.data.counts().items()
        }
        return self.open(
            job.run.record["id"], name or str(job.run).rpartition("/")[2], settings, job.run.storage, parent
        )

    def send(self, *calls: list[Any]) -> None:
        """Calls of one kind about one run keep their order. One that keeps failing holds up no others."""
        pending, start = [*self.backlog, *calls], time.monotonic()
        self.backlog = pending.copy()
        for call in pending:
            if any(self.pauses.get(lane, 0) > start for lane in (ALL, ("open", call[1]), tuple(call[:2]))):
                continue
            began = time.monotonic()
            try:
                self.runs = self.runs or MlflowRuns(self.store, self.folder)
                getattr(self.runs, call[0])(*call[1:])
                self.backlog.remove(call)
            except Exception as error:
                self.pauses[tuple(call[:2]) if self.runs else ALL] = began + PATIENCE * (time.monotonic() - began)
                self._went_down(error)
        with suppress(InputError):  # a full disk is the checkpoint's to report
            if self.backlog:
                content = {"format": FORMAT, "store": str(self.store), "calls": self.backlog}
                self.folder.write(BACKLOG, json.dumps(content).encode())
            elif self.stored:
                self.folder.delete(BACKLOG)
                self.say("MLflow has caught up.")
            self.down = self.stored = bool(self.backlog)

    def _went_down(self, error: Exception) -> None:
        if not self.down:
            self.say(f"MLflow at {self.store} failed, and gets its points later: {self.store.cause(error)[:300]}")
        self.runs, self.down = None, True


@dataclass(frozen=True)
class TrackedRun:
    """One MLflow run. Its files are `inside` the tracker's folder."""

    tracker: Tracker
    key: str
    inside: str

    @contextmanager
    def running(self) -> Iterator[TrackedRun]:
        """Marks how the run ended."""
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
        self.tracker.send(["end", self.key, status, {f"hardneg.{k}": v[:LONGEST_VALUE] for k, v in tags.items()}])

    def log_epochs(self, *records: EpochRecord) -> None:
        self.tracker.send(*(["epoch", self.key, record["epoch"], record["metrics"]] for record in records))

    def log_best(self, epoch: int, val: dict[str, float], test: dict[str, float]) -> None:
        """MLflow shows a curve's last point, so the chosen weights' validation metrics go under `best/`."""
        metrics = {f"best/val/{name}": value for name, value in val.items()} | {"best/epoch": epoch}
        self.tracker.send(["once", self.key, epoch, metrics | {f"test/{name}": value for name, value in test.items()}])

    def log_files(self, names: list[str], result: dict[str, Any]) -> None:
        self.tracker.send(["files", self.key, self.inside, names, result])

    def log_result(self, result: dict[str, Any]) -> None:
        self.log_best(result["best_epoch"], result["val"], result["test"])
        self.log_files([folder.RECIPE, folder.WEIGHTS, folder.REPORT], result)
