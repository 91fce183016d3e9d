"""The compiled scan and its vector code. They share a file because numba's cache watches only a kernel's own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from hardneg.miners.compilation import compile_cached

# A tile of ROWS queries by COLUMNS references has its sums in registers: 32 wide ones, or 16 narrow ones.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES, ROWS = (16, 12) if "+avx512bw" in _FEATURES else (8, 5)
COLUMNS = 2 * LANES
BYTES = "+avx2" in _FEATURES  # whether the processor multiplies bytes
VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in _FEATURES  # whether it also sums them in 32 bits

BLUR, FLOOR = 2.0**-20, 1e-25  # the scan's float32 is off by less than this share of a level, plus this much
NONE = np.iinfo(np.int32).max

kernel = partial(compile_cached, error_model="numpy")
summing_kernel = partial(compile_cached, error_model="numpy", fastmath={"reassoc", "contract"})


def _call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), arguments)


class _Tile:
    """Writes a tile's vector code, since numba cannot keep a tile in registers by itself. Pointers are addresses."""

    i16, i32, i64, f32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
    ints, floats = ir.VectorType(i32, LANES), ir.VectorType(f32, LANES)
    halves, quarters = ir.VectorType(i16, 2 * LANES), ir.VectorType(ir.IntType(8), 4 * LANES)
    offsets = range(0, COLUMNS, LANES)

    def __init__(self, b: Any, left: Any, right: Any, words: Any, starts: Any) -> None:
        self.b, self.left, self.right, self.words = b, left, right, words
        self.sums = self._registers(lambda row: self._spread(self._load(starts, self.i32, row)))

    def multiply_halves(self) -> None:
        """Portable code, which LLVM turns into `vpmaddwd` or `vpdpwssd`."""
        self._accumulate(self.sums, self.i64(0), self.words, lambda total, x, y: self.b.add(total, self._pairs(x, y)))

    def multiply_bytes(self, run: Any) -> None:
        b, span = self.b, self.b.add(run, self.i64(1))

        def add_fours(total: Any, x: Any, y: Any) -> Any:
            return _call(b, f"x86.avx512.vpdpbusd.{32 * LANES}", self.ints, total, y, x)  # older LLVMs want words

        def add_pairs(total: Any, x: Any, y: Any) -> Any:
            name = "x86.avx512.pmaddubs.w.512" if LANES == 16 else "x86.avx2.pmadd.ub.sw"
            return b.add(total, _call(b, name, self.halves, b.bitcast(y, self.quarters), b.bitcast(x, self.quarters)))

        with cgutils.for_range(b, b.udiv(self.words, span)) as loop:
            head = b.mul(loop.index, span)
            if VNNI:
                self._accumulate(self.sums, b.add(head, self.i64(1)), run, add_fours)
            else:
                short = self._registers(lambda row: b.bitcast(self._word(row, head), self.halves))
                self._accumulate(short, b.add(head, self.i64(1)), run, add_pairs)
                for key, total in self.sums.items():
                    widened = self._pairs(b.load(short[key]), self.halves([1] * 2 * LANES))
                    b.store(b.add(b.load(total), widened), total)

    def test(self, terms: Sequence[Any], bounds: Any, hits: Any) -> Any:
        b, i32, i64, floats, load = self.b, self.i32, self.i64, self.floats, self._load
        row_scales, thresholds, column_scales, biases = terms
        rows_hit = i64(0)
        for row in range(ROWS):
            mask = i32(0)
            for at in self.offsets:
                bound = b.fmul(b.sitofp(b.load(self.sums[row, at]), floats), load(column_scales, floats, at))
                bound = b.fmul(bound, self._spread(load(row_scales, self.f32, row)), flags=["contract"])
                bound = b.fadd(bound, load(biases, floats, at), flags=["contract"])
                b.store(bound, self._pointer(bounds, floats, row * COLUMNS + at), align=4)
                passed = b.fcmp_ordered(">=", bound, self._spread(load(thresholds, self.f32, row)))
                mask = b.or_(mask, b.shl(b.zext(b.bitcast(passed, ir.IntType(LANES)), i32), i32(at)))
            b.store(mask, self._pointer(hits, i32, row))
            rows_hit = b.or_(rows_hit, b.shl(b.zext(b.icmp_unsigned("!=", mask, i32(0)), i64), i64(row)))
        return rows_hit

    def _accumulate(self, sums: dict[Any, Any], first: Any, count: Any, add: Callable[..., Any]) -> None:
        with cgutils.for_range(self.b, count) as loop:
            step = self.b.add(first, loop.index)
            columns = {at: self._load(self.right, self.ints, at, step, COLUMNS) for at in self.offsets}
            for row in range(ROWS):
                word = self._word(row, step)
                for at in self.offsets:
                    self.b.store(add(self.b.load(sums[row, at]), word, columns[at]), sums[row, at])

    def _pairs(self, x: Any, y: Any) -> Any:
        """The products of 16-bit entries, with each two neighbours added."""
        b, wide = self.b, ir.VectorType(self.i32, 2 * LANES)
        products = b.mul(b.sext(b.bitcast(x, self.halves), wide), b.sext(b.bitcast(y, self.halves), wide))
        even, odd = (self.ints(list(range(start, 2 * LANES, 2))) for start in (0, 1))
        return b.add(b.shuffle_vector(products, products, even), b.shuffle_vector(products, products, odd))

    def _registers(self, start: Callable[[int], Any]) -> dict[Any, Any]:
        return {(row, at): cgutils.alloca_once_value(self.b, start(row)) for row in range(ROWS) for at in self.offsets}

    def _word(self, row: int, step: Any) -> Any:
        return self._spread(self._load(self.left, self.i32, row, step, ROWS))

    def _spread(self, value: Any) -> Any:
        vector = self.b.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, self.i32(0))
        return self.b.shuffle_vector(vector, vector, self.ints([0] * LANES))

    def _load(self, *where: Any) -> Any:
        return self.b.load(self._pointer(*where), align=4)

    def _pointer(self, address: Any, kind: Any, offset: int, step: Any = None, stride: int = 0) -> Any:
        b, i64 = self.b, self.i64
        index = i64(offset) if step is None else b.add(b.mul(step, i64(stride)), i64(offset))
        return b.bitcast(b.gep(b.inttoptr(address, self.i32.as_pointer()), [index]), kind.as_pointer())


