"""The last screen: float64 products in tiles, for small searches and for the queries that no other screen proves."""

import torch
from torch import Tensor

from hardneg.miners.search.centring import Centring
from hardneg.miners.search.vectors import (
    TIE,
    TIE_BITS,
    Metric,
    Shortlist,
    Vectors,
    block_size_on,
    score_pairs,
    sort_keys,
)

TILE_SIZE = 1 << TIE_BITS  # references. A column's number then fits in the unused bits of a sort key
SHORT_DISTANCE = 2.0**-9  # half a squared distance is short below this share of the centred query's squared norm


class Float64Screen:
    """A screen that is as precise as the final scores, and so proves every query.

    Args:
        references: The references to search.
        metric: `cosine`, `dot` or `euclidean`.
    """

    def __init__(self, references: Vectors, metric: Metric) -> None:
        self.references = references
        self.metric = metric
        self.centre = references.centre()
        if metric != "euclidean":  # without a centre, a level is the score itself
            self.centre = torch.zeros_like(self.centre)
        self.centring = Centring(self.centre, self.centre, metric)

    def at_once(self, k: int) -> int:
        """Return how many queries to pass to one call of `candidates`, if each wants `k` references."""
        levels_per_query = min(len(self.references), TILE_SIZE) + k
        return max(1, block_size_on(self.references.rows.device) // levels_per_query)

    def candidates(self, queries: Vectors, k: int) -> Shortlist:
        """Return exactly the `k` best references of each query, with their scores. Every query is proven."""
        # Other metrics multiply the unscaled rows, so that vectors of whole numbers tie exactly.
        query_rows = queries.scaled() - self.centre if self.metric == "euclidean" else queries.rows.double()
        every_query = torch.arange(len(queries), device=query_rows.device)
        best_levels = query_rows.new_empty(len(queries), 0)
        best_indices = every_query.new_empty(len(queries), 0)
        above = torch.zeros_like(every_query)
        for start in range(0, len(self.references), TILE_SIZE):
            tile = self.references[start : start + TILE_SIZE]
            levels = self._levels(queries, query_rows, tile)
            if queries.groups is not None and tile.groups is not None:
                levels.masked_fill_(queries.groups[:, None] == tile.groups, -torch.inf)
            if queries.ceilings is not None:
                above += self._drop_above_ceilings(levels, queries, queries.ceilings, tile)
            if self.metric == "euclidean":
                _refine_distances(levels, query_rows.square().sum(1), queries, tile, k)
            is_full = start > 0 and best_levels.shape[1] == k
            if is_full and (sort_keys(levels.amax(1)) <= sort_keys(best_levels.amin(1))).all():
                continue  # as with many copies: nothing here can displace an earlier reference
            columns = _best_columns(levels, k)
            best_levels = torch.cat([best_levels, levels.gather(1, columns)], 1)
            best_indices = torch.cat([best_indices, columns + start], 1)
            if best_levels.shape[1] > k:
                kept = sort_keys(best_levels).argsort(descending=True, stable=True)[:, :k].sort().values
                best_levels = best_levels.gather(1, kept)
                best_indices = best_indices.gather(1, kept)
        best_indices.masked_fill_(best_levels == -torch.inf, -1)
        scores = score_pairs(queries, every_query, self.references, best_indices, self.metric)
        proven = torch.ones_like(every_query, dtype=torch.bool)
        return Shortlist(proven, scores, best_indices, above)

    def _levels(self, queries: Vectors, query_rows: Tensor, tile: Vectors) -> Tensor:
        """Return the [Q, T] levels of the queries with a tile of T references."""
        if self.metric == "euclidean":
            centred = tile.rows - self.centre
            return torch.addmm(centred.square().sum(1), query_rows, centred.T, beta=-0.5)
        levels = query_rows @ tile.rows.double().T
        if self.metric == "cosine":
            levels.mul_(tile.factors).mul_(queries.factors[:, None])
        return levels

    def _drop_above_ceilings(self, levels: Tensor, queries: Vectors, ceilings: Tensor, tile: Vectors) -> Tensor:
        """Set the levels that are above the ceilings to minus infinity, and return each query's count of them."""
        low, high = self.centring.level_bounds(queries, ceilings)
        error = 0 if self.metric == "euclidean" else TIE * queries.lengths * tile.lengths.max()
        is_above = levels > (high + error)[:, None]
        may_be_above = levels > (low - error)[:, None]
        # Pairs that are too close to call are scored one by one.
        rows, columns = (may_be_above ^ is_above).nonzero(as_tuple=True)
        scores = score_pairs(queries, rows, tile, columns[:, None], self.metric)[:, 0]
        is_above[rows, columns] = scores > ceilings[rows]
        levels.masked_fill_(is_above, -torch.inf)
        return is_above.sum(1)


def _refine_distances(levels: Tensor, squared_norms: Tensor, queries: Vectors, tile: Vectors, k: int) -> None:
    """Turn Euclidean `levels` into minus half the squared distances, in place.

    A matrix product loses the digits of a distance that is short beside the centred query, whose `squared_norms` are
    given. So the short distances that may be among the `k` best are measured again, from the vectors' differences.
    """
    levels.sub_(squared_norms[:, None] / 2)
    close_queries = (levels.amax(1) > -SHORT_DISTANCE * squared_norms).nonzero()[:, 0]
    if not len(close_queries):
        return
    close_levels = levels[close_queries]
    squared_norms = squared_norms[close_queries]
    kth_levels = close_levels.topk(min(k, len(tile))).values[:, -1]
    cutoffs = torch.maximum(kth_levels - TIE * squared_norms, -SHORT_DISTANCE * squared_norms)
    close_rows, columns = (close_levels > cutoffs[:, None]).nonzero(as_tuple=True)
    rows = close_queries[close_rows]
    scores = score_pairs(queries, rows, tile, columns[:, None], "euclidean")[:, 0]
    levels[rows, columns] = -scores.square() / 2


def _best_columns(levels: Tensor, k: int) -> Tensor:
    """Return the columns of each row's `k` best levels, in ascending order. A tie for k-th goes to the lowest."""
    values, columns = levels.topk(min(k + 1, levels.shape[1]))
    if columns.shape[1] > k:
        last_two = sort_keys(values[:, -2:].contiguous())
        tied_rows = (last_two[:, 0] == last_two[:, 1]).nonzero()[:, 0]
        if len(tied_rows):
            # The last bits of a key are zero, so subtracting the column's number breaks ties, and changes nothing else.
            keys = sort_keys(levels[tied_rows]).sub_(torch.arange(levels.shape[1]).to(columns))
            columns[tied_rows] = keys.topk(k + 1).indices
    return columns[:, :k].sort().values
