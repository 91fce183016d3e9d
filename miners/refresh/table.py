"""The global embedding table, which collects the workers' vectors and lists, and hands out hard batches."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hardneg.miners.distributed import WorkerGroup
from hardneg.miners.embeddings import Embeddings
from hardneg.miners.planners.base import Epoch, Planner
from hardneg.miners.refresh.store import ShardedRows, VectorStore


class EmbeddingTable:
    """Does the part of a refresh that needs every worker's results. On Ray, an actor holds it.

    It is only a cache: the workers can rebuild it, every call may be repeated, and no read mixes versions. Calls
    name an epoch by its number and batch size, so that the relations need not travel with each of them.

    Args:
        planner: Settles the lists, and plans the batches.
        first_epoch: The run's first epoch, from which the others are made.
        store: Holds the embeddings.
    """

    def __init__(self, planner: Planner, first_epoch: Epoch, store: VectorStore) -> None:
        self.planner = planner
        self.first_epoch = first_epoch
        self.store = store
        self._lists = ShardedRows(len(first_epoch.relations), "lists")
        self._neighbours = ShardedRows(len(first_epoch.relations), "neighbours")
        self._last_request: Hashable = None
        self._last_plan: list[np.ndarray] = []

    def write_embeddings(self, version: Hashable, start: int, vectors: Any) -> None:
        """Store one worker's [rows, views, D] `vectors`, of the rows from `start` on."""
        self.store.write(version, start, vectors)

    def embeddings(self, version: Hashable) -> Embeddings:
        """Return every row's embeddings, once all workers have written theirs."""
        return self.store.read(version)

    def write_lists(self, version: Hashable, start: int, lists: np.ndarray) -> None:
        """Store the [rows, K] `lists` that one worker's search found for the rows from `start` on."""
        self._lists.write(version, start, lists)

    def settle(self, epoch: int, batch_size: int, version: Hashable) -> np.ndarray:
        """Return the [N, K] neighbours that the planner makes of all workers' lists."""
        if self._neighbours.version != version:
            table = self.store.read(version)
            neighbours = self.planner.settle(self._epoch(epoch, batch_size), table, self._lists.whole(version))
            self.write_neighbours(version, neighbours)
        return self._neighbours.whole(version)

    def write_neighbours(self, version: Hashable, neighbours: np.ndarray) -> None:
        """Store settled [N, K] `neighbours`, such as a checkpoint's."""
        self._neighbours.write(version, 0, neighbours)

    def plan(self, epoch: int, batch_size: int, version: Hashable) -> list[np.ndarray]:
        """Return the epoch's batches of rows, from the neighbours of this version or, with None, from none."""
        request = epoch, batch_size, version
        if request != self._last_request:
            neighbours = None if version is None else self._neighbours.whole(version)
            self._last_plan = self.planner.plan(self._epoch(epoch, batch_size), neighbours)
            self._last_request = request
        return self._last_plan

    def _epoch(self, number: int, batch_size: int) -> Epoch:
        return replace(self.first_epoch, number=number, batch_size=batch_size)


class ReplicatedTable(EmbeddingTable):
    """An `EmbeddingTable` of which each rank of a process group has a copy. Every rank must make every call."""

    def __init__(self, planner: Planner, first_epoch: Epoch, store: VectorStore, workers: WorkerGroup) -> None:
        super().__init__(planner, first_epoch, store)
        self.workers = workers

    def write_embeddings(self, version: Hashable, start: int, vectors: Any) -> None:
        """Gather every rank's share, and store the whole."""
        super().write_embeddings(version, 0, self._gathered(vectors))

    def write_lists(self, version: Hashable, start: int, lists: np.ndarray) -> None:
        """Gather every rank's lists, and store the whole."""
        super().write_lists(version, 0, self._gathered(torch.tensor(lists)).cpu().numpy())

    def settle(self, epoch: int, batch_size: int, version: Hashable) -> np.ndarray:
        """Return the first rank's neighbours. Two GPUs may round differently, and the ranks must agree."""
        own = super().settle(epoch, batch_size, version) if self.workers.is_leader else None
        neighbours = self.workers.broadcast(own)
        self.write_neighbours(version, neighbours)
        return neighbours

    def _gathered(self, share: torch.Tensor) -> torch.Tensor:
        return self.workers.gather(share.to(self.workers.device), len(self.first_epoch.relations))