@intrinsic
def _tile(_: Any, factors: Any, run: Any, terms: Any, bounds: Any, hits: Any) -> Any:
    """Multiply a panel of queries by one of references, and test the upper bounds against the thresholds.

    `factors` are the two panels, their number of words, and what each query's sums start at. `terms` are the
    queries' scales and thresholds and the references' scales and biases. It fills `bounds`, and `hits` with a bit
    mask for each query, and returns a mask of the queries that have a hit.
    """

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        factors, run, terms, bounds, hits = arguments
        tile = _Tile(b, *cgutils.unpack_tuple(b, factors))
        with b.if_else(cgutils.is_null(b, run)) as (halves, quarters):
            with halves:
                tile.multiply_halves()
            with quarters:
                if BYTES:
                    tile.multiply_bytes(run)
        return tile.test(cgutils.unpack_tuple(b, terms), bounds, hits)

    whole, four = types.int64, types.UniTuple(types.int64, 4)
    return whole(four, whole, four, whole, whole), generate


@intrinsic
def _sift(_: Any, bounds: Any, ceiling: Any, groups: Any, group: Any) -> Any:
    """For one row of a tile, given by two addresses: masks of the bounds over `ceiling`, and of the equal groups."""

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        masks = []
        for at, compare, test in (0, b.fcmp_ordered, ">"), (2, b.icmp_signed, "=="):
            address, value = arguments[at : at + 2]
            kind, first = ir.VectorType(value.type, COLUMNS), ir.VectorType(ir.IntType(32), COLUMNS)([0] * COLUMNS)
            single = b.insert_element(kind(ir.Undefined), value, ir.IntType(32)(0))
            row = b.load(b.inttoptr(address, kind.as_pointer()), align=4)
            passed = compare(test, row, b.shuffle_vector(single, single, first))
            masks.append(b.zext(b.bitcast(passed, ir.IntType(COLUMNS)), ir.IntType(64)))
        return context.make_tuple(b, signature.return_type, masks)

    return types.UniTuple(types.int64, 2)(types.int64, types.float32, types.int64, types.int32), generate


