"""The embedding table as a Ray actor, and the stand-in through which a worker calls it."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hardneg.miners import Embeddings, Epoch, Metric, Planner
from hardneg.miners.refresh.store import LocalStore
from hardneg.miners.refresh.table import EmbeddingTable
from hardneg.orchestration.ray.cluster import roomiest_node


class TableActor(EmbeddingTable):
    """An `EmbeddingTable` that keeps the embeddings in Ray's object store, where a node's workers share one copy.

    Args:
        planner: Settles the lists, and plans the batches.
        first_epoch: The run's first epoch.
        metric: How the embeddings are compared.
        threads: For the planner's own work.
    """

    store: LocalStore

    def __init__(self, planner: Planner, first_epoch: Epoch, metric: Metric, threads: int) -> None:
        super().__init__(planner, first_epoch, LocalStore(len(first_epoch.relations), metric))
        torch.set_num_threads(threads)
        self._shared_version: Hashable = None
        self._shared: Any = None

    def write_embeddings(self, version: Hashable, start: int, vectors: np.ndarray) -> None:
        """Store a worker's vectors as a tensor, which is what a planner gets without Ray too."""
        super().write_embeddings(version, start, _as_tensor(vectors))

    def write_lists(self, version: Hashable, start: int, lists: np.ndarray) -> None:
        """Store a copy of a worker's lists, since Ray's own is read-only."""
        super().write_lists(version, start, lists.copy())

    def shared_embeddings(self, version: Hashable) -> list[Any]:
        """Return a reference to the [N, views, D] embeddings. It is in a list, or Ray would send the array."""
        if self._shared_version != version:
            self._shared = ray.put(self.store.rows.whole(version).numpy())
            self._shared_version = version
            self.write_embeddings(version, 0, ray.get(self._shared))  # lets go of the actor's private copy
        return [self._shared]


def start_table_actor(planner: Planner, first_epoch: Epoch, metric: Metric, threads: int) -> Any:
    """Start a `TableActor` on the node with the most memory, and return its handle.

    It takes no CPU from the cluster, since it works only while the workers wait for it. The arguments are the class's.
    """
    node = roomiest_node()
    placement = NodeAffinitySchedulingStrategy(node, soft=True) if node else None
    actor_class = ray.remote(num_cpus=0, scheduling_strategy=placement)(TableActor)
    return actor_class.remote(planner, first_epoch, metric, threads)


@dataclass(frozen=True)
class RemoteTable:
    """Has the methods of an `EmbeddingTable`, and passes each call on to the actor.

    Attributes:
        actor: The handle of a `TableActor`.
        metric: How the embeddings are compared.
        device: Where this worker searches.
    """

    actor: Any
    metric: Metric
    device: torch.device

    def write_embeddings(self, version: Hashable, start: int, vectors: torch.Tensor) -> None:
        """See `EmbeddingTable.write_embeddings`."""
        ray.get(self.actor.write_embeddings.remote(version, start, vectors.cpu().numpy()))

    def embeddings(self, version: Hashable) -> Embeddings:
        """Return every row's embeddings, as tensors on this worker's device."""
        (reference,) = ray.get(self.actor.shared_embeddings.remote(version))
        whole = _as_tensor(ray.get(reference)).to(self.device)
        return Embeddings(whole[:, 0], whole[:, -1], self.metric)

    def write_lists(self, version: Hashable, start: int, lists: np.ndarray) -> None:
        """See `EmbeddingTable.write_lists`."""
        ray.get(self.actor.write_lists.remote(version, start, lists))

    def settle(self, epoch: int, batch_size: int, version: Hashable) -> np.ndarray:
        """See `EmbeddingTable.settle`."""
        return ray.get(self.actor.settle.remote(epoch, batch_size, version))

    def write_neighbours(self, version: Hashable, neighbours: np.ndarray) -> None:
        """See `EmbeddingTable.write_neighbours`."""
        ray.get(self.actor.write_neighbours.remote(version, neighbours))

    def plan(self, epoch: int, batch_size: int, version: Hashable) -> list[np.ndarray]:
        """See `EmbeddingTable.plan`."""
        return ray.get(self.actor.plan.remote(epoch, batch_size, version))


def _as_tensor(shared: np.ndarray) -> torch.Tensor:
    """A tensor on the same memory, which must only be read."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only
        return torch.from_numpy(shared)
