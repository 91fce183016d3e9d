"""Search by float64 products in tiles: for small inputs, for GPUs, and wherever the screen's proof fails."""

import torch
from torch import Tensor

from hardneg.miners.search.vectors import BLOCK, TIE_BITS, Metric, Vectors, sort_keys

TILE = 1 << TIE_BITS


def candidates(queries: Vectors, references: Vectors, k: int, metric: Metric) -> tuple[Tensor, Tensor]:
    """The scores and indices of each query's k best references, by rising index."""
    room = BLOCK * (32 if references.rows.is_cuda else 1)
    step = max(1, room // (min(len(references), TILE) + k))
    centre = references.centre() if metric == "euclidean" else None
    blocks = [queries[start : start + step] for start in range(0, len(queries), step)]
    indices = torch.cat([_best(block, references, k, centre) for block in blocks]).sort().values
    step = max(1, room // 8 // (k * queries.width))
    scores = [
        _rescore(queries[start : start + step], references[indices[start : start + step]], metric)
        for start in range(0, len(queries), step)
    ]
    return torch.cat(scores), indices


def _best(queries: Vectors, references: Vectors, k: int, centre: Tensor | None) -> Tensor:
    left = queries.rows.double() if centre is None else queries.rows - centre
    keys = indices = torch.empty(len(queries), 0, dtype=torch.int64, device=left.device)
    for start in range(0, len(references), TILE):
        tile = references[start : start + TILE]
        if centre is None:
            scores = (left @ tile.rows.double().T).mul_(tile.factors)
        else:
            right = tile.rows - centre
            scores = torch.addmm(right.square().sum(1), left, right.T, beta=-0.5)
        # The keys' free bits take the column, so that `topk` prefers the lower index in a tie.
        tagged = sort_keys(scores).sub_(torch.arange(len(tile), device=left.device))
        columns = tagged.topk(min(k, len(tile))).indices
        keys = torch.cat([keys, tagged.gather(1, columns) + columns], dim=1)
        indices = torch.cat([indices, columns + start], dim=1)
        if start and keys.shape[1] > k:
            order = keys.argsort(descending=True, stable=True)[:, :k]
            keys, indices = keys.gather(1, order), indices.gather(1, order)
    return indices


def _rescore(queries: Vectors, chosen: Vectors, metric: Metric) -> Tensor:
    left, right = queries.rows.double()[:, None, :], chosen.rows.double()
    if metric == "euclidean":
        return -right.sub_(left).norm(dim=2)
    return right.mul_(left).sum(2) * chosen.factors * queries.factors[:, None]
