"""Batches of one-to-one pairs, by linear assignment with a falling noise (Martin Piotte's whale notebook)."""

from dataclasses import dataclass

import numpy as np

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.negatives.assignment import AssignmentProblem
from hardneg.miners.planners.base import Epoch, Planner, refuse_below_one
from hardneg.miners.relations.positives import sample_positives
from hardneg.miners.relations.rule import Relations

# The notebook's schedule of noise, in its own epochs.
NOTEBOOK_EPOCHS = 400
FIRST_NOISE = 1000.0  # so large that the pairs are as good as random
DECAY_START = 10
DECAY_END = 60
DECAY_NOISE = 100  # at the start of the decay
DECAY_EVERY = 5  # epochs
DECAY_EXPONENT = -0.2  # each step of the decay multiplies the noise by this power of 10
NOISE_UNTIL = {150: 1.0, 200: 0.5, 250: 0.25, 300: 1.0, 350: 0.5}  # after the decay, by the epoch at which each ends
LAST_NOISE = 0.25


def noise_at(progress: float) -> float:
    """Return the notebook's noise once the share `progress` of the run is over. The noise never reaches 0."""
    epoch = round(NOTEBOOK_EPOCHS * progress, 6)  # a rounding error must not move an epoch across a boundary
    if epoch < DECAY_START:
        return FIRST_NOISE
    if epoch < DECAY_END:
        steps = (epoch - DECAY_START) // DECAY_EVERY
        return DECAY_NOISE * 10 ** (DECAY_EXPONENT * steps)
    for end, noise in NOISE_UNTIL.items():
        if epoch < end:
            return noise
    return LAST_NOISE


@dataclass(frozen=True)
class Assignment(Planner):
    """Batches of pairs: each row once with a positive, and once with its assigned negative.

    With one view, a batch runs positive pair, negative pair, positive pair and so on. The positives come from a
    fresh shuffle of each label, in which no item gets itself. So every item is in two pairs of each kind per epoch.
    With two views, a batch holds only negative pairs, since each row is its own positive.

    Args:
        noise: A factor on the schedule of `noise_at`, which is stretched over the run. More noise gives easier pairs.
        refresh_every: How many epochs one set of embeddings serves. No negative pair recurs within those epochs.

    Raises:
        InputError: If `noise` is below 0, or `refresh_every` is below 1.
    """

    noise: float = 1.0
    refresh_every: int = 5

    def __post_init__(self) -> None:
        refuse_below_one(self, "refresh_every")
        if self.noise < 0:
            raise InputError(f"noise must be at least 0, not {self.noise}.")

    def stage(self, epoch: int) -> str:
        """Return `lap`, which stands for "linear assignment problem"."""
        return "lap"

    def refreshes(self, epoch: int) -> bool:
        """Return True at the first epoch, and every `refresh_every` epochs after it."""
        return (epoch - 1) % self.refresh_every == 0

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        """Return the candidates that each of `rows` will bid for in `settle`.

        Raises:
            InputError: If `epoch.of` is None, or the embeddings are not finite.
        """
        lists, _ = self._problem(epoch, table).candidates(rows)
        return lists

    def settle(self, epoch: Epoch, table: Embeddings, lists: np.ndarray) -> np.ndarray:
        """Return each row's assigned negatives, with a column for each epoch until the next refresh."""
        rounds = min(self.refresh_every, epoch.of or 1)
        return self._problem(epoch, table).solve(rounds, lists)

    def passes(self, relations: Relations) -> int:
        """Return 2 for a row's two negative pairs or, with one view, 4 for its two positive pairs as well."""
        return 2 if relations.two_views else 4

    def in_use(self, epoch: int, neighbours: np.ndarray) -> np.ndarray:
        """Return the [N, 1] column of `neighbours` that belongs to this epoch."""
        column = (epoch - 1) % neighbours.shape[1]
        return neighbours[:, [column]]

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        """Return batches in which each two consecutive rows are a pair.

        The batch size is rounded up to a multiple of 2 or, with one view, of 4.

        Raises:
            InputError: If `neighbours` is None.
        """
        if neighbours is None:
            raise InputError("Assignment needs the lists that search() and settle() return.")
        rng = epoch.rng()
        pairs_by_kind = []
        if not epoch.relations.two_views:
            positives = sample_positives(epoch.relations, 1, rng)[:, 0]
            pairs_by_kind.append(_shuffled_pairs(positives, rng))
        negatives = self.in_use(epoch.number, neighbours)[:, 0]
        pairs_by_kind.append(_shuffled_pairs(negatives, rng))

        rows = _interleaved(pairs_by_kind).ravel()
        if not len(rows):
            return []
        multiple = 2 * len(pairs_by_kind)
        batch_size = (epoch.batch_size + multiple - 1) // multiple * multiple
        return np.split(rows, range(batch_size, len(rows), batch_size))

    def _problem(self, epoch: Epoch, table: Embeddings) -> AssignmentProblem:
        if epoch.of is None:
            raise InputError("The noise schedule spans the run, so Epoch needs `of`, the number of epochs.")
        noise = self.noise * noise_at((epoch.number - 1) / epoch.of)
        seed = int(epoch.rng().integers(2**63))
        return AssignmentProblem(table, epoch.relations, noise, seed)


def _shuffled_pairs(partners: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[P, 2] each row with its entry of `partners`, in random order. Rows whose entry is -1 are left out."""
    pairs = np.column_stack([np.arange(len(partners)), partners])
    return rng.permutation(pairs[partners >= 0])


def _interleaved(pairs_by_kind: list[np.ndarray]) -> np.ndarray:
    """All the pairs, with each kind spread evenly over the epoch, even if one kind has fewer."""
    progress = np.concatenate([np.arange(len(pairs)) / max(1, len(pairs)) for pairs in pairs_by_kind])
    return np.concatenate(pairs_by_kind)[np.argsort(progress, kind="stable")]
