"""Where the loop runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.job import Job
from hardneg.experiments.training.peers import Peers
from hardneg.experiments.training.table import Table

Record = dict[str, Any]  # an epoch's `epoch`, `stage` and `metrics`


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
    def in_process(
        cls, job: Job, progress: Progress = quiet, on_epoch: Callable[[Record], None] = _ignore
    ) -> "Runtime":
        table = Table(job.recipe.build("planner"), job.relations(), job.recipe.seed)
        return cls(Peers.alone(job.recipe.hardware.gpus_per_worker != 0), table, progress, on_epoch)
