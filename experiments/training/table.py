"""The global embedding table, which hands out hard batches. On Ray, an actor holds it."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from hardneg.miners import Embeddings, Epoch, Metric, Planner


class IncompleteTable(RuntimeError):
    """The table lacks rows of the version that was asked for."""


@dataclass
class _Shards:
    """Row ranges of one version of an array. A write of another version discards them all."""

    size: int
    name: str
    version: Hashable = None
    shards: dict[int, np.ndarray] = field(default_factory=dict)

    def write(self, version: Hashable, start: int, rows: np.ndarray) -> None:
        if version != self.version:
            self.version, self.shards = version, {}
        if len(rows) and len(self.shards.get(0, ())) < self.size:
            self.shards[start] = rows

    def whole(self, version: Hashable) -> np.ndarray:
        starts = sorted(self.shards) if version == self.version else []
        ends = [start + len(self.shards[start]) for start in starts]
        if [*starts, self.size] != [0, *ends]:
            held = list(zip(starts, ends, strict=True))
            raise IncompleteTable(f"The table holds {self.name} for rows {held} of {self.size} at version {version}.")
        if len(starts) > 1:
            self.shards = {0: np.concatenate([self.shards[start] for start in starts])}
        return self.shards[0]


class Table:
    """A cache that the workers can rebuild. Every call may be repeated, and no read mixes versions."""

    def __init__(self, planner: Planner, first: Epoch, metric: Metric) -> None:
        self._planner, self._first, self._metric = planner, first, metric
        self._embeddings, self._lists, self._neighbours = (
            _Shards(len(first.relations), name) for name in ("embeddings", "lists", "neighbours")
        )
        self._planned: tuple[Hashable, list[np.ndarray]] = None, []

    def write_embeddings(self, version: Hashable, start: int, vectors: np.ndarray) -> None:
        """`vectors` is [rows, views, dimensions], for the rows from `start` on."""
        self._embeddings.write(version, start, vectors)

    def embeddings(self, version: Hashable) -> np.ndarray:
        return self._embeddings.whole(version)

    def write_lists(self, version: Hashable, start: int, lists: np.ndarray) -> None:
        self._lists.write(version, start, lists)

    def settle(self, epoch: int, batch_size: int, version: Hashable) -> np.ndarray:
        """The neighbours that the planner makes of every worker's lists."""
        if self._neighbours.version != version:
            whole, lists = self.embeddings(version), self._lists.whole(version)
            table = Embeddings(whole[:, 0], whole[:, -1], self._metric)
            self.write_neighbours(version, self._planner.settle(self._epoch(epoch, batch_size), table, lists))
        return self._neighbours.whole(version)

    def write_neighbours(self, version: Hashable, neighbours: np.ndarray) -> None:
        self._neighbours.write(version, 0, neighbours)

    def plan(self, epoch: int, batch_size: int, version: Hashable) -> list[np.ndarray]:
        """The epoch's batches, from that version's neighbours or, with None, from none."""
        if self._planned[0] != (epoch, batch_size, version):
            neighbours = None if version is None else self._neighbours.whole(version)
            self._planned = (epoch, batch_size, version), self._planner.plan(self._epoch(epoch, batch_size), neighbours)
        return self._planned[1]

    def _epoch(self, number: int, batch_size: int) -> Epoch:
        return replace(self._first, number=number, batch_size=batch_size)
