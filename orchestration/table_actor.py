"""The table as a Ray actor, and a stand-in through which workers call it as if it were local."""

from collections.abc import Hashable
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hardneg.experiments.training.table import Table
from hardneg.orchestration.cluster import roomiest_node


class SharedTable(Table):
    """Keeps the whole table in the object store, from where the workers on a node read one copy."""

    def __init__(self, threads: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        torch.set_num_threads(threads)
        self._stored: tuple[Hashable, Any] = None, None

    def stored_embeddings(self, version: Hashable) -> list[Any]:
        if self._stored[0] != version:
            self._stored = version, ray.put(self.embeddings(version))
            self._embeddings.shards = {0: ray.get(self._stored[1])}  # lets go of the private copy
        return [self._stored[1]]  # in a list, or Ray would send the array itself


class RemoteTable:
    """Takes no CPU from the cluster: it works only while the workers wait for it."""

    def __init__(self, *arguments: Any) -> None:
        place = NodeAffinitySchedulingStrategy(node, soft=True) if (node := roomiest_node()) else None
        self.actor = ray.remote(num_cpus=0, scheduling_strategy=place)(SharedTable).remote(*arguments)

    def embeddings(self, version: Hashable) -> Any:
        return ray.get(self.stored_embeddings(version)[0])

    def __getattr__(self, name: str) -> Any:
        if not hasattr(SharedTable, name) or name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments: ray.get(getattr(self.actor, name).remote(*arguments))
