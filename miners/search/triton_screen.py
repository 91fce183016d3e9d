"""The GPU screen in Triton: a half-precision product whose tail writes one bit for each pair, and no score."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hardneg.miners.search.centring import Centring
from hardneg.miners.search.tile_screen import Limits, TileScreen
from hardneg.miners.search.vectors import Metric, Vectors

SAMPLE = 32  # one reference in this many sets the thresholds
SIDE, DEPTH = 128, 64  # of a program's tile
WORDS = 1 << 26  # of bits held at once


@triton.jit
def _mark(
    left: tl.tensor,
    scales: tl.tensor,
    bars: tl.tensor,
    ceilings: tl.tensor,
    left_groups: tl.tensor,
    right: tl.tensor,
    biases: tl.tensor,
    right_groups: tl.tensor,
    bits: tl.tensor,
    above: tl.tensor,
    queries: tl.tensor,
    references: tl.tensor,
    words: tl.tensor,
    WIDTH: tl.constexpr,
    CAPPED: tl.constexpr,
    GROUPED: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Neighbouring programs share a tile of references, so each is read from memory once."""
    down = tl.cdiv(queries, SIDE)
    across = tl.program_id(0) // down
    i = (tl.program_id(0) % down) * SIDE + tl.arange(0, SIDE)
    j = across * SIDE + tl.arange(0, SIDE)
    rows, columns, d = (i % queries).to(tl.int64), (j % references).to(tl.int64), tl.arange(0, DEPTH)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        a = tl.load(left + rows[:, None] * WIDTH + start + d[None, :], d[None, :] < WIDTH - start, 0.0)
        b = tl.load(right + columns[None, :] * WIDTH + start + d[:, None], d[:, None] < WIDTH - start, 0.0)
        total = tl.dot(a, b, total)
    levels = total * tl.load(scales + rows)[:, None] + tl.load(biases + columns)[None, :]
    passed = (levels > tl.load(bars + rows)[:, None]) & (j < references)[None, :]
    if GROUPED:
        passed &= tl.load(left_groups + rows)[:, None] != tl.load(right_groups + columns)[None, :]
    if CAPPED:
        over = passed & (levels > tl.load(ceilings + rows)[:, None])
        tl.atomic_add(above + rows, tl.sum(over.to(tl.int32), 1), i < queries)
        passed ^= over
    packed = tl.sum(tl.reshape(passed.to(tl.int32), (SIDE, SIDE // 32, 32)) << tl.arange(0, 32)[None, None, :], 2)
    word = across * (SIDE // 32) + tl.arange(0, SIDE // 32)
    tl.store(bits + rows[:, None] * words + word[None, :], packed, (i < queries)[:, None])


@triton.jit
def _rescore(
    left: tl.tensor,
    right: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    scores: tl.tensor,
    places: tl.tensor,
    WIDTH: tl.constexpr,
    EUCLIDEAN: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Float64 sums for a run of one query's candidates. Empty places read nothing."""
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    query, columns = tl.load(i + row), tl.load(j + row * places + place, place < places, -1)
    total, d = tl.zeros((SIDE, SIDE), tl.float64), tl.arange(0, SIDE)
    for start in range(0, WIDTH, SIDE):
        a = tl.load(left + query * WIDTH + start + d, d < WIDTH - start, 0.0).to(tl.float64)[None, :]
        wanted = (columns >= 0)[:, None] & (d < WIDTH - start)[None, :]
        b = tl.load(right + columns[:, None] * WIDTH + start + d[None, :], wanted, 0.0).to(tl.float64)
        if EUCLIDEAN:
            total += (a - b) * (a - b)
        else:
            total += a * b
    tl.store(scores + row * places + place, tl.sum(total, 1), place < places)


class TritonScreen(TileScreen):
    """A sample of the references gives each query a bar that about k and a few more of them should clear."""

    dtype = torch.float16

    def __init__(self, references: Vectors, frame: Centring) -> None:
        super().__init__(references, frame)
        order = torch.randperm(len(references), generator=torch.Generator().manual_seed(0))
        self.sample = order[: -(-len(references) // SAMPLE)].to(self.rows.device)

    def at_once(self, k: int) -> int:
        return max(1, min(8192, 32 * WORDS // len(self.rows), self.room // (4 * self._places(k))))

    @staticmethod
    def score_pairs(queries: Vectors, i: Tensor, references: Vectors, j: Tensor, metric: Metric) -> Tensor:
        sums = torch.empty(j.shape, dtype=torch.float64, device=j.device)
        with torch.cuda.device_of(sums):
            _rescore[len(j), triton.cdiv(j.shape[1], 32)](
                queries.rows, references.rows, i, j, sums, j.shape[1], queries.width, metric == "euclidean", 32
            )
        scores = -sums.sqrt() if metric == "euclidean" else sums * references.factors[j] * queries.factors[i, None]
        return scores.masked_fill_(j < 0, -torch.inf)

    @staticmethod
    def _rank(k: int) -> int:
        """The rank in the sample that the k-th best of all falls short of only once in thousands."""
        return int(k / SAMPLE + 3.5 * math.sqrt(k / SAMPLE)) + 4

    def _places(self, k: int) -> int:
        return 3 * SAMPLE * self._rank(k)

    def _precision(self) -> float:
        width = self.references.width
        return 2.0**-10 + (width + 8) * 2.0**-22 + math.sqrt(width) * 2.0**-24  # rounding, sums and subnormals

    def _screen(self, left: Tensor, groups: Tensor | None, limits: Limits, k: int) -> tuple[Tensor, Tensor, Tensor]:
        count, size, rank = len(left), len(self.rows), self._rank(k)
        sampled = self._top(left, groups, limits, rank, self.sample)[0]
        bars = sampled[:, -1].contiguous() if sampled.shape[1] == rank else sampled.new_full([count], -torch.inf)
        bars = torch.minimum(bars, limits[0]) if limits else bars
        scales, words = left.norm(dim=1).clamp(min=1e-30), triton.cdiv(size, SIDE) * SIDE // 32
        bits = torch.empty(count, words, dtype=torch.int32, device=left.device)
        above = torch.zeros(count, dtype=torch.int32, device=left.device)
        with torch.cuda.device_of(bits):
            _mark[triton.cdiv(count, SIDE) * triton.cdiv(size, SIDE),](
                *((left / scales[:, None]).half(), scales.float(), bars, limits[1] if limits else bars, groups),
                *(self.rows, self.biases, self.references.groups, bits, above, count, size, words),
                *(self.references.width, limits is not None, groups is not None, SIDE, DEPTH),
                num_warps=4,
            )
        indices, crowded = _unpacked(bits, k, self._places(k))
        return indices, bars.masked_fill(crowded, torch.inf), above.long()


def _unpacked(bits: Tensor, fewest: int, most: int) -> tuple[Tensor, Tensor]:
    """Each row's set bits as rising indices, padded with -1, and which rows have more than `most`."""
    crowded = bits.count_nonzero(dim=1) > most
    rows, words = bits.masked_fill_(crowded[:, None], 0).nonzero(as_tuple=True)
    at, bit = (bits[rows, words, None] >> torch.arange(32).to(bits) & 1).nonzero(as_tuple=True)
    rows, columns = rows[at], 32 * words[at] + bit
    counts = torch.bincount(rows, minlength=len(bits))
    places = torch.arange(len(rows), device=bits.device) - (counts.cumsum(0) - counts)[rows]
    indices = rows.new_full((len(bits), max(fewest, min(most, int(counts.max()))) + 1), -1)
    indices[rows, places.clamp_(max=indices.shape[1] - 1)] = columns
    return indices[:, :-1].contiguous(), crowded | (counts > most)
