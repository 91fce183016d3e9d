"""One negative for each row, and each row a negative once (Martin Piotte's whale notebook)."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.negatives.auction import ScoredLists, auction
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.negatives.priced_search import PairScorer, best_negatives, search_with_costs
from hardneg.miners.relations.positives import sample_positives
from hardneg.miners.relations.rule import Relations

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
    problem = AssignmentProblem(table, relations, noise, seed)
    return problem.solve(rounds, *problem.candidates(np.arange(len(relations))))


class AssignmentProblem:
    """The values of pairs, never all at once. They are divided by 1 + noise, to keep a range of about 1."""

    def __init__(self, table: Embeddings, relations: Relations, noise: float, seed: int) -> None:
        relations.refuse_unpaired("An assignment")
        table.check(relations)
        self.scorer, self.relations, rng = PairScorer.of(table), relations, np.random.default_rng(seed)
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

    def candidates(self, rows: np.ndarray) -> ScoredLists:
        if self.screened:
            candidate_set = CandidateSet(self.relations, np.flatnonzero(self.playing))
            lists, values = search_with_costs(self.scorer, self.means, rows, CANDIDATES, candidate_set)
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

    def _search(self, rows: np.ndarray, prices: np.ndarray, blur: float, used: np.ndarray) -> ScoredLists:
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
        return best_negatives(score, rows, CANDIDATES, CandidateSet(self.relations, every), every)

    def _values(self, scores: Tensor, rows: np.ndarray, columns: Any) -> Tensor:
        scores.sub_(self.means[columns]).mul_(self.weights[0])
        return scores.add_(self.row_words[rows, None] * self.column_words[columns], alpha=self.weights[1])
