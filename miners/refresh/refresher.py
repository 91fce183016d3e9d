"""The one refresher: it embeds, searches, settles and plans, for the trainer and for the batch samplers."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from hardneg.miners.distributed import WorkerGroup
from hardneg.miners.errors import InputError
from hardneg.miners.planners.base import Epoch, Planner
from hardneg.miners.planners.random_batches import Random
from hardneg.miners.refresh.memory import EmbeddingMemory, EmbedRows
from hardneg.miners.refresh.overfitting import EpochScores, is_overfitting
from hardneg.miners.refresh.stopwatch import Stopwatch
from hardneg.miners.refresh.table import EmbeddingTable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """An epoch's batches, and how they came about.

    Attributes:
        batches: Arrays of rows.
        stage: A word for how they were made, such as `random` or `graph`.
        neighbours: The [N, K] mined negatives that they draw on, if any.
        metrics: Figures about the mining, to be logged.
    """

    batches: list[np.ndarray]
    stage: str
    neighbours: np.ndarray | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Refresher:
    """One worker's part in keeping a planner's neighbour lists up to date. Every worker must make every call.

    Args:
        planner: Says when to refresh, searches, and plans.
        table: Shared by the workers.
        workers: Each embeds and searches its share of the rows.
        memory: If given, it supplies the embeddings of the rows that training has seen.
        attempt: Sets these workers' versions in the table apart from those of any workers before them.

    Attributes:
        neighbours: The current [N, K] lists, or None if there are none.
        refreshed: The first epoch that these lists served, or 0.
        history: The scores of each finished epoch. The caller appends them, if it wants the planner's `patience`.
    """

    def __init__(
        self,
        planner: Planner,
        table: EmbeddingTable,
        workers: WorkerGroup,
        memory: EmbeddingMemory | None = None,
        attempt: Hashable = None,
    ) -> None:
        self.planner = planner
        self.table = table
        self.workers = workers
        self.memory = memory
        self.neighbours: np.ndarray | None = None
        self.refreshed = 0
        self.history: list[EpochScores] = []
        self._attempt = attempt
        self._versions = 0

    def restore(self, neighbours: np.ndarray | None, refreshed: int) -> None:
        """Go on from a checkpoint's lists. Older weights found them, so they cannot be found again."""
        self.neighbours = neighbours
        self.refreshed = refreshed
        if neighbours is not None:
            self.table.write_neighbours(self._new_version(), neighbours)

    def is_due(self, epoch: int) -> bool:
        """Return whether the planner wants new lists by the start of this epoch."""
        return any(map(self.planner.refreshes, range(self.refreshed + 1, epoch + 1)))

    def plan(self, epoch: Epoch, embed: EmbedRows | None, stopwatch: Stopwatch) -> Plan:
        """Return the epoch's plan, after a refresh if one is due.

        Args:
            epoch: The epoch that is about to begin, or to go on.
            embed: Embeds rows with the current model. With None, the old lists serve on.
            stopwatch: Gets the time of each phase.

        Raises:
            InputError: If lists are needed, and there are neither any nor `embed`.
        """
        if self._mining_has_ended(epoch):
            self.memory = None
            self.neighbours = None
            with stopwatch.timing("packing"):
                return Plan(Random().plan(epoch), "random")

        if not embed and self.neighbours is None and self.is_due(epoch.number):
            raise InputError(
                f"From epoch {epoch.number - 1} on the planner needs embeddings: pass embed, or call refresh()."
            )
        metrics = {}
        if embed and self.is_due(epoch.number):
            with stopwatch.timing("embedding"):
                share = self.memory.completed(embed) if self.memory else embed(self._own_rows(epoch))
            metrics = self.refresh(epoch, share, stopwatch)
        with stopwatch.timing("packing"):
            version = None if self.neighbours is None else (self._attempt, self._versions)
            batches = self.table.plan(epoch.number, epoch.batch_size, version)
        stage = self.planner.stage(epoch.number)
        if self.neighbours is None:
            return Plan(batches, stage)
        in_use = self.planner.in_use(epoch.number, self.neighbours)
        metrics["rows_without_negatives"] = int((in_use[:, 0] < 0).sum())
        return Plan(batches, stage, in_use, metrics)

    def refresh(self, epoch: Epoch, share: Tensor, stopwatch: Stopwatch) -> dict[str, float]:
        """Mine new lists, and return the planner's figures about them.

        Args:
            epoch: The first epoch that the lists will serve.
            share: The [rows, views, D] embeddings of this worker's share of the rows.
            stopwatch: Gets the time of each phase.
        """
        version = self._new_version()
        rows = self._own_rows(epoch)
        start = self.workers.share(len(epoch.relations)).start
        with stopwatch.timing("embedding"):
            self.table.write_embeddings(version, start, share)
            self.workers.barrier()
        with stopwatch.timing("search"):
            embeddings = self.table.embeddings(version)
            lists = self.planner.search(epoch, embeddings, rows)
            metrics = self.planner.measure(epoch, embeddings, rows, lists) if self.workers.is_leader else {}
            self.table.write_lists(version, start, lists)
            self.workers.barrier()
        with stopwatch.timing("packing"):
            self.neighbours = self.table.settle(epoch.number, epoch.batch_size, version)
        self.refreshed = epoch.number
        logger.info("Mined new lists for epoch %d, of shape %s.", epoch.number, self.neighbours.shape)
        return metrics

    def _mining_has_ended(self, epoch: Epoch) -> bool:
        patience = self.planner.patience
        if not patience:
            return False
        ended = is_overfitting(self.history, patience, self.planner.first_refresh() or 1, epoch.of)
        return self.workers.broadcast(ended)  # two GPUs may round the scores differently

    def _own_rows(self, epoch: Epoch) -> np.ndarray:
        size = len(epoch.relations)
        return np.arange(size)[self.workers.share(size)]

    def _new_version(self) -> Hashable:
        self._versions += 1
        return self._attempt, self._versions
