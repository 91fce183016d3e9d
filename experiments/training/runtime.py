"""Where a trainer runs: among which workers, with which table, and to whom it reports."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.runs.state import EpochRecord
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners import InputError
from hardneg.miners.distributed import WorkerGroup
from hardneg.miners.refresh.store import LocalStore
from hardneg.miners.refresh.table import EmbeddingTable


def _ignore(record: EpochRecord) -> None:
    pass


def new_table(job: TrainingJob) -> EmbeddingTable:
    """Return an empty embedding table for the job's training rows."""
    epoch = job.first_epoch()
    store = LocalStore(len(epoch.relations), job.recipe.build("objective").metric)
    return EmbeddingTable(job.recipe.build("planner"), epoch, store)


@dataclass(frozen=True)
class Runtime:
    """A trainer's surroundings.

    Attributes:
        workers: This worker's place among all of them.
        table: The embedding table that they share.
        progress: Is told how far each task is.
        on_epoch: Is called on the first worker with each epoch's record, once its checkpoint is saved.
    """

    workers: WorkerGroup
    table: EmbeddingTable
    progress: Progress = quiet
    on_epoch: Callable[[EpochRecord], None] = _ignore

    @classmethod
    def in_process(
        cls, job: TrainingJob, progress: Progress = quiet, on_epoch: Callable[[EpochRecord], None] = _ignore
    ) -> Runtime:
        """Return the runtime of a single worker in this process, on a GPU if there is one and the recipe allows.

        Raises:
            InputError: If the recipe asks for a GPU, and there is none.
        """
        gpus = job.recipe.hardware.gpus_per_worker
        if gpus and not torch.cuda.is_available():
            raise InputError("hardware.gpus_per_worker asks for a GPU, but this machine has none.")
        return cls(WorkerGroup.single(use_gpu=gpus != 0), new_table(job), progress, on_epoch)
