"""Lists of each row's nearest negatives, on the ground or by embedding. -1 fills a short list."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hardneg.miners.errors import InputError
from hardneg.miners.relations import NEGATIVE, Relations
from hardneg.miners.search import Metric, nearest

PAIRS_AT_ONCE = 1 << 22


def similar_negatives(
    queries: Any,
    references: Any,
    k: int,
    relations: Relations,
    metric: Metric = "cosine",
    rows: np.ndarray | None = None,
) -> np.ndarray:
    """For each query, the `k` negatives that score highest, hardest first, as [Q, k] int32.

    `references` has a vector for every row of `relations`. `rows` says whose the queries are, if they
    are only some. If k negatives exist anywhere they are found, however many positives outrank them.

    >>> points = [[0.0], [1.0], [3.0]]
    >>> similar_negatives(points, points, 2, Relations(3, labels=list("aab")), "euclidean").tolist()
    [[2, -1], [2, -1], [1, 0]]
    """
    rows = np.arange(len(relations)) if rows is None else rows
    if (len(queries), len(references)) != (len(rows), len(relations)):
        raise InputError(
            f"There are {len(queries)} queries for {len(rows)} rows "
            f"and {len(references)} references for {len(relations)}."
        )
    queries = queries if isinstance(queries, torch.Tensor) else np.asarray(queries)

    def search(which: np.ndarray, depth: int) -> np.ndarray:
        return torch.as_tensor(nearest(queries[which], references, depth, metric)[1]).cpu().numpy()

    return _first_negatives(search, rows, k, relations, deepest=len(relations))


def nearby_negatives(k: int, relations: Relations) -> np.ndarray:
    """For each row, the `k` negatives at its site that are nearest on the ground, as [N, k] int32."""
    if relations.places is None:
        raise InputError("GPS neighbours need positions.")
    lists = np.full((len(relations), k), -1, np.int32)
    for rows, tree in relations.places.trees():

        def search(which: np.ndarray, depth: int, rows: np.ndarray = rows, tree: Any = tree) -> np.ndarray:
            found = tree.query(tree.data[which], depth, workers=torch.get_num_threads())[1]
            return rows[found.reshape(len(which), depth)]

        lists[rows] = _first_negatives(search, rows, k, relations, deepest=len(rows))
    return lists


def _first_negatives(
    search: Callable[[np.ndarray, int], np.ndarray],
    rows: np.ndarray,
    k: int,
    relations: Relations,
    deepest: int,
) -> np.ndarray:
    """Keep the first k negatives of each ranking, and search deeper for the rows that fall short."""
    lists = np.full((len(rows), k), -1, np.int32)
    pending, depth = np.arange(len(rows)), min(k + 8, deepest)
    while len(pending):
        for which in np.array_split(pending, -(-len(pending) * depth // PAIRS_AT_ONCE)):
            ranking = search(which, depth)
            negative = relations.between(rows[which, None], ranking) == NEGATIVE
            place = negative.cumsum(axis=1, dtype=np.int32)
            at = np.nonzero(negative & (place <= k))
            lists[which[at[0]], place[at] - 1] = ranking[at]
        pending = pending[lists[pending, -1] < 0] if depth < deepest else pending[:0]
        depth = min(4 * depth, deepest)
    return lists
