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
from hardneg.miners.negatives.priced_search import INT32_RANGE, PairScorer, best_negatives, search_with_costs
from hardneg.miners.relations.positives import sample_positives
from hardneg.miners.relations.rule import Relations

CANDIDATES = 64  # columns in the list that a row bids for
SAMPLE = 512  # queries, from which the scores' range and the columns' means are taken
SAMPLE_BLOCKS = 16  # the sample is scored in this many blocks, to save memory
ROWS_AT_ONCE = 64  # when the values of listed pairs are computed
TIE_BREAK = 1e-5  # noise that is always there, so that equal rows list different columns


def assign(table: Embeddings, relations: Relations, noise: float = 0.0, rounds: int = 1, seed: int = 0) -> np.ndarray:
    """Return the hardest one-to-one choice of negatives: each row gets one negative, and is the negative of one row.

    It maximises the total of score + noise·U, where U is uniform and seeded per pair. Scores other than cosines
    are first scaled to a range of 1. With one view, rows that have no positive take no part.

    Args:
        table: The vectors of N rows.
        relations: Among those rows.
        noise: The weight of U. More noise gives easier negatives.
        rounds: How many assignments to make. None of them repeats a pair of an earlier one, in either direction.
        seed: Seeds the noise.

    Returns:
        [N, rounds] rows, as int32. -1 marks a row that could not be matched.

    Raises:
        InputError: If `relations` are not among the table's rows, a vector is not finite or, with the cosine metric,
            a vector is all zeros.

    >>> points = np.array([[0.0], [1.0], [3.0], [9.0]])
    >>> assign(Embeddings(points, points, "euclidean"), Relations(4, labels=list("abab")))[:, 0].tolist()
    [1, 0, 3, 2]
    """
    table.refuse_zeros()
    problem = AssignmentProblem(table, relations, noise, seed)
    lists, values = problem.candidates(np.arange(len(relations)))
    return problem.solve(rounds, lists, values)


