"""Sample4Geo's two planners (arXiv:2303.11851): neighbours on the ground, and neighbours by embedding."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.negatives.neighbours import hardest_negatives, nearby_negatives
from hardneg.miners.planners.base import Epoch, Planner, RefreshingPlanner, check_k_and_pool
from hardneg.miners.planners.packing import pack
from hardneg.miners.planners.random_batches import Random
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search.approximate import IndexKind


@dataclass(frozen=True)
class GPS(Planner):
    """Batches of negatives that lie near each other on the ground (Sample4Geo, arXiv:2303.11851).

    Args:
        k: How many neighbours an anchor brings into its batch. By default, half the batch size.
        pool: The length of the list that they come from, which the paper calls K. By default, the batch size.

    Raises:
        InputError: If `k` or `pool` is below 1, or `k` exceeds `pool`.
    """

    k: int | None = None
    pool: int | None = None

    def __post_init__(self) -> None:
        check_k_and_pool(self)

    def sizes(self, batch_size: int) -> tuple[int, int]:
        """Return `k` and `pool`, with the defaults for this batch size filled in.

        Raises:
            InputError: If `k` exceeds the default `pool`.
        """
        pool = self.pool or batch_size
        if self.k and self.k > pool:
            raise InputError(f"k ({self.k}) cannot exceed pool, which is the batch size ({pool}) unless set.")
        default_k = max(1, min(batch_size // 2, pool))
        return self.k or default_k, pool

    def check(self, epoch: Epoch) -> None:
        """Raise `InputError` if `k` is too large for the batch size, or GPS batches are due and no row has a place."""
        self.sizes(epoch.batch_size)
        places = epoch.relations.places
        if self.stage(1) == "gps" and (places is None or not places.known.any()):
            raise InputError(
                "GPS batches need positions: the columns lat and lon, or easting and northing. "
                "Without them, set planner.use=dss planner.warmup=random."
            )

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        """Return batches of anchors and their nearest negatives on the ground. `neighbours` is ignored."""
        k, pool = self.sizes(epoch.batch_size)
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), _nearby_lists(pool, epoch.relations), k)


@dataclass(frozen=True)
class DSS(GPS, RefreshingPlanner):
    """Dynamic Similarity Sampling: batches of the negatives that the model itself finds hardest.

    It comes from Sample4Geo (arXiv:2303.11851).

    Args:
        k: How many neighbours an anchor brings into its batch. By default, half the batch size.
        pool: The length of the list that they come from, which the paper calls K. By default, the batch size.
        switch_epoch: The first epoch with mined batches.
        refresh_every: How many epochs the lists of one refresh serve.
        warmup: How batches are made before `switch_epoch`: at random, or as `GPS` makes them.
        index: `exact`, or faiss's `ivf` or `hnsw`.

    Raises:
        InputError: If a number is below 1, `k` exceeds `pool`, or `warmup` or `index` is unknown.

    >>> planner = DSS(switch_epoch=1)
    >>> epoch = Epoch(1, batch_size=4, relations=Relations(8, two_views=True))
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
        """Return the name of the warm-up before `switch_epoch`, and `dss` from then on."""
        return self.warmup if epoch < self.switch_epoch else "dss"

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        """Return the `pool` hardest negatives of each of `rows`, hardest first."""
        _, pool = self.sizes(epoch.batch_size)
        pool = min(pool, len(epoch.relations))
        queries = table.queries_of(rows)
        return hardest_negatives(queries, table.references, pool, epoch.relations, table.metric, rows, self.index)

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the warm-up's batches or, from `switch_epoch` on, batches of anchors and `k` of their `neighbours`."""
        if self.lists_for(epoch, neighbours) is None:
            return super().plan(epoch) if self.warmup == "gps" else Random().plan(epoch)
        k, _ = self.sizes(epoch.batch_size)
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), neighbours, k)


@lru_cache(maxsize=1)
def _nearby_lists(pool: int, relations: Relations) -> np.ndarray:
    """Each row's nearest negatives on the ground. They are cached, since every epoch has the same ones."""
    return nearby_negatives(min(pool, len(relations)), relations)