@intrinsic
def _count_bits(_: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, b, signature, arguments: b.ctpop(arguments[0])


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        pointer, i32 = b.inttoptr(arguments[0], cgutils.voidptr_t), ir.IntType(32)
        _call(b, "prefetch.p0", ir.VoidType(), pointer, i32(0), i32(3), i32(1))  # to be read, and kept close

    return types.void(types.int64), generate


@kernel
def _address(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@kernel
def _kth_largest(values: np.ndarray, count: int, k: int, spare: np.ndarray) -> float:
    """Quickselect on `values[:count]`, without branches in its inner loop. Both arrays are overwritten."""
    while True:
        pivot, above, below = values[count // 2], 0, 0
        for at in range(count):
            value = values[at]
            values[np.uint64(above)], spare[np.uint64(below)] = value, value
            above += value > pivot
            below += value < pivot
        if k <= above:
            count = above
        elif k <= count - below:
            return pivot
        else:
            k, count = k - (count - below), below
            values, spare = spare, values


@kernel
def _tighten(
    upper: np.ndarray, lower: np.ndarray, held: np.ndarray, count: int, rank: int, scratch: np.ndarray
) -> tuple[int, float]:
    """Keep the candidates that may beat the `rank`-th best lower bound. Return their count, and that bound."""
    for at in range(count):
        scratch[0, at] = lower[at]
    bound, kept = _kth_largest(scratch[0], count, rank, scratch[1]), 0
    for at in range(count):
        to = np.uint64(kept)
        kept += upper[at] >= bound
        upper[to], lower[to], held[to] = upper[at], lower[at], held[at]
    return kept, bound


@kernel
def scan(
    left_side: tuple[np.ndarray, ...],
    right_side: tuple[np.ndarray, ...],
    capped: bool,
    grouped: bool,
    run: int,
    k: int,
    thresholds: np.ndarray,
    held: np.ndarray,
    counts: np.ndarray,
    above: np.ndarray,
) -> None:
    """Fill `held` with each query's candidates: all whose upper bound reaches its k-th best lower bound.

    After a share of the shuffled references, about k times that share of the k best have been seen. The
    threshold follows that rank, with a safety margin, so few pairs ever leave the registers. If it ends too high,
    or the candidates overflow, the count is -1. Otherwise `thresholds` ends as a level that nothing dropped reaches.

    A lower bound is the upper one less the query's `gaps` times the reference's scale. `ceilings` holds an upper bound
    that is surely under each query's ceiling, and one surely over. A candidate between them is held, but does not
    count towards the k.
    """
    left, starts, left_scales, gaps, ties, ceilings, left_groups = left_side
    right, right_scales, biases, right_groups, order = right_side
    room, words = held.shape[1], left.shape[1]
    upper, lower = np.empty(held.shape, np.float32), np.empty(held.shape, np.float32)
    limits = np.full(len(held), 32)
    bounds, hits = np.empty((ROWS, COLUMNS), np.float32), np.empty(ROWS, np.uint32)
    scratch = np.empty((2, room), np.float32)
    at_left, at_right, at_bounds, at_hits = _address(left), _address(right), _address(bounds), _address(hits)
    at_terms = _address(left_scales), _address(thresholds), _address(right_scales), _address(biases)
    at_starts, at_groups = _address(starts), _address(right_groups)
    share = (COLUMNS * words // (16 * len(left)) + 1) * 64  # of the next panel, which each tile fetches

    for panel in range(len(right)):
        seen = (panel + 1) / len(right)
        rank = min(k, int(k * seen + 4 * np.sqrt(k * seen * (1 - seen))) + 4)
        for group in range(len(left)):
            down, along = 4 * ROWS * group, 4 * COLUMNS * panel
            terms = at_terms[0] + down, at_terms[1] + down, at_terms[2] + along, at_terms[3] + along
            factors = at_left + down * words, at_right + along * words, words, at_starts + down
            ahead = at_right + (along + 4 * COLUMNS) * words + group * share
            for line in range(0, share, 64):
                _prefetch(ahead + line)
            rows = _tile(factors, run, terms, at_bounds, at_hits)
            while rows:
                row = trailing_zeros(rows)
                rows &= rows - 1
                query, mask = group * ROWS + row, np.int64(hits[row])
                if capped or grouped:
                    at_row, surely_over = at_bounds + 4 * COLUMNS * row, np.float32(ceilings[query, 1])
                    over, same = _sift(at_row, surely_over, at_groups + along, left_groups[query])
                    mask &= ~same if grouped else -1
                    above[query] += _count_bits(mask & over)
                    mask &= ~over
                count = counts[query]
                while mask:
                    column = trailing_zeros(mask)
                    mask &= mask - 1
                    at, bound = panel * COLUMNS + column, bounds[row, column]
                    error = gaps[query] * right_scales[at] + ties[query]
                    error += abs(bound) * BLUR + FLOOR  # float32's own, here and in a rival's bound
                    upper[query, count], lower[query, count] = bound, bound - error
                    if capped and bound + abs(bound) * BLUR + FLOOR > ceilings[query, 0]:
                        lower[query, count] = -np.inf
                    held[query, count] = order[at]
                    count += 1
                if count >= limits[query] and (count > rank or count > room - COLUMNS):
                    count, floor = _tighten(upper[query], lower[query], held[query], count, rank, scratch)
                    thresholds[query] = max(thresholds[query], floor)
                    limits[query] = min(count + count // 2 + 8, room - COLUMNS)
                    if count > room - 2 * COLUMNS:
                        count, thresholds[query] = 0, np.inf
                counts[query] = count

    for query in range(len(held)):
        count, floor = counts[query], -np.inf
        if counts[query] >= k:
            count, floor = _tighten(upper[query], lower[query], held[query], counts[query], k, scratch)
        counts[query] = count if floor >= thresholds[query] else -1
        thresholds[query] = floor
        for at in range(max(0, counts[query]), room):
            held[query, at] = NONE


@summing_kernel
def rescore(
    queries: np.ndarray,
    query_factors: np.ndarray,
    references: np.ndarray,
    reference_factors: np.ndarray,
    first: int,
    held: np.ndarray,
    counts: np.ndarray,
    euclidean: bool,
    scores: np.ndarray,
) -> None:
    """Score in float64 the candidates of the queries from `first` on. Empty places are left as they are."""
    size, pairs = references.shape[1] * references.itemsize, _by_reference(held, counts, len(references))
    for pair in range(len(pairs)):
        at, place, reference = pairs[pair, 0], pairs[pair, 1], pairs[pair, 2]
        query, total, ahead = first + at, 0.0, pairs[min(pair + 2, len(pairs) - 1), 2]
        for line in range(0, min(size, 1024), 64):
            _prefetch(_address(references) + ahead * size + line)
        if euclidean:
            for d in range(queries.shape[1]):
                total += (np.float64(queries[query, d]) - references[reference, d]) ** 2
            scores[at, place] = -np.sqrt(total)
        else:
            for d in range(queries.shape[1]):
                total += np.float64(queries[query, d]) * references[reference, d]
            scores[at, place] = total * reference_factors[reference] * query_factors[query]


@kernel
def _by_reference(held: np.ndarray, counts: np.ndarray, references: int) -> np.ndarray:
    """Each candidate's row, place and reference, roughly sorted by the last, so that memory is read only once."""
    shift, ends = max(0, int(np.log2(references)) - 9), np.zeros(1025, np.int64)
    for at in range(len(held)):
        for place in range(counts[at]):
            ends[(held[at, place] >> shift) + 1] += 1
    ends = ends.cumsum()
    pairs = np.empty((ends[-1], 3), np.int32)
    for at in range(len(held)):
        for place in range(counts[at]):
            bucket = held[at, place] >> shift
            pair = ends[bucket]
            pairs[pair, 0], pairs[pair, 1], pairs[pair, 2] = at, place, held[at, place]
            ends[bucket] += 1
    return pairs