class AssignmentProblem:
    """The two steps of `assign`: listing candidates, which workers can share, and solving.

    The problem is an N × N matrix, with a row for each query and a column for each reference, which is never held
    whole. A pair's value is its scaled score plus its noise, divided by 1 + `noise` to keep a range of about 1.

    Args:
        table: The vectors of N rows.
        relations: Among those rows.
        noise: The weight of the noise.
        seed: Problems with the same arguments have the same values, in any process.

    Raises:
        InputError: If `relations` are not among the table's rows, or a vector is not finite.
    """

    def __init__(self, table: Embeddings, relations: Relations, noise: float, seed: int) -> None:
        relations.refuse_unpaired("An assignment")
        table.check(relations)
        self._relations = relations
        self._scorer = PairScorer.of(table)
        if not (self._scorer.queries.isfinite().all() and self._scorer.references.isfinite().all()):
            raise InputError("The table holds NaN or infinity.")
        rng = np.random.default_rng(seed)

        # Each column is used once, so its mean can be taken off. Otherwise every row would list the same hubs.
        self._column_means, score_range = self._sample_scores(rng)
        unit = 1.0
        if table.metric != "cosine" and score_range:
            unit = score_range
        self._values_are_products = not noise and table.metric != "euclidean"  # then an index can search them
        noise += TIE_BREAK
        self._score_weight = 1 / unit / (1 + noise)
        self._noise_weight = noise / (1 + noise) / INT32_RANGE
        self._span = (score_range / unit + noise) / (1 + noise)

        # A pair's noise is the int32 product of two random keys: a hash that any block can compute in one step.
        random_keys = rng.integers(-INT32_RANGE // 2, INT32_RANGE // 2, (2, len(relations)), np.int32)
        keys = torch.as_tensor(random_keys, device=self._scorer.references.device)
        self._row_keys = keys[0] | 1  # an odd factor maps different keys to different products
        self._column_keys = keys[1]

        has_positive = sample_positives(relations, 1, rng)[:, 0] >= 0
        self._takes_part = has_positive | relations.two_views

    def candidates(self, rows: np.ndarray) -> ScoredLists:
        """Return the `CANDIDATES` most valuable negatives of each of `rows`, and their values, best first."""
        if self._values_are_products:
            candidate_set = CandidateSet(self._relations, np.flatnonzero(self._takes_part))
            lists, values = search_with_costs(self._scorer, self._column_means, rows, CANDIDATES, candidate_set)
            values *= self._score_weight
        else:
            size = len(self._relations)
            lists, values = self._search(rows, prices=np.zeros(size), blur=0, used=np.empty((size, 0), int))
        return np.where(self._takes_part[rows, None], lists, -1), values

    def solve(self, rounds: int, lists: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """Return [N, rounds] assigned negatives, as `assign` does.

        Args:
            rounds: How many assignments to make.
            lists: What `candidates` returned, for all N rows.
            values: Their values. With None, they are computed again.
        """
        lists = np.array(lists)
        rows = np.arange(len(lists))
        if values is None:
            values = self._listed_values(lists)
        values = np.where(lists >= 0, values, -np.inf)
        beyond = values[:, -1].copy()
        used = np.empty((len(rows), 0), np.int64)  # for each round: a row's negative, and the row whose negative it is
        for _ in range(rounds):
            matches = auction((lists, values), beyond, partial(self._search, used=used), len(rows), self._span)
            is_matched = matches >= 0
            matched_by = np.full(len(rows), -1)
            matched_by[matches[is_matched]] = rows[is_matched]
            used = np.column_stack([used, matches, matched_by])
            values[(lists == matches[:, None]) | (lists == matched_by[:, None])] = -np.inf
        return used[:, ::2].astype(np.int32)

    def _sample_scores(self, rng: np.random.Generator) -> tuple[Tensor, float]:
        """Each column's mean score, and the range of all scores, from a sample of the queries."""
        sample = rng.permutation(len(self._relations))[:SAMPLE]
        sums = []
        lows = []
        highs = []
        for block in np.array_split(sample, min(len(sample), SAMPLE_BLOCKS)):
            scores = self._scorer.against_all(block)
            sums.append(scores.sum(0))
            lows.append(scores.min())
            highs.append(scores.max())
        means = torch.stack(sums).sum(0) / len(sample)
        return means, float(torch.stack(highs).max() - torch.stack(lows).min())

    def _listed_values(self, lists: np.ndarray) -> np.ndarray:
        values = []
        for block in np.array_split(np.arange(len(lists)), 1 + len(lists) // ROWS_AT_ONCE):
            scores = self._scorer.against_lists(block, lists[block])
            values.append(self._to_values(scores, block, lists[block]))
        return torch.cat(values).cpu().numpy()

    def _search(self, rows: np.ndarray, prices: np.ndarray, blur: float, used: np.ndarray) -> ScoredLists:
        """The search that `auction` asks for. It passes over the [N, any] columns that each row has `used`."""
        prices = np.where(self._takes_part, prices, np.inf)
        costs = torch.as_tensor(prices, dtype=torch.float32, device=self._column_keys.device)

        def net_values(block: np.ndarray) -> Tensor:
            values = self._to_values(self._scorer.against_all(block), block, slice(None)).sub_(costs)
            if blur:  # the keys change sides, so that the blur differs from the pair's own noise
                values.add_(self._column_keys[block, None] * self._row_keys, alpha=blur / INT32_RANGE)
            used_columns = used[block]
            within_block, places = np.nonzero(used_columns >= 0)
            values[within_block, used_columns[within_block, places]] = -torch.inf
            return values

        all_rows = np.arange(len(self._relations))
        return best_negatives(net_values, rows, CANDIDATES, CandidateSet(self._relations, all_rows), all_rows)

    def _to_values(self, scores: Tensor, rows: np.ndarray, columns: Any) -> Tensor:
        """Turn the scores of `rows` against `columns` into values, in place."""
        scores.sub_(self._column_means[columns]).mul_(self._score_weight)
        return scores.add_(self._row_keys[rows, None] * self._column_keys[columns], alpha=self._noise_weight)
