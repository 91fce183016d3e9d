"""Sample4Geo's two planners (arXiv:2303.11851): neighbours on the ground, and neighbours by embedding."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.negatives.neighbours import hardest_negatives, nearby_negatives
from hardneg.miners.planners.base import Epoch, Planner, RefreshingPlanner, k_within_pool
from hardneg.miners.planners.packing import pack
from hardneg.miners.planners.random_batches import Random
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search.approximate import IndexKind


@dataclass(frozen=True)
class GPS(Planner):
    """Batches of negatives that lie near each other on the ground (Sample4Geo, arXiv:2303.11851).

    Args:
        k: how many neighbours an anchor brings. By default, half the batch.
        pool: the length K of the list that they come from. By default, the batch size.
    """

    k: int | None = None
    pool: int | None = None

    def __post_init__(self) -> None:
        k_within_pool(self)

    def sizes(self, batch_size: int) -> tuple[int, int]:
        """k and K, with their defaults filled in."""
        pool = self.pool or batch_size
        if self.k and self.k > pool:
            raise InputError(f"k ({self.k}) cannot exceed pool, which is the batch size ({pool}) unless set.")
        return self.k or max(1, min(batch_size // 2, pool)), pool

    def check(self, epoch: Epoch) -> None:
        self.sizes(epoch.batch_size)
        places = epoch.relations.places
        if self.stage(1) == "gps" and (places is None or not places.known.any()):
            raise InputError(
                "GPS batches need positions: the columns lat and lon, or easting and northing. "
                "Without them, set planner.use=dss planner.warmup=random."
            )

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        k, pool = self.sizes(epoch.batch_size)
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), _nearby(pool, epoch.relations), k)


@dataclass(frozen=True)
class DSS(GPS, RefreshingPlanner):
    """Dynamic Similarity Sampling: batches of the negatives that the model itself finds hardest.

    From Sample4Geo, arXiv:2303.11851. `k` and `pool` are as for `GPS`.

    Args:
        switch_epoch: the first epoch of DSS.
        refresh_every: how many epochs the lists serve.
        warmup: how batches are made before the switch.
        index: `exact`, or faiss's `ivf` or `hnsw`.

    >>> planner, epoch = DSS(switch_epoch=1), Epoch(1, batch_size=4, relations=Relations(8, two_views=True))
    >>> lists = planner.search(epoch, Embeddings(np.eye(8), np.eye(8)), np.arange(8))
    >>> [len(batch) for batch in planner.plan(epoch, lists)]
    [4, 4]
    """

    switch_epoch: int = 5
    refresh_every: int = 4
    warmup: Literal["random", "gps"] = "random"
    index: IndexKind = "exact"

    def __post_init__(self) -> None:
        GPS.__post_init__(self)
        RefreshingPlanner.__post_init__(self)
        if self.warmup not in ("random", "gps"):
            raise InputError(f"warmup must be 'random' or 'gps', not {self.warmup!r}.")

    def stage(self, epoch: int) -> str:
        return self.warmup if epoch < self.switch_epoch else "dss"

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        pool = min(self.sizes(epoch.batch_size)[1], len(epoch.relations))
        return hardest_negatives(
            table.queries_of(rows), table.references, pool, epoch.relations, table.metric, rows, self.index
        )

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        if self.lists_for(epoch, neighbours) is None:
            return super().plan(epoch) if self.warmup == "gps" else Random().plan(epoch)
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), neighbours, self.sizes(epoch.batch_size)[0])


@lru_cache(maxsize=1)
def _nearby(pool: int, relations: Relations) -> np.ndarray:
    return nearby_negatives(min(pool, len(relations)), relations)
