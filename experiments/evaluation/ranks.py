"""Where a query's matches rank. Ties count against the model, so a collapsed one scores at the bottom."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hardneg.experiments.data.dataset import Dataset
from hardneg.miners import POSITIVE, Embeddings, Index, sample_positives
from hardneg.miners.search.vectors import BLOCK

SHORTLIST, LARGE = 32, 4096  # a larger gallery is first searched for each query's best few


class Ranker:
    """Ranks within one split. With one view, a query's copies are neither matches nor wrong."""

    def __init__(self, rows: Dataset, match_within: float) -> None:
        self.relations, self.one_view = rows.relations(positive_within=match_within), rows.references is None
        self.content = rows.views[-1].content
        self.some_matches = sample_positives(self.relations, 8, np.random.default_rng(0))

    def can_rank(self, queries: np.ndarray, gallery: np.ndarray) -> bool:
        """Whether some query has both a match and a wrong item to put below it."""
        for block in np.array_split(queries[:, None], 1 + len(queries) // 16):
            match = self._matches(block, gallery)
            if (match.any(axis=1) & (~match & ~self._copies(block, gallery)).any(axis=1)).any():
                return True
        return False

    def ranks(self, table: Embeddings, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """1 + the wrong items that score at least as high as each query's best match, or 0 if it has none."""
        found = np.zeros(len(queries), np.int64)
        if len(gallery) > LARGE:
            found = self._ranks_near_the_top(table, queries, gallery)
        rest = np.flatnonzero(found == 0)
        known = self._known_matches(queries[rest], gallery)
        for block, scores, tie in _score_blocks(table, queries[rest], gallery):
            # Nothing below a known match can matter, so few pairs need their relation looked up.
            floor = np.where(known[block] >= 0, np.take_along_axis(scores, known[block], 1), -np.inf).max(axis=1)
            at, column = np.divmod(np.flatnonzero(scores >= (floor - tie)[:, None]), len(gallery))
            found[rest[block]] = self._counted(queries[rest[block]], at, gallery[column], scores[at, column], tie)[0]
        return found

    def _ranks_near_the_top(self, table: Embeddings, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """The ranks that a search for the best few settles, and 0 for the other queries."""
        search = Index(table.references[gallery], table.metric, allow_zeros=True).search
        right, found = comparable(table.references[gallery], table), []
        reach = right.norm(dim=1).max()
        for block in np.array_split(queries, 1 + len(queries) // 8192):
            scores, columns, _ = (part.cpu().numpy() for part in search(table.queries[block], SHORTLIST))
            scores = -(scores**2) / 2 if table.metric == "euclidean" else scores
            at, tie = np.repeat(np.arange(len(block)), SHORTLIST), _ties(comparable(table.queries[block], table), reach)
            ranks, best = self._counted(block, at, gallery[columns.ravel()], scores.ravel(), tie)
            found.append(np.where(scores[:, -1] < best - 2 * tie, ranks, 0))
        return np.concatenate(found)

    def _counted(
        self, queries: np.ndarray, at: np.ndarray, item: np.ndarray, score: np.ndarray, tie: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each query's rank and its best match's score, among the pairs of `queries[at]` and `item`."""
        match = self._matches(query := queries[at], item)
        best, answer = np.full(len(queries), -np.inf), np.zeros(len(queries), np.int64)
        np.maximum.at(best, at[match], score[match])
        is_best = match & (score == best[at])
        answer[at[is_best]] = self.content[item[is_best]]
        wrong = ~match & ~self._copies(query, item) & (self.content[item] != answer[at])
        above = np.bincount(at[wrong & (score >= (best - tie)[at])], minlength=len(queries))
        return np.where(np.isfinite(best), 1 + above, 0), best

    def average_precisions(self, table: Embeddings, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """University-1652's trapezoidal AP, for queries that have a match."""
        found = []
        for block, scores, ties in _score_blocks(table, queries, gallery):
            for query, row, tie in zip(queries[block], scores, ties, strict=True):
                match = self._matches(query, gallery)
                wrong, true = np.sort(row[~match & ~self._copies(query, gallery)]), np.sort(row[match])[::-1]
                hits = np.arange(1, len(true) + 1)
                rank = hits + len(wrong) - np.searchsorted(wrong, true - tie)
                found.append((hits / rank + np.where(rank > 1, (hits - 1) / np.maximum(rank - 1, 1), 1)).mean() / 2)
        return np.array(found)

    def _copies(self, query: np.ndarray, item: np.ndarray) -> np.ndarray:
        return (self.content[query] == self.content[item]) & self.one_view

    def _matches(self, query: np.ndarray, item: np.ndarray) -> np.ndarray:
        return (self.relations.between(query, item) == POSITIVE) & ~self._copies(query, item)

    def _known_matches(self, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """The gallery positions of a few matches of each query, or -1."""
        place = np.full(len(self.content) + 1, -1)
        place[gallery] = np.arange(len(gallery))
        others = self.some_matches[queries]
        known = np.where(self._copies(queries[:, None], others), -1, place[others])
        if self.one_view:
            return known
        by_content = dict(zip(self.content[gallery].tolist(), range(len(gallery)), strict=True))
        return np.column_stack([known, [by_content.get(key, -1) for key in self.content[queries].tolist()]])


def _score_blocks(
    table: Embeddings, queries: np.ndarray, gallery: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Blocks of float64 scores, each with the gap below which a query's scores count as tied."""
    left, right = comparable(table.queries[queries], table), comparable(table.references[gallery], table)
    reach = right.norm(dim=1).max()
    bias = right.square().sum(1) * (-0.5 if table.metric == "euclidean" else 0)
    ties, step = _ties(left, reach), max(16, BLOCK // len(gallery))
    for block in (slice(start, start + step) for start in range(0, len(queries), step)):
        yield block, torch.addmm(bias, left[block], right.T).cpu().numpy(), ties[block]


def _ties(queries: torch.Tensor, reach: torch.Tensor) -> np.ndarray:
    return (1e-12 * reach * (reach + queries.norm(dim=1))).cpu().numpy()


def comparable(vectors: Any, table: Embeddings) -> torch.Tensor:
    """In float64, and of unit length if the metric is the cosine."""
    vectors = torch.as_tensor(vectors).double()
    return torch.nn.functional.normalize(vectors, dim=-1) if table.metric == "cosine" else vectors
