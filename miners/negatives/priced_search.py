"""Searches for an auction, in which prices and noise alter the scores, so that a plain index cannot rank them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.negatives.auction import ScoredLists
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.negatives.neighbours import NegativeSearch, Ranking, first_negatives
from hardneg.miners.search.vectors import BLOCK

INT32_RANGE = 2**32  # a random int32 divided by this is uniform noise with a range of 1
FEWEST_ROWS_AT_ONCE = 16  # that are scored against all columns, however many columns there are


@dataclass(frozen=True)
class PairScorer:
    """Computes float32 scores between queries and references. Euclidean scores are negated distances.

    Attributes:
        queries: [Q, D] vectors, normalised for the cosine and centred for distances.
        references: [R, D] vectors, prepared in the same way.
        squared_norms: [R] those of the references, for distances. With the other metrics it is None.
    """

    queries: Tensor
    references: Tensor
    squared_norms: Tensor | None

    @classmethod
    def of(cls, table: Embeddings) -> PairScorer:
        """Return the scorer of a table. It works on the device that holds the references."""
        references = _as_tensor(table.references).float()
        queries = _as_tensor(table.queries).to(references.device).float()
        if table.metric == "cosine":
            return cls(normalize(queries), normalize(references), None)
        if table.metric == "dot":
            return cls(queries, references, None)
        centre = references.median(dim=0).values  # far from the origin, float32 would lose the distances
        references = references - centre
        return cls(queries - centre, references, references.square().sum(1))

    def against_all(self, rows: np.ndarray) -> Tensor:
        """Return the [len(rows), R] scores of these queries against every reference."""
        queries = self.queries[rows]
        if self.squared_norms is None:
            return queries @ self.references.T
        squared_distances = torch.addmm(self.squared_norms, queries, self.references.T, alpha=-2)
        squared_distances.add_(queries.square().sum(1, keepdim=True))
        return squared_distances.clamp_(min=0).sqrt_().neg_()

    def against_lists(self, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """Return the scores of each query in `rows` against its own list in the [len(rows), K] `columns`.

        The score in the place of a -1 means nothing.
        """
        indices = torch.as_tensor(columns % len(self.references), device=self.references.device)
        queries = self.queries[rows, None]
        references = embedding(indices, self.references)
        if self.squared_norms is None:
            return references.mul_(queries).sum(2)
        return -references.sub_(queries).norm(dim=2)


def search_with_costs(
    scorer: PairScorer, costs: Tensor, rows: np.ndarray, k: int, candidate_set: CandidateSet
) -> ScoredLists:
    """Return the best negatives by dot product less a cost for each reference.

    With the cost as one more dimension, this is a dot product too, so the fast exact index can search it.

    Args:
        scorer: Holds the vectors. Its metric must be the cosine or the dot product.
        costs: [R] each reference's cost.
        rows: The queries to search for.
        k: How many negatives each should get.
        candidate_set: The references that may be returned.

    Returns:
        [len(rows), k] references, best first and padded with -1, and their scores less their costs.
    """
    references = torch.cat([scorer.references[candidate_set.rows], -costs[candidate_set.rows, None]], dim=1)
    queries = torch.cat([scorer.queries[rows], references.new_ones(len(rows), 1)], dim=1)
    found = NegativeSearch(candidate_set, references, "dot").search(rows, queries, k).found
    return candidate_set.rows_of(found.columns), found.scores


def best_negatives(
    score: Callable[[np.ndarray], Tensor], bidders: np.ndarray, k: int, candidate_set: CandidateSet, rows: np.ndarray
) -> ScoredLists:
    """Return the best negatives by any score, which is computed for every column.

    Args:
        score: Given some of `bidders`, it returns their scores against all C columns, with minus infinity where a
            pair is not allowed.
        bidders: The anchors to search for, as places in `rows`.
        k: How many negatives each should get.
        candidate_set: The C references that may be returned.
        rows: Which query each anchor is.

    Returns:
        [len(bidders), k] columns, best first, and their scores. -1 and minus infinity fill a short list.
    """
    relations = candidate_set.relations
    anchors = rows[bidders]
    column_groups = torch.from_numpy(relations.reference_groups[candidate_set.rows])
    skipped_groups = relations.skipped_groups(anchors)

    def rank(block: np.ndarray, depth: int) -> Ranking:
        # These are allocated first. Small results that were kept between the large temporaries would fragment the heap.
        best_scores = torch.empty(len(block), depth)
        columns = torch.empty(len(block), depth, dtype=torch.int64)
        rows_at_once = max(FEWEST_ROWS_AT_ONCE, 2 * BLOCK // len(candidate_set))  # `BLOCK` counts float64 elements
        for start in range(0, len(block), rows_at_once):
            part = slice(start, start + rows_at_once)
            scores = score(bidders[block[part]])
            if depth > 2 * k:  # the first ranking fell short, so a large label is probably in the way
                in_skipped_group = torch.from_numpy(skipped_groups[block[part], None]) == column_groups
                scores.masked_fill_(in_skipped_group.to(scores.device), -torch.inf)
            top = scores.topk(depth)
            best_scores[part] = top.values
            columns[part] = top.indices
        columns.masked_fill_(best_scores == -torch.inf, -1)
        return best_scores.numpy(), columns.numpy()

    def relate(block: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return candidate_set.between(anchors[block, None], columns)

    found = first_negatives(rank, relate, relations.most_negatives(anchors, k), k, len(candidate_set))
    return found.columns, found.scores


def _as_tensor(vectors: Any) -> Tensor:
    if isinstance(vectors, Tensor):
        return vectors.detach()
    return torch.tensor(np.asarray(vectors))
