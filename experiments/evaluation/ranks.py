"""Finds where a query's matches rank in a gallery.

Ties count against the model, so one that gives every item the same embedding scores at the bottom.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hardneg.experiments.data.dataset import Dataset
from hardneg.miners import POSITIVE, Embeddings, Index, sample_positives
from hardneg.miners.search.vectors import BLOCK

LARGE = 4096  # a gallery with more items is first searched for a shortlist of each query's best items
SHORTLIST = 32  # the length of that list
SAMPLED_MATCHES = 8  # for each query, to put a floor under its best match's score
TIE_TOLERANCE = 1e-12  # float64 scores of vectors of unit length count as tied if they are this close

QUERIES_PER_CHECK = 16  # few, because the first queries usually show that ranking is possible
QUERIES_PER_SEARCH = 8192
MIN_QUERIES_PER_BLOCK = 16


class Ranker:
    """Ranks gallery items for queries, within one split.

    A match is an item that `Relations` calls a positive of the query, and any other item is wrong. With one view, the
    query itself and its copies are neither. In every method, `queries` and `gallery` are [Q] and [G] arrays of row
    numbers within the split, and `embeddings` has a vector for each of the split's rows.

    Args:
        rows: The split.
        match_within: An item within this many metres of the query is a match.
    """

    def __init__(self, rows: Dataset, match_within: float) -> None:
        self._relations = rows.relations(positive_within=match_within)
        self._one_view = rows.references is None
        self._content = rows.views[-1].content  # a hash of each row's gallery item, which copies share
        self._sampled_matches = sample_positives(self._relations, SAMPLED_MATCHES, np.random.default_rng(0))

    def can_rank(self, queries: np.ndarray, gallery: np.ndarray) -> bool:
        """Return True if some query has both a match and a wrong item in the gallery."""
        for block in np.array_split(queries[:, None], 1 + len(queries) // QUERIES_PER_CHECK):
            is_match = self._is_match(block, gallery)
            is_wrong = ~is_match & ~self._is_copy(block, gallery)
            if (is_match.any(axis=1) & is_wrong.any(axis=1)).any():
                return True
        return False

    def ranks(self, embeddings: Embeddings, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Return the [Q] ranks of the queries' best matches, with 0 for a query that has no match.

        A rank is 1 plus the number of wrong items that score at least as high as the best match. Copies of that match
        do not count as wrong.
        """
        if len(gallery) > LARGE:
            ranks = self._ranks_from_shortlists(embeddings, queries, gallery)
        else:
            ranks = np.zeros(len(queries), np.int64)
        unsettled = np.flatnonzero(ranks == 0)
        ranks[unsettled] = self._ranks_from_all_scores(embeddings, queries[unsettled], gallery)
        return ranks

    def average_precisions(self, embeddings: Embeddings, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Return the [Q] average precisions, by University-1652's trapezoidal rule. Each query must have a match."""
        precisions = []
        for block, scores, tolerances in _score_blocks(embeddings, queries, gallery):
            for query, query_scores, tolerance in zip(queries[block], scores, tolerances, strict=True):
                is_match = self._is_match(query, gallery)
                is_wrong = ~is_match & ~self._is_copy(query, gallery)
                precisions.append(_average_precision(query_scores[is_match], query_scores[is_wrong], tolerance))
        return np.array(precisions)

    def _ranks_from_shortlists(self, embeddings: Embeddings, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Return the ranks that a search for each query's best few items settles, and 0 for the other queries."""
        index = Index(embeddings.references[gallery], embeddings.metric, allow_zeros=True)
        max_norm = comparable(embeddings.references[gallery], embeddings).norm(dim=1).max()
        settled_ranks = []
        for block in np.array_split(queries, 1 + len(queries) // QUERIES_PER_SEARCH):
            found = index.search(embeddings.queries[block], SHORTLIST)
            scores, positions, _ = (tensor.cpu().numpy() for tensor in found)
            if embeddings.metric == "euclidean":
                scores = -(scores**2) / 2  # the scale of `_score_blocks`, for which the tolerances are made
            tolerances = _tie_tolerances(comparable(embeddings.queries[block], embeddings), max_norm)
            pair_queries = np.repeat(np.arange(len(block)), SHORTLIST)
            pair_items = gallery[positions.ravel()]
            ranks, best_scores = self._rank_among_pairs(block, pair_queries, pair_items, scores.ravel(), tolerances)
            # If the list ends clearly below the best match, no item beyond it can change the rank.
            is_settled = scores[:, -1] < best_scores - 2 * tolerances
            settled_ranks.append(np.where(is_settled, ranks, 0))
        return np.concatenate(settled_ranks)

    def _ranks_from_all_scores(self, embeddings: Embeddings, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Return the ranks by scoring every gallery item for every query."""
        ranks = np.zeros(len(queries), np.int64)
        known_matches = self._known_matches(queries, gallery)
        for block, scores, tolerances in _score_blocks(embeddings, queries, gallery):
            # Nothing below a known match can matter, so few pairs need their relation looked up.
            known = known_matches[block]
            floors = np.where(known >= 0, np.take_along_axis(scores, known, 1), -np.inf).max(axis=1)
            reaches_floor = scores >= (floors - tolerances)[:, None]
            pair_queries, positions = np.divmod(np.flatnonzero(reaches_floor), len(gallery))
            ranks[block], _ = self._rank_among_pairs(
                queries[block], pair_queries, gallery[positions], scores[pair_queries, positions], tolerances
            )
        return ranks

    def _rank_among_pairs(
        self,
        queries: np.ndarray,
        pair_queries: np.ndarray,
        pair_items: np.ndarray,
        pair_scores: np.ndarray,
        tolerances: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rank each query's best match among some scored pairs of a query and a gallery item.

        Args:
            queries: The [Q] rows of the queries.
            pair_queries: For each of P pairs, its query's position in `queries`.
            pair_items: For each pair, its item's row.
            pair_scores: For each pair, its score.
            tolerances: For each query, the gap within which its scores are tied.

        Returns:
            The [Q] ranks and the [Q] scores of the best matches. They are 0 and -inf where no pair is a match.
        """
        query_rows = queries[pair_queries]
        is_match = self._is_match(query_rows, pair_items)
        best_scores = np.full(len(queries), -np.inf)
        np.maximum.at(best_scores, pair_queries[is_match], pair_scores[is_match])

        # A copy of the best match always ties with it, which no model can help.
        is_best = is_match & (pair_scores == best_scores[pair_queries])
        best_content = np.zeros(len(queries), np.int64)
        best_content[pair_queries[is_best]] = self._content[pair_items[is_best]]
        differs_from_best = self._content[pair_items] != best_content[pair_queries]

        is_wrong = ~is_match & ~self._is_copy(query_rows, pair_items) & differs_from_best
        is_as_high = pair_scores >= (best_scores - tolerances)[pair_queries]
        wrong_counts = np.bincount(pair_queries[is_wrong & is_as_high], minlength=len(queries))
        return np.where(np.isfinite(best_scores), 1 + wrong_counts, 0), best_scores

    def _is_copy(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return whether each item is the query itself or a copy of it, which it never is with two views."""
        return (self._content[queries] == self._content[items]) & self._one_view

    def _is_match(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return whether each item is a match of its query. The two arrays of rows are broadcast together."""
        return (self._relations.between(queries, items) == POSITIVE) & ~self._is_copy(queries, items)

    def _known_matches(self, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Return the gallery positions of a few matches of each query, padded with -1."""
        position_of_row = np.full(len(self._content) + 1, -1)  # the spare entry maps the padding, row -1, to -1
        position_of_row[gallery] = np.arange(len(gallery))
        sampled = self._sampled_matches[queries]
        positions = np.where(self._is_copy(queries[:, None], sampled), -1, position_of_row[sampled])
        if self._one_view:
            return positions
        # The query's own reference is a match too, but the gallery may hold another row's copy of it.
        position_of_content = dict(zip(self._content[gallery].tolist(), range(len(gallery)), strict=True))
        own_references = [position_of_content.get(content, -1) for content in self._content[queries].tolist()]
        return np.column_stack([positions, own_references])


def comparable(vectors: Any, embeddings: Embeddings) -> torch.Tensor:
    """Return [..., D] `vectors` in float64, and of unit length if the metric of `embeddings` is the cosine."""
    vectors = torch.as_tensor(vectors).double()
    if embeddings.metric == "cosine":
        return torch.nn.functional.normalize(vectors, dim=-1)
    return vectors


def _score_blocks(
    embeddings: Embeddings, queries: np.ndarray, gallery: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield slices of `queries`, each with its [B, G] float64 scores and its [B] tie tolerances."""
    query_vectors = comparable(embeddings.queries[queries], embeddings)
    gallery_vectors = comparable(embeddings.references[gallery], embeddings)
    tolerances = _tie_tolerances(query_vectors, gallery_vectors.norm(dim=1).max())
    # For one query q, the score q·g - |g|²/2 orders the items g as their distances do.
    norm_weight = -0.5 if embeddings.metric == "euclidean" else 0
    bias = gallery_vectors.square().sum(1) * norm_weight

    block_size = max(MIN_QUERIES_PER_BLOCK, BLOCK // len(gallery))
    for start in range(0, len(queries), block_size):
        block = slice(start, start + block_size)
        scores = torch.addmm(bias, query_vectors[block], gallery_vectors.T)
        yield block, scores.cpu().numpy(), tolerances[block]


def _tie_tolerances(query_vectors: torch.Tensor, max_gallery_norm: torch.Tensor) -> np.ndarray:
    """Return the gap within which each query's scores count as tied. Rounding errors grow with the vectors' norms."""
    return (TIE_TOLERANCE * max_gallery_norm * (max_gallery_norm + query_vectors.norm(dim=1))).cpu().numpy()


def _average_precision(match_scores: np.ndarray, wrong_scores: np.ndarray, tolerance: float) -> float:
    """Return one query's AP: the mean, over its matches, of the precisions just before and at each of them."""
    best_first = np.sort(match_scores)[::-1]
    wrong_above = len(wrong_scores) - np.searchsorted(np.sort(wrong_scores), best_first - tolerance)
    hits = np.arange(1, len(best_first) + 1)
    ranks = hits + wrong_above
    precision_at = hits / ranks
    precision_before = np.where(ranks > 1, (hits - 1) / np.maximum(ranks - 1, 1), 1)
    return (precision_at + precision_before).mean() / 2
