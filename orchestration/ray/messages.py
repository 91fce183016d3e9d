"""How Ray Train's workers reach the driver, which alone prints and logs. Each message is a tuple on a queue."""

import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import Any

from ray.util.queue import Empty, Queue

from hardneg.experiments.data.views import Progress
from hardneg.experiments.runs.state import EpochRecord
from hardneg.experiments.training.routines import Outcome
from hardneg.miners import InputError
from hardneg.orchestration.errors import WorkerError, WorkerLost

PROGRESS_SECONDS = 1.0  # between two messages of progress


class Reporter(logging.Handler):
    """The first worker's side: it sends progress, and what hardneg logs, without waiting for an answer."""

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self.queue = queue
        self._last_progress = 0.0

    def progress(self, task: str, done: int, total: int) -> None:
        """Send how far a task is, unless that was sent a moment ago."""
        if time.monotonic() > self._last_progress + PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            self.queue.actor.put.remote(("progress", task, done, total))

    def emit(self, record: logging.LogRecord) -> None:
        """Send a line of the log."""
        self.queue.actor.put.remote(("log", record.name, record.levelno, record.getMessage()))


class Listener(Thread):
    """The driver's side: it takes the messages while the main thread waits for Ray Train.

    Attributes:
        outcome: What the routine returned, once it has.
        error: The first error that a retry would only repeat.
        loss: Is set if the table actor was lost.
    """

    def __init__(self, queue: Queue, progress: Progress, on_epoch: Callable[[EpochRecord], None]) -> None:
        super().__init__(daemon=True)
        self.queue = queue
        self.progress = progress
        self.on_epoch = on_epoch
        self.outcome: Outcome | None = None
        self.error: Exception | None = None
        self.loss: WorkerLost | None = None
        self._finishing = False

    def run(self) -> None:
        """Take messages until `finish` is called. An error here interrupts the main thread."""
        try:
            while not (self._finishing and self.queue.empty()):
                with suppress(Empty):
                    self._take(self.queue.get(timeout=1))
        except Exception as error:
            self.error = self.error or error
            if not self._finishing:
                os.kill(os.getpid(), signal.SIGINT)

    def finish(self) -> Exception | None:
        """Take the messages that are left, and return the first error among all of them."""
        self._finishing = True
        self.join()
        return self.error

    def _take(self, message: tuple[Any, ...]) -> None:
        match message:
            case "progress", task, done, total:
                self.progress(task, done, total)
            case "log", name, level, text:
                logging.getLogger(name).log(level, "%s", text)
            case "epoch", record:
                self.on_epoch(record)
            case "outcome", outcome:
                self.outcome = outcome
            case "input error", text:
                self.error = self.error or InputError(text)
            case "table lost", cause:
                self.loss = WorkerLost("The table actor was lost.", cause)
            case "crash", text:
                self.error = self.error or WorkerError(text)
