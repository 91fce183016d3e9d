"""Lists of each row's nearest negatives, on the ground or by embedding. -1 fills a short list."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from hardneg.miners.errors import InputError
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.relations.relation import NEGATIVE, POSITIVE, UNKNOWN
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import IndexKind, Metric, build_index
from hardneg.miners.search.vectors import BLOCK, refuse_zero_vectors

Ranking = tuple[np.ndarray, np.ndarray]  # scores and columns, best first. A column of -1 ends a list


class FoundNegatives(NamedTuple):
    """[Q, k] columns and float32 scores, and how many positive and unknown pairs were passed over for each row."""

    columns: np.ndarray
    scores: np.ndarray
    positive: np.ndarray
    unknown: np.ndarray


class NegativeSearch:
    """Searches candidates for negatives, however many positives outrank them. `references` are their vectors."""

    def __init__(
        self,
        candidate_set: CandidateSet,
        references: Any,
        metric: Metric,
        index: IndexKind = "exact",
        device: Any = None,
    ) -> None:
        self.candidate_set = candidate_set
        self.index = build_index(
            references, metric, candidate_set.relations.reference_groups[candidate_set.rows], index, device
        )

    def search(
        self,
        rows: np.ndarray,
        queries: Any,
        k: int,
        floors: np.ndarray | None = None,
        ceilings: np.ndarray | None = None,
        taken: np.ndarray | None = None,
    ) -> tuple[FoundNegatives, np.ndarray, np.ndarray]:
        """Also gives the counts over each ceiling, and which lists met their floor. `taken` rows are passed over."""
        relations, queries = self.candidate_set.relations, queries if torch.is_tensor(queries) else np.asarray(queries)
        above, floored = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
        groups = relations.skipped_groups(rows)

        def rank(which: np.ndarray, depth: int) -> Ranking:
            part = slice(which[0], which[-1] + 1) if which[-1] - which[0] < len(which) else which
            found = self.index.search(
                queries[part], depth, None if ceilings is None else ceilings[which], groups[which]
            )
            scores, columns, above[which] = (part.cpu().numpy() for part in found)
            if floors is not None:
                low = (scores < floors[which, None]) & (columns >= 0)
                columns[low], floored[which] = -1, low.any(axis=1)
            return scores, columns

        def relate(which: np.ndarray, columns: np.ndarray) -> np.ndarray:
            answer = self.candidate_set.between(rows[which, None], columns)
            for rows_taken in () if taken is None else taken[which].T:
                answer[self.candidate_set.rows[columns] == rows_taken[:, None]] = UNKNOWN
            return answer

        return (
            first_negatives(rank, relate, relations.most_negatives(rows, k), k, len(self.candidate_set)),
            above,
            floored,
        )


def similar_negatives(
    queries: Any,
    references: Any,
    k: int,
    relations: Relations,
    metric: Metric = "cosine",
    rows: np.ndarray | None = None,
    index: IndexKind = "exact",
    distinct: bool = False,
) -> np.ndarray:
    """For each query, the `k` negatives that score highest, hardest first, as [Q, k] int32.

    `references` has a vector for every row of `relations`. `rows` says whose the queries are, if they
    are only some. If k negatives exist anywhere they are found, however many positives outrank them.
    With `distinct`, a content that several rows share is listed once, by the first of them.

    >>> points = [[0.0], [1.0], [3.0]]
    >>> similar_negatives(points, points, 2, Relations(3, labels=list("aab")), "euclidean").tolist()
    [[2, -1], [2, -1], [1, 0]]
    """
    refuse_zero_vectors(queries, "queries", metric)
    refuse_zero_vectors(references, "references", metric)
    rows = np.arange(len(relations)) if rows is None else rows
    return hardest_negatives(queries, references, k, relations, metric, rows, index, distinct)


def hardest_negatives(
    queries: Any,
    references: Any,
    k: int,
    relations: Relations,
    metric: Metric,
    rows: np.ndarray,
    index: IndexKind,
    distinct: bool = False,
) -> np.ndarray:
    """As `similar_negatives`, for a model in training, whose vectors may be all zeros."""
    if (len(queries), len(references)) != (len(rows), relations.shape[1]):
        raise InputError(
            f"There are {len(queries)} queries for {len(rows)} rows "
            f"and {len(references)} references for {relations.shape[1]}."
        )
    candidate_set = (
        CandidateSet.of(relations, distinct=True) if distinct else CandidateSet(relations, np.arange(len(references)))
    )
    if len(candidate_set) < len(references):
        references = (references if torch.is_tensor(references) else np.asarray(references))[candidate_set.rows]
    device = next((side.device for side in (queries, references) if torch.is_tensor(side) and side.is_cuda), None)
    columns = NegativeSearch(candidate_set, references, metric, index, device).search(rows, queries, k)[0].columns
    return candidate_set.rows_of(columns)


def nearby_negatives(k: int, relations: Relations) -> np.ndarray:
    """For each row, the `k` negatives at its site that are nearest on the ground, as [N, k] int32."""
    if relations.places is None:
        raise InputError("GPS neighbours need positions.")
    lists = np.full((len(relations), k), -1, np.int32)
    for rows, tree in relations.places.trees():

        def rank(which: np.ndarray, depth: int, rows: np.ndarray = rows, tree: Any = tree) -> Ranking:
            metres, found = tree.query(tree.data[which], depth, workers=torch.get_num_threads())
            return -metres.reshape(len(which), depth), rows[found.reshape(len(which), depth)]

        def relate(which: np.ndarray, others: np.ndarray, rows: np.ndarray = rows) -> np.ndarray:
            return relations.between(rows[which, None], others)

        lists[rows] = first_negatives(rank, relate, relations.most_negatives(rows, k), k, len(rows)).columns
    return lists


def first_negatives(
    rank: Callable[[np.ndarray, int], Ranking],
    relate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    wanted: np.ndarray,
    k: int,
    deepest: int,
) -> FoundNegatives:
    """Keep the first k negatives of each ranking, and rank deeper for the rows that have fewer than `wanted`."""
    size = len(wanted)
    found = FoundNegatives(
        np.full((size, k), -1, np.int32), np.full((size, k), -np.inf, "f4"), *np.zeros((2, size), int)
    )
    pending, depth = np.flatnonzero((wanted > 0) & (deepest > 0)), min(k + 2 + k // 32, deepest)
    while len(pending):
        short = []
        for which in np.array_split(pending, min(len(pending), -(-len(pending) * depth // BLOCK))):
            scores, columns = rank(which, depth)
            relations = relate(which, columns)
            negative = (relations == NEGATIVE) & (columns >= 0)
            if (simple := negative[:, :k].all(axis=1) & (depth >= k)).any():
                found.columns[which[simple]], found.scores[which[simple]] = columns[simple, :k], scores[simple, :k]
            which, scores, columns, relations, negative = (
                a[~simple] for a in (which, scores, columns, relations, negative)
            )
            place = negative.cumsum(axis=1, dtype=np.int32)
            at = np.nonzero(negative & (place <= k))
            to = which[at[0]], place[at] - 1
            found.columns[to], found.scores[to] = columns[at], scores[at]
            for counts, kind in ((found.positive, POSITIVE), (found.unknown, UNKNOWN)):
                counts[which] = ((relations == kind) & (columns >= 0) & (place < k)).sum(axis=1)
            short.append(which[(place[:, -1] < wanted[which]) & (columns[:, -1] >= 0)])
        pending = np.concatenate(short) if depth < deepest else pending[:0]
        depth = min(4 * depth + 16, deepest)
    return found
