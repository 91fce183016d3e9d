"""Search by float64 products in tiles: for small inputs, and wherever a screen's proof fails."""

import torch
from torch import Tensor

from hardneg.miners.search.centring import Centring
from hardneg.miners.search.vectors import TIE, TIE_BITS, Metric, Shortlist, Vectors, room_on, score_pairs, sort_keys

TILE = 1 << TIE_BITS


class Float64Screen:
    def __init__(self, references: Vectors, metric: Metric) -> None:
        centre = references.centre() * (metric == "euclidean")
        self.references, self.frame = references, Centring(centre, centre, metric)

    def at_once(self, k: int) -> int:
        return max(1, room_on(self.references.rows.device) // (min(len(self.references), TILE) + k))

    def candidates(self, queries: Vectors, k: int) -> Shortlist:
        frame, left = self.frame, queries.scaled() - self.frame.centre
        every = torch.arange(len(queries), device=left.device)
        levels, indices, above = left[:, :0], every[:, None][:, :0], torch.zeros_like(every)
        if frame.metric != "euclidean":  # whole numbers then tie exactly
            left = queries.rows.double()
        for start in range(0, len(self.references), TILE):
            tile = self.references[start : start + TILE]
            if frame.metric == "euclidean":
                right = tile.rows - frame.centre
                scores = torch.addmm(right.square().sum(1), left, right.T, beta=-0.5)
            else:
                scores = left @ tile.rows.double().T
            if frame.metric == "cosine":
                scores.mul_(tile.factors).mul_(queries.factors[:, None])
            if queries.groups is not None and tile.groups is not None:
                scores.masked_fill_(queries.groups[:, None] == tile.groups, -torch.inf)
            if queries.ceilings is not None:
                above += self._cut(scores, queries, queries.ceilings, tile)
            if frame.metric == "euclidean":
                self._sharpen(scores, left.square().sum(1), queries, tile, k)
            if start and levels.shape[1] == k and (sort_keys(scores.amax(1)) <= sort_keys(levels.amin(1))).all():
                continue  # as with many copies: nothing here can displace an earlier reference
            columns = _best(scores, k)
            levels, indices = (
                torch.cat([levels, scores.gather(1, columns)], 1),
                torch.cat([indices, columns + start], 1),
            )
            if levels.shape[1] > k:
                order = sort_keys(levels).argsort(descending=True, stable=True)[:, :k].sort().values
                levels, indices = levels.gather(1, order), indices.gather(1, order)
        indices.masked_fill_(levels == -torch.inf, -1)
        return Shortlist(
            every >= 0, score_pairs(queries, every, self.references, indices, frame.metric), indices, above
        )

    def _sharpen(self, levels: Tensor, squares: Tensor, queries: Vectors, tile: Vectors, k: int) -> None:
        """Turn levels into minus half the squared distances. Short ones, which a product blurs, are measured anew."""
        levels.sub_(squares[:, None] / 2)
        if len(rows := (levels.amax(1) > -(2.0**-9) * squares).nonzero()[:, 0]):
            near, squares = levels[rows], squares[rows]
            bar = torch.maximum(near.topk(min(k, len(tile))).values[:, -1] - TIE * squares, -(2.0**-9) * squares)
            i, j = (near > bar[:, None]).nonzero(as_tuple=True)
            levels[rows[i], j] = -score_pairs(queries, rows[i], tile, j[:, None], "euclidean")[:, 0].square() / 2

    def _cut(self, levels: Tensor, queries: Vectors, ceilings: Tensor, tile: Vectors) -> Tensor:
        """Strike out what is above the ceilings, and count it. Pairs too close to call are scored one by one."""
        low, high = self.frame.levels(queries, ceilings)
        blur = 0 if self.frame.metric == "euclidean" else TIE * queries.lengths * tile.lengths.max()
        over = levels > (high + blur)[:, None]
        i, j = ((levels > (low - blur)[:, None]) ^ over).nonzero(as_tuple=True)
        over[i, j] = score_pairs(queries, i, tile, j[:, None], self.frame.metric)[:, 0] > ceilings[i]
        levels.masked_fill_(over, -torch.inf)
        return over.sum(1)


def _best(scores: Tensor, k: int) -> Tensor:
    """The columns of each row's k best, rising. Of a tie at the last place, the lowest get in."""
    values, columns = scores.topk(min(k + 1, scores.shape[1]))
    if columns.shape[1] > k:
        keys = sort_keys(values[:, -2:].contiguous())
        if len(tied := (keys[:, 0] == keys[:, 1]).nonzero()[:, 0]):  # the keys' free bits take the column
            columns[tied] = sort_keys(scores[tied]).sub_(torch.arange(scores.shape[1]).to(columns)).topk(k + 1).indices
    return columns[:, :k].sort().values
