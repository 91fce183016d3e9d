"""The global embedding table, which hands out hard batches. On Ray, an actor holds it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from hardneg.miners import Epoch, Planner, Relations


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
            raise IncompleteTable(
                f"The table holds {self.name} for rows {list(zip(starts, ends, strict=True))} "
                f"of {self.size} at version {version}."
            )
        if len(starts) > 1:
            self.shards = {0: np.concatenate([self.shards[start] for start in starts])}
        return self.shards[0]


class Table:
    """A cache that the workers can rebuild. Every call may be repeated, and no read mixes versions."""

    def __init__(self, planner: Planner, relations: Relations, seed: int) -> None:
        self._planner, self._relations, self._seed = planner, relations, seed
        self._embeddings = _Shards(len(relations), "embeddings")
        self._neighbours = _Shards(len(relations), "neighbours")
        self._planned: tuple[Hashable, list[np.ndarray]] = None, []

    def write_embeddings(self, version: Hashable, start: int, vectors: np.ndarray) -> None:
        """`vectors` is [rows, views, dimensions], for the rows from `start` on."""
        self._embeddings.write(version, start, vectors)

    def embeddings(self, version: Hashable) -> np.ndarray:
        return self._embeddings.whole(version)

    def write_neighbours(self, version: Hashable, start: int, lists: np.ndarray) -> None:
        self._neighbours.write(version, start, lists)

    def neighbours(self, version: Hashable) -> np.ndarray:
        return self._neighbours.whole(version)

    def plan(self, epoch: int, batch_size: int, version: Hashable) -> list[np.ndarray]:
        """The epoch's batches, from that version's neighbours or, with None, from none."""
        if self._planned[0] != (epoch, batch_size, version):
            neighbours = None if version is None else self.neighbours(version)
            batches = self._planner.plan(Epoch(epoch, batch_size, self._relations, self._seed), neighbours)
            self._planned = (epoch, batch_size, version), batches
        return self._planned[1]
