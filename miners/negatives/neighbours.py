"""Lists of each row's nearest negatives, on the ground or by embedding. -1 fills a short list."""

import math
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

# A first ranking goes a little deeper than k, since a few of its results will be positives.
SPARE_RESULTS = 2
ONE_MORE_SPARE_PER = 32
# A ranking with too few negatives is repeated at DEPTH_GROWTH · depth + DEPTH_STEP.
DEPTH_GROWTH = 4
DEPTH_STEP = 16

Ranking = tuple[np.ndarray, np.ndarray]  # [Q, depth] scores and columns, best first. A column of -1 ends a list


class FoundNegatives(NamedTuple):
    """The best k negatives of Q queries.

    Attributes:
        columns: [Q, k] int32 columns, best first, with -1 at the end of a short list.
        scores: [Q, k] their float32 scores, with minus infinity in the empty places.
        positive: [Q] how many positives were passed over on the way.
        unknown: [Q] how many unknown pairs were.
    """

    columns: np.ndarray
    scores: np.ndarray
    positive: np.ndarray
    unknown: np.ndarray


class BoundedResult(NamedTuple):
    """What a search between floors and ceilings found for Q queries.

    Attributes:
        found: The negatives.
        above_ceiling: [Q] how many candidates scored above each query's ceiling.
        hit_floor: [Q] whether each query's ranking reached its floor.
    """

    found: FoundNegatives
    above_ceiling: np.ndarray
    hit_floor: np.ndarray


class NegativeSearch:
    """An index over some candidates that returns only negatives, however many positives outrank them.

    Args:
        candidate_set: The C references to search.
        references: [C, D] their vectors, in the order of the set's columns.
        metric: How vectors are compared.
        index: `exact`, or faiss's `ivf` or `hnsw`.
        device: Where the search runs.
    """

    def __init__(
        self,
        candidate_set: CandidateSet,
        references: Any,
        metric: Metric,
        index: IndexKind = "exact",
        device: Any = None,
    ) -> None:
        self.candidate_set = candidate_set
        groups = candidate_set.relations.reference_groups[candidate_set.rows]
        self.index = build_index(references, metric, groups, index, device)

    def search(
        self,
        rows: np.ndarray,
        queries: Any,
        k: int,
        floors: np.ndarray | None = None,
        ceilings: np.ndarray | None = None,
        taken: np.ndarray | None = None,
    ) -> BoundedResult:
        """Return the `k` highest-scoring negatives of each query, as columns of the candidate set.

        Args:
            rows: [Q] which queries these are.
            queries: [Q, D] their vectors.
            k: How many negatives each should get.
            floors: [Q] the lowest score that each query's negatives may have.
            ceilings: [Q] the highest.
            taken: [Q, any] references that each query has already, and that are passed over.
        """
        relations = self.candidate_set.relations
        if not torch.is_tensor(queries):
            queries = np.asarray(queries)
        above_ceiling = np.zeros(len(rows), np.int64)
        hit_floor = np.zeros(len(rows), bool)
        skipped_groups = relations.skipped_groups(rows)

        def rank(block: np.ndarray, depth: int) -> Ranking:
            is_consecutive = block[-1] - block[0] < len(block)
            vectors = queries[block[0] : block[-1] + 1] if is_consecutive else queries[block]  # a slice is no copy
            block_ceilings = None if ceilings is None else ceilings[block]
            result = self.index.search(vectors, depth, block_ceilings, skipped_groups[block])
            scores = result.scores.cpu().numpy()
            columns = result.indices.cpu().numpy()
            above_ceiling[block] = result.above.cpu().numpy()
            if floors is not None:
                too_low = (scores < floors[block, None]) & (columns >= 0)
                columns[too_low] = -1
                hit_floor[block] = too_low.any(axis=1)
            return scores, columns

        def relate(block: np.ndarray, columns: np.ndarray) -> np.ndarray:
            answers = self.candidate_set.between(rows[block, None], columns)
            if taken is not None:
                for taken_rows in taken[block].T:
                    answers[self.candidate_set.rows[columns] == taken_rows[:, None]] = UNKNOWN
            return answers

        found = first_negatives(rank, relate, relations.most_negatives(rows, k), k, len(self.candidate_set))
        return BoundedResult(found, above_ceiling, hit_floor)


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
    """Return the `k` negatives that score highest for each query.

    If k negatives exist anywhere they are found, however many positives outrank them.

    Args:
        queries: [Q, D] vectors, as an array or a tensor.
        references: [R, D] a vector for every reference of `relations`.
        k: How many negatives each query should get.
        relations: Says which references are negatives of which queries.
        metric: `cosine`, `dot` or `euclidean`.
        rows: [Q] which queries of `relations` the vectors belong to. By default, all of them in order.
        index: `exact`, or faiss's `ivf` or `hnsw`.
        distinct: Whether a content that several references share is listed only once, by the first of them.

    Returns:
        [Q, k] references as int32, hardest first, with -1 at the end of a short list.

    Raises:
        InputError: If the vectors do not fit `relations` and `rows` or, with the cosine metric, one is all zeros.

    >>> points = [[0.0], [1.0], [3.0]]
    >>> similar_negatives(points, points, 2, Relations(3, labels=list("aab")), "euclidean").tolist()
    [[2, -1], [2, -1], [1, 0]]
    """
    refuse_zero_vectors(queries, "queries", metric)
    refuse_zero_vectors(references, "references", metric)
    if rows is None:
        rows = np.arange(len(relations))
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
    """Return what `similar_negatives` does, but accept vectors that are all zeros, as a model in training may give.

    Args:
        queries: [Q, D] vectors, as an array or a tensor.
        references: [R, D] a vector for every reference of `relations`.
        k: How many negatives each query should get.
        relations: Says which references are negatives of which queries.
        metric: How vectors are compared.
        rows: [Q] which queries of `relations` the vectors belong to.
        index: The kind of index to search.
        distinct: Whether a content that several references share is listed only once.

    Raises:
        InputError: If the number of vectors does not fit `relations` and `rows`.
    """
    if len(queries) != len(rows) or len(references) != relations.shape[1]:
        raise InputError(
            f"There are {len(queries)} queries for {len(rows)} rows "
            f"and {len(references)} references for {relations.shape[1]}."
        )
    if distinct:
        candidate_set = CandidateSet.of(relations, distinct=True)
    else:
        candidate_set = CandidateSet(relations, np.arange(len(references)))
    if len(candidate_set) < len(references):
        if not torch.is_tensor(references):
            references = np.asarray(references)
        references = references[candidate_set.rows]
    search = NegativeSearch(candidate_set, references, metric, index, gpu_of(queries, references))
    return candidate_set.rows_of(search.search(rows, queries, k).found.columns)


