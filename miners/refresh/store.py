"""Where the embeddings of all rows are kept during a refresh."""

from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np
import torch

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.search import Metric


class IncompleteVersion(RuntimeError):
    """Some rows of the version that was asked for have not been written."""


class VectorStore(Protocol):
    """Takes the embeddings in shards, one from each worker, and gives them back whole.

    Each refresh has a version of its own, so that no read mixes the vectors of two models. Any call may be repeated.
    """

    def write(self, version: Hashable, start: int, vectors: Any) -> None:
        """Store the [rows, views, D] `vectors` of the rows from `start` on. A new version replaces the old one."""

    def read(self, version: Hashable) -> Embeddings:
        """Return every row's embeddings.

        Raises:
            IncompleteVersion: If a shard of this version is missing.
        """


class ShardedRows:
    """One version of an array or a tensor, which arrives as ranges of rows.

    Args:
        size: How many rows the whole has.
        name: What the rows are, for messages.
    """

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self.name = name
        self.version: Hashable = None
        self._shards: dict[int, Any] = {}

    def write(self, version: Hashable, start: int, rows: Any) -> None:
        """Store the `rows` from `start` on. The shards of any other version are dropped."""
        if version != self.version:
            self.version = version
            self._shards = {}
        is_joined = len(self._shards.get(0, ())) == self.size
        if len(rows) == self.size or (len(rows) and not is_joined):
            self._shards[start] = rows

    def whole(self, version: Hashable) -> Any:
        """Return all rows, in order.

        Raises:
            IncompleteVersion: If a shard of this version is missing.
        """
        starts = sorted(self._shards) if version == self.version else []
        ends = [start + len(self._shards[start]) for start in starts]
        if [*starts, self.size] != [0, *ends]:
            held = list(zip(starts, ends, strict=True))
            raise IncompleteVersion(f"The table holds {self.name} for rows {held} of {self.size} at version {version}.")
        if len(starts) > 1:
            shards = [self._shards[start] for start in starts]
            self._shards = {0: torch.cat(shards) if torch.is_tensor(shards[0]) else np.concatenate(shards)}
        return self._shards[0]


class LocalStore:
    """A `VectorStore` in this process's memory, or on its GPU.

    Args:
        size: The number of rows.
        metric: How the vectors are compared.
    """

    def __init__(self, size: int, metric: Metric) -> None:
        self.rows = ShardedRows(size, "embeddings")
        self.metric = metric

    def write(self, version: Hashable, start: int, vectors: Any) -> None:
        """See `VectorStore.write`."""
        self.rows.write(version, start, vectors)

    def read(self, version: Hashable) -> Embeddings:
        """See `VectorStore.read`."""
        whole = self.rows.whole(version)
        return Embeddings(whole[:, 0], whole[:, -1], self.metric)
