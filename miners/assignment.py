"""One negative for each row, and each row a negative once (Martin Piotte's whale notebook)."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hardneg.miners.adjusted import Scorer, best_negatives, search_less
from hardneg.miners.auction import Lists, auction
from hardneg.miners.errors import InputError
from hardneg.miners.gallery import Gallery
from hardneg.miners.planners import Embeddings, Epoch, Planner, at_least_one
from hardneg.miners.positives import sample_positives
from hardneg.miners.relations import Relations

CANDIDATES = 64
SAMPLE = 512  # queries, from which the scores' range and the columns' means are taken
TIE_BREAK = 1e-5  # noise that is always there, so that equal rows list different columns


def assign(table: Embeddings, relations: Relations, noise: float = 0.0, rounds: int = 1, seed: int = 0) -> np.ndarray:
    """The hardest one-to-one choice of negatives, as [N, rounds] int32. -1 marks a row that could not be matched.

    It maximises the total of score + noise·U, where U is uniform and seeded per pair. Scores other than cosines
    are first scaled to a range of 1. Each round is a whole assignment that repeats no pair of an earlier one, in
    either direction. With one view, rows that have no positive take no part.

    >>> points = np.array([[0.0], [1.0], [3.0], [9.0]])
    >>> assign(Embeddings(points, points, "euclidean"), Relations(4, labels=list("abab")))[:, 0].tolist()
    [1, 0, 3, 2]
    """
    table.refuse_zeros()
    problem = _Problem(table, relations, noise, seed)
    return problem.solve(rounds, *problem.candidates(np.arange(len(relations))))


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

    def _problem(self, epoch: Epoch, table: Embeddings) -> _Problem:
        if epoch.of is None:
            raise InputError("The noise schedule spans the run, so Epoch needs `of`, the number of epochs.")
        noise = self.noise * noise_at((epoch.number - 1) / epoch.of)
        return _Problem(table, epoch.relations, noise, int(epoch.rng().integers(2**63)))


class _Problem:
    """The values of pairs, never all at once. They are divided by 1 + noise, to keep a range of about 1."""

    def __init__(self, table: Embeddings, relations: Relations, noise: float, seed: int) -> None:
        table.check(relations)
        self.scorer, self.relations, rng = Scorer.of(table), relations, np.random.default_rng(seed)
        if not (self.scorer.queries.isfinite().all() and self.scorer.references.isfinite().all()):
            raise InputError("The table holds NaN or infinity.")
        size, device = len(relations), self.scorer.references.device
        blocks = np.array_split(rng.permutation(size)[:SAMPLE], min(size, 16))
        sample = [(part.sum(0), part.min(), part.max()) for part in map(self.scorer.block, blocks)]
        sums, lows, highs = (torch.stack(part) for part in zip(*sample, strict=True))
        # Each column is used once, so its mean can be taken off. Otherwise every row would list the same hubs.
        self.means, spread = sums.sum(0) / min(size, SAMPLE), float(highs.max() - lows.min())
        unit = 1.0 if table.metric == "cosine" else spread or 1.0
        self.screened = not noise and table.metric != "euclidean"
        noise += TIE_BREAK
        self.weights = 1 / unit / (1 + noise), noise / (1 + noise) / 2**32
        self.span = (spread / unit + noise) / (1 + noise)
        # A pair's noise is the product of two random words: a hash that any block can compute in one step.
        words = torch.as_tensor(rng.integers(-(2**31), 2**31, (2, size), np.int32), device=device)
        self.row_words, self.column_words = words[0] | 1, words[1]
        self.playing = np.full(size, relations.two_views) | (sample_positives(relations, 1, rng)[:, 0] >= 0)

    def candidates(self, rows: np.ndarray) -> Lists:
        if self.screened:
            gallery = Gallery(self.relations, np.flatnonzero(self.playing))
            lists, values = search_less(self.scorer, self.means, rows, CANDIDATES, gallery)
            values *= self.weights[0]
        else:
            lists, values = self._search(
                rows, np.zeros(len(self.relations)), 0, np.empty((len(self.relations), 0), int)
            )
        return np.where(self.playing[rows, None], lists, -1), values

    def solve(self, rounds: int, lists: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        rows, lists = np.arange(len(lists)), np.array(lists)
        if values is None:
            blocks = np.array_split(rows, 1 + len(rows) // 64)
            values = (
                torch.cat([self._values(self.scorer.pairs(b, lists[b]), b, lists[b]) for b in blocks]).cpu().numpy()
            )
        values = np.where(lists >= 0, values, -np.inf)
        beyond, used = values[:, -1].copy(), np.empty((len(rows), 0), np.int64)
        for _ in range(rounds):
            matches = auction((lists, values), beyond, partial(self._search, used=used), len(rows), self.span)
            mirrored = np.full(len(rows), -1)
            mirrored[matches[matches >= 0]] = rows[matches >= 0]
            used = np.column_stack([used, matches, mirrored])
            values[(lists == matches[:, None]) | (lists == mirrored[:, None])] = -np.inf
        return used[:, ::2].astype(np.int32)

    def _search(self, rows: np.ndarray, prices: np.ndarray, blur: float, used: np.ndarray) -> Lists:
        device = self.column_words.device
        costs = torch.as_tensor(np.where(self.playing, prices, np.inf), dtype=torch.float32, device=device)

        def score(block: np.ndarray) -> Tensor:
            net = self._values(self.scorer.block(block), block, slice(None)).sub_(costs)
            if blur:
                net.add_(self.column_words[block, None] * self.row_words, alpha=blur / 2**32)
            at = np.nonzero(used[block] >= 0)
            net[at[0], used[block][at]] = -torch.inf
            return net

        every = np.arange(len(self.relations))
        return best_negatives(score, rows, CANDIDATES, Gallery(self.relations, every), every)

    def _values(self, scores: Tensor, rows: np.ndarray, columns: Any) -> Tensor:
        scores.sub_(self.means[columns]).mul_(self.weights[0])
        return scores.add_(self.row_words[rows, None] * self.column_words[columns], alpha=self.weights[1])
