"""Planners decide which rows share a batch."""

from copy import copy
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import IndexKind
from hardneg.miners.search.approximate import sampled_recall


@dataclass(frozen=True)
class Epoch:
    """What a plan depends on, apart from neighbour lists. `number` counts from 1 to `of`."""

    number: int
    batch_size: int
    relations: Relations
    seed: int = 0
    of: int | None = None

    def __post_init__(self) -> None:
        self.relations.refuse_unpaired("A planner")

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.number])


class Planner:
    """Makes an epoch's batches. The same inputs give the same plan, so a planner has no state to save.

    A planner that mines by embedding says when it `refreshes`. The caller then embeds every row, has the
    planner `search`, in shards if it likes, has it `settle` the lists of all shards, and passes the outcome to
    `plan` until the next refresh. If it has a `memory`, hardneg's loop does not embed the rows anew, but keeps a
    running mean of training's own embeddings, in which the old mean has that weight. If it has a `patience`, mining
    ends once the model overfits for that many epochs.
    """

    memory: float | None = None
    patience: int | None = None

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

    def passes(self, relations: Relations) -> int:
        """How many times an epoch shows each row."""
        return 1

    def in_use(self, epoch: int, neighbours: np.ndarray) -> np.ndarray:
        """The part of the lists that this epoch draws on."""
        return neighbours

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        """The epoch's batches, as arrays of rows."""
        raise NotImplementedError(f"{type(self).__name__} must define plan().")


class RefreshingPlanner(Planner):
    """A planner that mines from `switch_epoch` on, and again every `refresh_every` epochs."""

    switch_epoch: int
    refresh_every: int
    index: IndexKind = "exact"

    def __post_init__(self) -> None:
        at_least_one(self, "switch_epoch", "refresh_every")
        refuse_unknown("index", self.index, get_args(IndexKind))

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


def at_least_one(planner: Planner, *names: str) -> None:
    for name in names:
        if (value := getattr(planner, name)) is not None and value < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")


def k_within_pool(planner: Any) -> None:
    at_least_one(planner, "k", "pool")
    if planner.k and planner.pool and planner.k > planner.pool:
        raise InputError(f"k ({planner.k}) cannot exceed pool ({planner.pool}), the list that it is drawn from.")
