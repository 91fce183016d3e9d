"""Batches of one-to-one pairs, by linear assignment with a falling noise (Martin Piotte's whale notebook)."""

from dataclasses import dataclass

import numpy as np

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.negatives.assignment import AssignmentProblem
from hardneg.miners.planners.base import Epoch, Planner, at_least_one
from hardneg.miners.relations.positives import sample_positives
from hardneg.miners.relations.rule import Relations


def noise_at(progress: float) -> float:
    """The notebook's noise at this share of its 400 epochs. It starts as good as random, and never reaches 0."""
    epoch = round(400 * progress, 6)
    if epoch < 60:
        return 1000.0 if epoch < 10 else 100 * 10 ** (-0.2 * ((epoch - 10) // 5))
    ends = {150: 1.0, 200: 0.5, 250: 0.25, 300: 1.0, 350: 0.5}
    return next((noise for end, noise in ends.items() if epoch < end), 0.25)


@dataclass(frozen=True)
class Assignment(Planner):
    """Batches of pairs: each row once with a positive, and once with its assigned negative.

    With one view, a batch runs positive pair, negative pair, positive pair, … and positives are a fresh derangement
    of each label. So every item is in two pairs of each kind per epoch. With two views, it is a run of negative
    pairs, since each row is its own positive.

    Args:
        noise: a factor on `noise_at`, which is stretched over the run.
        refresh_every: how many epochs one set of scores serves. None repeats an earlier one's pair.
    """

    noise: float = 1.0
    refresh_every: int = 5

    def __post_init__(self) -> None:
        at_least_one(self, "refresh_every")
        if self.noise < 0:
            raise InputError(f"noise must be at least 0, not {self.noise}.")

    def stage(self, epoch: int) -> str:
        return "lap"

    def refreshes(self, epoch: int) -> bool:
        return (epoch - 1) % self.refresh_every == 0

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        return self._problem(epoch, table).candidates(rows)[0]

    def settle(self, epoch: Epoch, table: Embeddings, lists: np.ndarray) -> np.ndarray:
        """A column for each epoch until the next refresh."""
        return self._problem(epoch, table).solve(min(self.refresh_every, epoch.of or 1), lists)

    def passes(self, relations: Relations) -> int:
        return 2 if relations.two_views else 4

    def in_use(self, epoch: int, neighbours: np.ndarray) -> np.ndarray:
        return neighbours[:, [(epoch - 1) % neighbours.shape[1]]]

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        if neighbours is None:
            raise InputError("Assignment needs the lists that search() and settle() return.")
        rng = epoch.rng()
        kinds = [self.in_use(epoch.number, neighbours)[:, 0]]
        if not epoch.relations.two_views:
            kinds.insert(0, sample_positives(epoch.relations, 1, rng)[:, 0])
        pairs = [rng.permutation(np.column_stack([np.arange(len(others)), others])[others >= 0]) for others in kinds]
        # Both kinds are spread evenly over the epoch, even if some rows were not matched.
        when = np.concatenate([np.arange(len(kind)) / max(1, len(kind)) for kind in pairs])
        rows = np.concatenate(pairs)[np.argsort(when, kind="stable")].ravel()
        size = epoch.batch_size + -epoch.batch_size % (2 * len(kinds))
        return np.split(rows, range(size, len(rows), size)) if len(rows) else []

    def _problem(self, epoch: Epoch, table: Embeddings) -> AssignmentProblem:
        if epoch.of is None:
            raise InputError("The noise schedule spans the run, so Epoch needs `of`, the number of epochs.")
        noise = self.noise * noise_at((epoch.number - 1) / epoch.of)
        return AssignmentProblem(table, epoch.relations, noise, int(epoch.rng().integers(2**63)))
