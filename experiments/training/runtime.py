"""Where the loop runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.job import Job
from hardneg.experiments.training.table import Table
from hardneg.miners import InputError
from hardneg.miners.peers import Peers

Record = dict[str, Any]  # an epoch's `epoch`, `stage`, `best_epoch`, `warning` and `metrics`


def metrics_of(record: Record, group: str) -> dict[str, float]:
    """One group of an epoch's metrics, such as `val` or `seconds`, by their bare names and in order."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): value for name, value in record["metrics"].items() if name.startswith(prefix)}


def _ignore(record: Record) -> None:
    pass


@dataclass(frozen=True)
class Runtime:
    """The workers, the table that they share, and where the first of them sends news."""

    peers: Peers
    table: Table
    progress: Progress = quiet
    on_epoch: Callable[[Record], None] = _ignore

    @classmethod
    def in_process(cls, job: Job, progress: Progress = quiet, on_epoch: Callable[[Record], None] = _ignore) -> Runtime:
        if job.recipe.hardware.gpus_per_worker and not torch.cuda.is_available():
            raise InputError("hardware.gpus_per_worker asks for a GPU, but this machine has none.")
        table = Table(*job.table_arguments())
        return cls(Peers.alone(job.recipe.hardware.gpus_per_worker != 0), table, progress, on_epoch)
