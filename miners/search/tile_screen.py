"""A screen of floating-point products in plain torch: for GPUs, and for searches on a CPU too small to compile for."""

from collections.abc import Callable

import torch
from torch import Tensor

from hardneg.miners.search.centring import Centring
from hardneg.miners.search.vectors import Shortlist, Vectors, block_size_on, score_pairs

SPARE_CANDIDATES = 16  # the least number beyond k, so that the k-th best is clearly above the bar
MIN_TILE_SIZE = 16_384  # references that are multiplied at once

FLOAT32_EPSILON = 2.0**-23
# What a product loses, if the user lets torch truncate its float32 factors.
TRUNCATION_ERRORS = {"tf32": 2.0**-8, "bf16": 2.0**-5}
UNDERFLOW_ERROR = 1e-20  # more than a level loses to numbers that are too small for float32
# Beyond these, float32 may overflow or underflow. The error bound then does not hold, so nothing is proven.
MAX_FACTOR = 1e15
MIN_FACTOR = 1e-15
MAX_BIAS = 1e30

# If there are ceilings: for each query, a level that is surely under its ceiling, and one that is surely over.
Limits = tuple[Tensor, Tensor] | None


class TileScreen:
    """Keeps each query's best few references by their float32 levels, rescores those, and proves the rest worse.

    Args:
        references: The references to search.
        centring: The centres that define the levels.
        centred: Whether to make a centred copy of the references. If not, both centres are the origin. That spares the
            copy, which costs more than it saves if there are few queries.

    Attributes:
        unit: The norm of the longest centred reference. Vectors are divided by it, and so levels by its square, to
            stay within the range of float32.
        rows: [N, D] references, as they are multiplied.
        row_scales: [N] what the products with each row must still be multiplied by. None if the rows are centred.
        biases: [N] float32 biases of the references.
        room: How many elements a temporary tensor may have.
    """

    dtype = torch.float32
    score_pairs: Callable[..., Tensor] = staticmethod(score_pairs)

    def __init__(self, references: Vectors, centring: Centring, centred: bool = True) -> None:
        self.references = references
        self.room = block_size_on(references.rows.device)
        self.row_scales: Tensor | None = None
        if centred:
            self.centring = centring
            norms, products = self._measure_centred_references()
            self.unit = float(norms.max()) or 1.0
            self.rows = self._centred_references()
        else:
            origin = torch.zeros_like(centring.reference_centre)
            self.centring = Centring(origin, origin, centring.metric)
            norms = references.lengths
            products = torch.zeros_like(norms)
            self.unit = float(norms.max()) or 1.0
            self.rows = references.rows.float()
            self.row_scales = (references.factors / self.unit).float()
        self.biases = (self.centring.biases(products, norms) / self.unit**2).float()
        self.largest_bias = float(self.biases.abs().max())
        self.fits_float32 = self.largest_bias < MAX_BIAS and not self._has_extreme_scales(norms)

    def at_once(self, k: int) -> int:
        """Return how many queries to pass to one call of `candidates`, if each wants `k` references."""
        tile_size = max(MIN_TILE_SIZE, 16 * k)  # so that most of a tile is dropped
        return max(1, self.room // tile_size)

    def candidates(self, queries: Vectors, k: int) -> Shortlist:
        """Return scored candidates for the `k` best references of each query, and which queries are proven."""
        centred = (queries.scaled() - self.centring.query_centre) / self.unit
        level_unit = self.unit**2
        norms = centred.norm(dim=1)
        errors = self._precision() * norms + 4 * FLOAT32_EPSILON * self.largest_bias + UNDERFLOW_ERROR
        limits: Limits = None
        if queries.ceilings is not None:
            low, high = self.centring.level_bounds(queries, queries.ceilings)
            limits = _float32_below(low / level_unit - errors), _float32_above(high / level_unit + errors)
        with torch.autocast(centred.device.type, enabled=False):
            indices, rounded_bars, above = self._screen(centred, queries.groups, limits, k)
        every_query = torch.arange(len(queries), device=centred.device)
        scores = self.score_pairs(queries, every_query, self.references, indices, self.centring.metric)
        bars = (rounded_bars + errors) * level_unit
        proven = self.centring.prove(queries, scores, k, bars) & (norms < MAX_FACTOR) & self.fits_float32
        return Shortlist(proven, scores, indices, above)

    def _reference_blocks(self) -> list[slice]:
        """Split the references into blocks whose float64 copies are small."""
        step = max(1, self.room // self.references.width)
        return [slice(start, start + step) for start in range(0, len(self.references), step)]

    def _measure_centred_references(self) -> tuple[Tensor, Tensor]:
        """Return the norms of the centred references, and their dot products with the bias direction."""
        norms = torch.empty_like(self.references.lengths)
        products = torch.empty_like(self.references.lengths)
        for block in self._reference_blocks():
            rows = self.references[block].scaled() - self.centring.reference_centre
            norms[block] = rows.norm(dim=1)
            products[block] = rows @ self.centring.bias_direction
        return norms, products

    def _centred_references(self) -> Tensor:
        rows = torch.empty_like(self.references.rows, dtype=self.dtype)
        for block in self._reference_blocks():
            rows[block] = (self.references[block].scaled() - self.centring.reference_centre) / self.unit
        return rows

    def _has_extreme_scales(self, norms: Tensor) -> bool:
        if self.row_scales is None:
            return False
        too_large = self.row_scales > MAX_FACTOR
        too_small = (self.row_scales < MIN_FACTOR) & (norms > 0)
        return bool((too_large | too_small).any())

    def _precision(self) -> float:
        """Return a bound on the error of the dot product of two unit vectors."""
        backend = torch.backends.cuda if self.rows.is_cuda else torch.backends.mkldnn
        roundings = self.references.width + 8  # one for each term of the sum, and a few around it
        return roundings * FLOAT32_EPSILON + TRUNCATION_ERRORS.get(backend.matmul.fp32_precision, 0)

    def _screen(
        self, centred: Tensor, groups: Tensor | None, limits: Limits, k: int, /
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Choose the candidates of the `centred` queries.

        Returns:
            [Q, C] candidates in ascending order, with -1 in an empty slot; [Q] bars, without the rounding error; and
            [Q] counts of the references that are surely above the ceilings.
        """
        levels, indices, above = self._top(centred, groups, limits, k + SPARE_CANDIDATES + k // 8)
        bars = levels[:, -1]
        if levels.shape[1] >= len(self.rows):  # nothing was dropped
            bars = torch.full_like(bars, -torch.inf)
        indices.masked_fill_(levels == -torch.inf, -1)
        return indices.sort().values, bars, above

    def _top(
        self, centred: Tensor, groups: Tensor | None, limits: Limits, count: int, among: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Find the `count` best levels of each `centred` query, with all the references or `among` some.

        Returns:
            [Q, count] levels, best first; their [Q, count] positions among the references that were searched; and [Q]
            counts of the references that are surely above the ceilings.
        """
        centred = centred.float()
        reference_count = len(self.rows if among is None else among)
        tile_size = max(count, self.room // len(centred))
        above = centred.new_zeros(len(centred), dtype=torch.int64)
        best_levels = centred.new_empty(len(centred), 0)
        best_positions = above.new_empty(len(centred), 0)
        for start in range(0, reference_count, tile_size):
            span = slice(start, start + tile_size)
            tile = span if among is None else among[span]
            levels = self._levels(centred, tile)
            if groups is not None and self.references.groups is not None:
                levels.masked_fill_(groups[:, None] == self.references.groups[tile], -torch.inf)
            if limits is not None:
                _, surely_over = limits
                is_above = levels > surely_over[:, None]
                above += is_above.sum(1)
                levels.masked_fill_(is_above, -torch.inf)
            tile_best, columns = levels.topk(min(count, levels.shape[1]), sorted=False)
            best_levels = torch.cat([best_levels, tile_best], 1)
            best_positions = torch.cat([best_positions, columns + start], 1)
            best_levels, order = best_levels.topk(min(count, best_levels.shape[1]))
            best_positions = best_positions.gather(1, order)
        return best_levels, best_positions, above

    def _levels(self, centred: Tensor, tile: slice | Tensor) -> Tensor:
        """Return the [Q, T] float32 levels of the `centred` queries with a tile of T references."""
        if self.row_scales is None:
            return torch.addmm(self.biases[tile], centred, self.rows[tile].float().T)
        products = (self.rows[tile] @ centred.T).T.contiguous()  # with few queries, this way round is the faster
        return products.mul_(self.row_scales[tile]).add_(self.biases[tile])


def _float32_below(levels: Tensor) -> Tensor:
    """Convert float64 `levels` to float32, with a margin so that none is rounded up."""
    lowered = levels - levels.abs() * (2 * FLOAT32_EPSILON)
    return torch.where(levels.isfinite(), lowered, levels).float()


def _float32_above(levels: Tensor) -> Tensor:
    """Convert float64 `levels` to float32, with a margin so that none is rounded down."""
    return -_float32_below(-levels)
