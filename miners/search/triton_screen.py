"""The GPU screen in Triton: a half-precision product that writes one bit for each pair, and never stores a score."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hardneg.miners.search.centring import Centring
from hardneg.miners.search.tile_screen import Limits, TileScreen
from hardneg.miners.search.vectors import Metric, Vectors

SAMPLE = 32  # one reference in this many is in the sample that sets the bars
SIDE = 128  # a program multiplies this many queries by this many references,
DEPTH = 64  # this many dimensions at a time
WORD = 32  # bits
MOST_WORDS = 1 << 26  # that are held at once
MOST_QUERIES = 8192  # at once
RESCORED_SIDE = 32  # a program of `_rescore` takes this many candidates, and as many dimensions at a time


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
    """Sets a bit for each pair of one tile whose level clears its query's bar, and counts those over the ceiling.

    `left` and `right` are the queries and the references, in fp16. `bits` is [queries, words].
    """
    # Neighbouring programs share a tile of references, so that each is read from memory once.
    query_tiles = tl.cdiv(queries, SIDE)
    reference_tile = tl.program_id(0) // query_tiles
    i = (tl.program_id(0) % query_tiles) * SIDE + tl.arange(0, SIDE)
    j = reference_tile * SIDE + tl.arange(0, SIDE)
    # Past the end, a tile reads the first rows again, which spares a mask. Its results there are dropped.
    rows = (i % queries).to(tl.int64)
    columns = (j % references).to(tl.int64)

    d = tl.arange(0, DEPTH)
    products = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        a = tl.load(left + rows[:, None] * WIDTH + start + d[None, :], d[None, :] < WIDTH - start, 0.0)
        b = tl.load(right + columns[None, :] * WIDTH + start + d[:, None], d[:, None] < WIDTH - start, 0.0)
        products = tl.dot(a, b, products)

    levels = products * tl.load(scales + rows)[:, None] + tl.load(biases + columns)[None, :]
    passed = (levels > tl.load(bars + rows)[:, None]) & (j < references)[None, :]
    if GROUPED:
        passed &= tl.load(left_groups + rows)[:, None] != tl.load(right_groups + columns)[None, :]
    if CAPPED:
        over = passed & (levels > tl.load(ceilings + rows)[:, None])
        tl.atomic_add(above + rows, tl.sum(over.to(tl.int32), 1), i < queries)
        passed ^= over

    by_word = tl.reshape(passed.to(tl.int32), (SIDE, SIDE // 32, 32))
    packed = tl.sum(by_word << tl.arange(0, 32)[None, None, :], 2)
    word = reference_tile * (SIDE // 32) + tl.arange(0, SIDE // 32)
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
    """Sums products, or squared differences, in float64 for `SIDE` of one query's candidates. -1 reads nothing."""
    row = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    query = tl.load(i + row)
    columns = tl.load(j + row * places + place, place < places, -1)
    d = tl.arange(0, SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float64)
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
    """A `TileScreen` that keeps every reference above a bar, in place of each query's best few.

    A random sample of the references gives each query a bar that somewhat more than k of them should clear.

    Args:
        references: On a GPU.
        centring: The coordinates of the levels.
    """

    dtype = torch.float16

    def __init__(self, references: Vectors, centring: Centring) -> None:
        super().__init__(references, centring)
        order = torch.randperm(len(references), generator=torch.Generator().manual_seed(0))
        self.sample = order[: math.ceil(len(references) / SAMPLE)].to(self.rows.device)

    def at_once(self, k: int) -> int:
        """Return how many queries fit in one call, with their bits and their candidates."""
        by_bits = WORD * MOST_WORDS // len(self.rows)
        by_candidates = self.room // (4 * _most_candidates(k))
        return max(1, min(MOST_QUERIES, by_bits, by_candidates))

    @staticmethod
    def score_pairs(queries: Vectors, i: Tensor, references: Vectors, j: Tensor, metric: Metric) -> Tensor:
        """Return the float64 scores of the [P] queries `i` with their [P, K] references `j`. -1 gets minus infinity."""
        sums = torch.empty(j.shape, dtype=torch.float64, device=j.device)
        programs = len(j), triton.cdiv(j.shape[1], RESCORED_SIDE)
        with torch.cuda.device_of(sums):
            _rescore[programs](
                queries.rows,
                references.rows,
                i,
                j,
                sums,
                places=j.shape[1],
                WIDTH=queries.width,
                EUCLIDEAN=metric == "euclidean",
                SIDE=RESCORED_SIDE,
            )
        scores = -sums.sqrt() if metric == "euclidean" else sums * references.factors[j] * queries.factors[i, None]
        return scores.masked_fill_(j < 0, -torch.inf)

    def _precision(self) -> float:
        width = self.references.width
        rounding = 2.0**-10
        sums = (width + 8) * 2.0**-22
        subnormals = math.sqrt(width) * 2.0**-24
        return rounding + sums + subnormals

    def _screen(self, left: Tensor, groups: Tensor | None, limits: Limits, k: int) -> tuple[Tensor, Tensor, Tensor]:
        bars = self._bars(left, groups, limits, k)
        scales = left.norm(dim=1).clamp(min=1e-30)
        reference_tiles = triton.cdiv(len(self.rows), SIDE)
        bits = torch.empty(len(left), reference_tiles * SIDE // WORD, dtype=torch.int32, device=left.device)
        above = torch.zeros(len(left), dtype=torch.int32, device=left.device)
        programs = (triton.cdiv(len(left), SIDE) * reference_tiles,)
        with torch.cuda.device_of(bits):
            _mark[programs](
                left=(left / scales[:, None]).half(),
                scales=scales.float(),
                bars=bars,
                ceilings=limits[1] if limits else bars,
                left_groups=groups,
                right=self.rows,
                biases=self.biases,
                right_groups=self.references.groups,
                bits=bits,
                above=above,
                queries=len(left),
                references=len(self.rows),
                words=bits.shape[1],
                WIDTH=self.references.width,
                CAPPED=limits is not None,
                GROUPED=groups is not None,
                SIDE=SIDE,
                DEPTH=DEPTH,
                num_warps=4,
            )
        indices, has_too_many = _set_bits(bits, k, _most_candidates(k))
        return indices, bars.masked_fill(has_too_many, torch.inf), above.long()  # no answer clears an infinite bar

    def _bars(self, left: Tensor, groups: Tensor | None, limits: Limits, k: int) -> Tensor:
        """For each query, a level that its k-th best reference almost surely clears."""
        rank = _rank_in_sample(k)
        levels = self._top(left, groups, limits, rank, self.sample)[0]
        bars = levels[:, -1].contiguous() if levels.shape[1] == rank else levels.new_full([len(left)], -torch.inf)
        return torch.minimum(bars, limits[0]) if limits else bars


def _rank_in_sample(k: int) -> int:
    """The rank in the sample that the k-th best of all references falls short of only once in thousands."""
    expected = k / SAMPLE
    return int(expected + 3.5 * math.sqrt(expected)) + 4


def _most_candidates(k: int) -> int:
    """Three times as many as are expected to clear the bar."""
    return 3 * SAMPLE * _rank_in_sample(k)


def _set_bits(bits: Tensor, fewest: int, most: int) -> tuple[Tensor, Tensor]:
    """Each row's set bits as rising indices, padded with -1 to at least `fewest`, and which rows have over `most`."""
    has_too_many = bits.count_nonzero(dim=1) > most
    rows, words = bits.masked_fill_(has_too_many[:, None], 0).nonzero(as_tuple=True)
    word_of_bit, bit = (bits[rows, words, None] >> torch.arange(WORD).to(bits) & 1).nonzero(as_tuple=True)
    rows = rows[word_of_bit]
    columns = WORD * words[word_of_bit] + bit
    counts = torch.bincount(rows, minlength=len(bits))
    places = torch.arange(len(rows), device=bits.device) - (counts.cumsum(0) - counts)[rows]
    width = max(fewest, min(most, int(counts.max())))
    indices = rows.new_full((len(bits), width + 1), -1)  # the last column takes what does not fit
    indices[rows, places.clamp_(max=width)] = columns
    return indices[:, :-1].contiguous(), has_too_many | (counts > most)