def gpu_of(queries: Any, references: Any) -> torch.device | None:
    """Return the GPU that holds the queries or, failing that, the references. If neither is on one, return None."""
    for vectors in (queries, references):
        if torch.is_tensor(vectors) and vectors.is_cuda:
            return vectors.device
    return None


def nearby_negatives(k: int, relations: Relations) -> np.ndarray:
    """Return, for each of the N rows, the `k` negatives at its site that are nearest on the ground.

    Returns:
        [N, k] rows as int32, nearest first, with -1 at the end of a short list.

    Raises:
        InputError: If `relations` has no places.
    """
    if relations.places is None:
        raise InputError("GPS neighbours need positions.")
    lists = np.full((len(relations), k), -1, np.int32)
    for rows, tree in relations.places.trees():
        lists[rows] = _nearby_at_site(k, relations, rows, tree)
    return lists


def first_negatives(
    rank: Callable[[np.ndarray, int], Ranking],
    relate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    wanted: np.ndarray,
    k: int,
    deepest: int,
) -> FoundNegatives:
    """Keep the first `k` negatives of each of Q queries' rankings, and rank deeper for the queries that lack some.

    Args:
        rank: `rank(block, depth)` returns the best `depth` columns of some queries. `block` holds numbers below Q,
            in rising order.
        relate: `relate(block, columns)` returns the relations of those queries to their ranked columns.
        wanted: [Q] how many negatives each query can have, up to `k`. Its search ends when it has that many.
        k: The length of the lists.
        deepest: How many columns there are.
    """
    size = len(wanted)
    found = FoundNegatives(
        columns=np.full((size, k), -1, np.int32),
        scores=np.full((size, k), -np.inf, np.float32),
        positive=np.zeros(size, int),
        unknown=np.zeros(size, int),
    )
    if not deepest:
        return found
    pending = np.flatnonzero(wanted > 0)
    depth = min(k + SPARE_RESULTS + k // ONE_MORE_SPARE_PER, deepest)
    while len(pending):
        block_count = min(len(pending), math.ceil(len(pending) * depth / BLOCK))
        short = []
        for block in np.array_split(pending, block_count):
            scores, columns = rank(block, depth)
            short.append(_keep_negatives(found, block, scores, columns, relate(block, columns), wanted))
        if depth == deepest:
            break
        pending = np.concatenate(short)
        depth = min(DEPTH_GROWTH * depth + DEPTH_STEP, deepest)
    return found


def _keep_negatives(
    found: FoundNegatives,
    block: np.ndarray,
    scores: np.ndarray,
    columns: np.ndarray,
    answers: np.ndarray,
    wanted: np.ndarray,
) -> np.ndarray:
    """Write a block's first negatives into `found`, and return the queries for which a deeper ranking may find more."""
    k = found.columns.shape[1]
    is_negative = (answers == NEGATIVE) & (columns >= 0)

    # Most rankings start with k negatives, and are simply copied.
    is_clean = is_negative[:, :k].all(axis=1) & (columns.shape[1] >= k)
    if is_clean.any():
        found.columns[block[is_clean]] = columns[is_clean, :k]
        found.scores[block[is_clean]] = scores[is_clean, :k]
    is_mixed = ~is_clean
    block = block[is_mixed]
    scores = scores[is_mixed]
    columns = columns[is_mixed]
    answers = answers[is_mixed]
    is_negative = is_negative[is_mixed]

    negatives_so_far = is_negative.cumsum(axis=1, dtype=np.int32)
    kept = np.nonzero(is_negative & (negatives_so_far <= k))
    destinations = block[kept[0]], negatives_so_far[kept] - 1
    found.columns[destinations] = columns[kept]
    found.scores[destinations] = scores[kept]

    before_the_end = (columns >= 0) & (negatives_so_far < k)
    found.positive[block] = ((answers == POSITIVE) & before_the_end).sum(axis=1)
    found.unknown[block] = ((answers == UNKNOWN) & before_the_end).sum(axis=1)
    return block[(negatives_so_far[:, -1] < wanted[block]) & (columns[:, -1] >= 0)]


def _nearby_at_site(k: int, relations: Relations, rows: np.ndarray, tree: Any) -> np.ndarray:
    """The lists of one site's `rows`, whose positions are in the k-d tree."""

    def rank(block: np.ndarray, depth: int) -> Ranking:
        metres, nearest = tree.query(tree.data[block], depth, workers=torch.get_num_threads())
        return -metres.reshape(len(block), depth), rows[nearest.reshape(len(block), depth)]

    def relate(block: np.ndarray, others: np.ndarray) -> np.ndarray:
        return relations.between(rows[block, None], others)

    return first_negatives(rank, relate, relations.most_negatives(rows, k), k, len(rows)).columns
