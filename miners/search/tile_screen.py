"""A screen of floating-point products in plain torch: for GPUs, and for a few queries on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from hardneg.miners.search.centring import Centring
from hardneg.miners.search.vectors import Shortlist, Vectors, room_on, score_pairs

SPARE = 16  # candidates beyond k, so that the k-th clears the best rejected one
LOST = {"tf32": 2.0**-8, "bf16": 2.0**-5}  # by a product, if the user lets torch truncate its float32 factors

Limits = tuple[Tensor, Tensor] | None  # for each query, levels that are surely under its ceiling, and surely over


class TileScreen:
    """Keeps each query's best few by rounded level, scores those in float64, and proves that the rest fall short.

    Levels are in units of the longest centred reference, squared. Without `centred`, the references serve as they
    are, which spares a copy of them.
    """

    dtype = torch.float32
    score_pairs: Callable[..., Tensor] = staticmethod(score_pairs)

    def __init__(self, references: Vectors, frame: Centring, centred: bool = True) -> None:
        self.references, self.room = references, room_on(references.rows.device)
        if centred:
            step = max(1, self.room // references.width)
            parts = [slice(start, start + step) for start in range(0, len(references), step)]
            norms, products = torch.empty_like(references.lengths), torch.empty_like(references.lengths)
            self.rows, self.weights = torch.empty_like(references.rows, dtype=self.dtype), None
            for part in parts:
                rows = references[part].scaled() - frame.centre
                norms[part], products[part] = rows.norm(dim=1), rows @ frame.pull
            self.unit = float(norms.max()) or 1.0
            for part in parts:
                self.rows[part] = (references[part].scaled() - frame.centre) / self.unit
        else:
            frame = Centring(frame.centre * 0, frame.centre * 0, frame.metric)
            norms, products = references.lengths, torch.zeros_like(references.lengths)
            self.unit = float(norms.max()) or 1.0
            self.rows, self.weights = references.rows.float(), (references.factors / self.unit).float()
        self.frame, self.biases = frame, (frame.biases(products, norms) / self.unit**2).float()
        self.largest_bias = float(self.biases.abs().max())
        extreme = self.weights is not None and ((self.weights > 1e15) | (self.weights < 1e-15) & (norms > 0)).any()
        self.in_range = self.largest_bias < 1e30 and not extreme

    def at_once(self, k: int) -> int:
        return max(1, min(self.room // 16_384, self.room // (16 * k)))

    def candidates(self, queries: Vectors, k: int) -> Shortlist:
        left, square = (queries.scaled() - self.frame.query_centre) / self.unit, self.unit**2
        norms = left.norm(dim=1)
        error = self._precision() * norms + 2.0**-21 * self.largest_bias + 1e-20
        limits: Limits = None
        if queries.ceilings is not None:
            low, high = (level / square for level in self.frame.levels(queries, queries.ceilings))
            limits = _rounded_down(low - error), -_rounded_down(-high - error)
        with torch.autocast(left.device.type, enabled=False):
            indices, bar, above = self._screen(left, queries.groups, limits, k)
        every = torch.arange(len(queries), device=left.device)
        scores = self.score_pairs(queries, every, self.references, indices, self.frame.metric)
        proven = self.frame.clear(queries, scores, k, (bar + error) * square) & (norms < 1e15) & self.in_range
        return Shortlist(proven, scores, indices, above)

    def _precision(self) -> float:
        """A bound on the error of a product of two unit vectors."""
        backend = torch.backends.cuda if self.rows.is_cuda else torch.backends.mkldnn
        return (self.references.width + 8) * 2.0**-23 + LOST.get(backend.matmul.fp32_precision, 0)

    def _screen(self, left: Tensor, groups: Tensor | None, limits: Limits, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Rising candidates, a level that no rejected reference exceeds, and the counts over the ceilings."""
        levels, indices, above = self._top(left, groups, limits, k + SPARE + k // 8)
        bar = levels[:, -1] if levels.shape[1] < len(self.rows) else torch.full_like(levels[:, -1], -torch.inf)
        return indices.masked_fill_(levels == -torch.inf, -1).sort().values, bar, above

    def _top(
        self, left: Tensor, groups: Tensor | None, limits: Limits, count: int, among: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each query's `count` best levels and their places, of all references or `among` some."""
        left, size = left.float(), len(self.rows if among is None else among)
        step, above = max(count, self.room // len(left)), left.new_zeros(len(left), dtype=torch.int64)
        best, places = left[:, :0], above[:, None][:, :0]
        for start in range(0, size, step):
            tile = slice(start, start + step) if among is None else among[start : start + step]
            if self.weights is None:
                levels = torch.addmm(self.biases[tile], left, self.rows[tile].float().T)
            else:  # with few queries, this way round is the faster
                levels = (self.rows[tile] @ left.T).T.contiguous().mul_(self.weights[tile]).add_(self.biases[tile])
            if groups is not None and self.references.groups is not None:
                levels.masked_fill_(groups[:, None] == self.references.groups[tile], -torch.inf)
            if limits:
                above += (over := levels > limits[1][:, None]).sum(1)
                levels.masked_fill_(over, -torch.inf)
            values, columns = levels.topk(min(count, levels.shape[1]), sorted=False)
            best, places = torch.cat([best, values], 1), torch.cat([places, columns + start], 1)
            best, order = best.topk(min(count, best.shape[1]))
            places = places.gather(1, order)
        return best, places, above


def _rounded_down(levels: Tensor) -> Tensor:
    return torch.where(levels.isfinite(), levels - levels.abs() * 2.0**-22, levels).float()
