"""Planners decide which rows share a batch."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np

from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.neighbours import hardest_negatives, nearby_negatives
from hardneg.miners.packing import pack
from hardneg.miners.relations import Relations
from hardneg.miners.search import Method, Metric
from hardneg.miners.search.approximate import sampled_recall
from hardneg.miners.search.vectors import refuse_zero_vectors


@dataclass(frozen=True)
class Epoch:
    """What a plan depends on, apart from neighbour lists. `number` counts from 1 to `of`."""

    number: int
    batch_size: int
    relations: Relations
    seed: int = 0
    of: int | None = None

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.number])


@dataclass(frozen=True)
class Embeddings:
    """A vector for each row's query and reference. With one view, the two are the same array."""

    queries: Any
    references: Any
    metric: Metric = "cosine"

    def check(self, relations: Relations) -> None:
        if not len(self.queries) == len(self.references) == len(relations):
            raise InputError(f"The table needs a vector for each of the {len(relations)} rows.")

    def refuse_zeros(self) -> None:
        refuse_zero_vectors(self.queries, "queries", self.metric)
        refuse_zero_vectors(self.references, "references", self.metric)

    def queries_of(self, rows: np.ndarray) -> Any:
        """Without a copy, if the rows are a run."""
        run = len(rows) and (np.diff(rows) == 1).all()
        return self.queries[rows[0] : rows[-1] + 1] if run else self.queries[rows]


class Planner:
    """Makes an epoch's batches. The same inputs give the same plan, so a planner has no state to save.

    A planner that mines by embedding says when it `refreshes`. The caller then embeds every row, has the
    planner `search`, in shards if it likes, has it `settle` the lists of all shards, and passes the outcome to
    `plan` until the next refresh. If it has a `memory`, hardneg's loop does not embed the rows anew, but keeps a
    running mean of training's own embeddings, in which the old mean has that weight.
    """

    memory: float | None = None

    def check(self, epoch: Epoch) -> None:
        """Refuse, before training, data that this planner cannot serve."""

    def stage(self, epoch: int) -> str:
        """A word for how this epoch's batches are made."""
        return type(self).__name__.lower()

    def refreshes(self, epoch: int) -> bool:
        """Whether new lists are due before this epoch."""
        return False

    def first_refresh(self) -> int | None:
        """The first epoch whose batches come from embeddings, if there is one."""
        return next(filter(self.refreshes, range(1, 10_000)), None)

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        """A list of negatives for each of `rows`, as int32 padded with -1."""
        raise NotImplementedError(f"{type(self).__name__} refreshes, so it must define search().")

    def settle(self, epoch: Epoch, table: Embeddings, lists: np.ndarray) -> np.ndarray:
        """Whatever must be decided over all rows' lists together."""
        return lists

    def measure(self, epoch: Epoch, table: Embeddings, rows: np.ndarray, lists: np.ndarray) -> dict[str, float]:
        """Figures to log about the lists that `search` gave for these rows."""
        return {}

    def gives_up(self, epoch: Epoch, history: Sequence[Mapping[str, float]]) -> bool:
        """Whether the batches should now be random, given each earlier epoch's metrics. Once true, it must stay so."""
        return False

    def passes(self, relations: Relations) -> int:
        """How many times an epoch shows each row."""
        return 1

    def in_use(self, epoch: int, neighbours: np.ndarray) -> np.ndarray:
        """The part of the lists that this epoch draws on."""
        return neighbours

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        """The epoch's batches, as arrays of rows."""
        raise NotImplementedError(f"{type(self).__name__} must define plan().")


class Refreshing(Planner):
    """A planner that mines from `switch_epoch` on, and again every `refresh_every` epochs."""

    switch_epoch: int
    refresh_every: int
    index: Method = "exact"

    def __post_init__(self) -> None:
        at_least_one(self, "switch_epoch", "refresh_every")
        refuse_unknown("index", self.index, get_args(Method))

    def stage(self, epoch: int) -> str:
        return "random" if epoch < self.switch_epoch else super().stage(epoch)

    def refreshes(self, epoch: int) -> bool:
        return epoch >= self.switch_epoch and (epoch - self.switch_epoch) % self.refresh_every == 0

    def measure(self, epoch: Epoch, table: Embeddings, rows: np.ndarray, lists: np.ndarray) -> dict[str, float]:
        if self.index == "exact":
            return {}
        object.__setattr__(exact := copy(self), "index", "exact")  # it may be frozen
        found = sampled_recall(len(rows), lambda at: (lists[at], exact.search(epoch, table, rows[at])), epoch.rng())
        return {"recall": found}

    def lists_for(self, epoch: Epoch, neighbours: np.ndarray | None) -> np.ndarray | None:
        """None before the switch."""
        if epoch.number < self.switch_epoch:
            return None
        if neighbours is None:
            name = type(self).__name__
            raise InputError(f"From epoch {self.switch_epoch} on, {name} needs the lists that search() returns.")
        return neighbours


@dataclass(frozen=True)
class Random(Planner):
    """Random batches. A last, short batch is dropped, unless it holds `smallest` rows."""

    smallest: int | None = None

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), smallest=self.smallest)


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
class DSS(GPS, Refreshing):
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
    index: Method = "exact"

    def __post_init__(self) -> None:
        GPS.__post_init__(self)
        Refreshing.__post_init__(self)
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


def at_least_one(planner: Planner, *names: str) -> None:
    for name in names:
        if (value := getattr(planner, name)) is not None and value < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")


def k_within_pool(planner: Any) -> None:
    at_least_one(planner, "k", "pool")
    if planner.k and planner.pool and planner.k > planner.pool:
        raise InputError(f"k ({planner.k}) cannot exceed pool ({planner.pool}), the list that it is drawn from.")
