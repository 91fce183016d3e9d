"""`nearest`: the checks, the choice of path, and the final order."""

from collections.abc import Iterator
from typing import Any, get_args

import torch
from torch import Tensor

from hardneg.miners.errors import InputError, choices
from hardneg.miners.search import dense
from hardneg.miners.search.vectors import BLOCK, Metric, Vectors, sort_keys
from hardneg.miners.warmth import Warmth

_screen_warmth = Warmth(worth=6e9)


def nearest(queries: Any, references: Any, k: int, metric: Metric = "cosine") -> tuple[Any, Any]:
    """Find each query's `k` best references, exactly, without storing the matrix of scores.

    Args:
        queries: a [Q, D] tensor or array.
        references: an [N, D] tensor or array. It may be memory-mapped.
        k: how many to return. If N is smaller, N are returned.
        metric: `cosine`, `dot`, or `euclidean`, whose scores are negated distances. A vector of zeros has
            cosine 0 with everything.

    Returns:
        Scores (float32) and indices (int64), both [Q, min(k, N)], best first, ties by lower index. The
        order is that of float64 scores, to 12 digits. They are tensors if an input is one, else arrays.

    Raises:
        InputError: for NaN or infinity, unequal widths, k below 1, or an unknown metric.

    >>> scores, indices = nearest([[1.0, 0.0]], [[0.0, 1.0], [3.0, 4.0], [2.0, 0.0]], k=2)
    >>> indices.tolist()
    [[2, 1]]
    """
    if metric not in get_args(Metric):
        raise InputError(f"Unknown metric {metric!r}. {choices(str(metric), get_args(Metric))}")
    if not hasattr(k, "__index__") or k < 1:
        raise InputError(f"k must be a whole number of at least 1, not {k!r}.")
    tensors = [side for side in (queries, references) if isinstance(side, Tensor)]
    device = next((side.device for side in tensors if side.is_cuda), torch.device("cpu"))
    left = Vectors.checked(queries, "queries", metric, device)
    right = left if references is queries else Vectors.checked(references, "references", metric, device)
    if left.width != right.width:
        raise InputError(f"Queries have {left.width} dimensions, but references have {right.width}.")

    k = min(int(k), len(right))
    scores = torch.empty(len(left), k, dtype=torch.float32, device=device)
    indices = torch.empty(len(left), k, dtype=torch.int64, device=device)
    for rows, found, candidates in _candidates(left, right, k, metric) if scores.numel() else ():
        order = sort_keys(found).argsort(descending=True, stable=True)[:, :k]
        scores[rows], indices[rows] = found.gather(1, order).float(), candidates.gather(1, order)
    if tensors:
        return scores.to(tensors[0].device), indices.to(tensors[0].device)
    return scores.numpy(), indices.numpy()


def _candidates(
    queries: Vectors, references: Vectors, k: int, metric: Metric
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Blocks of queries, each with float64 scores and rising indices among which its k best are."""
    pending = torch.arange(len(queries), device=queries.rows.device)
    work = len(queries) * len(references) * (queries.width + 128)
    if not queries.rows.is_cuda and 4 * k < len(references) and _screen_warmth.pays(work):
        from hardneg.miners.search.screen import Screen

        screen, unproven = Screen(queries, references, metric), []
        for rows in pending.split(max(1, BLOCK // Screen.room(k))):
            proven, scores, indices = screen.candidates(queries[rows], k)
            yield rows[proven], scores[proven], indices[proven]
            unproven.append(rows[~proven])
        pending = torch.cat(unproven)
    for rows in pending.split(max(1, BLOCK // max(k, queries.width))) if len(pending) else ():
        yield rows, *dense.candidates(queries[rows], references, k, metric)
