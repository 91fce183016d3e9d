"""The screen's compiled loops. They share one file because numba's cache watches only a kernel's own file."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

# A tile of ROWS queries by COLUMNS references has its sums in registers: 32 wide ones, or 16 narrow ones.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES, ROWS = (16, 12) if "+avx512bw" in _FEATURES else (8, 5)
COLUMNS = 2 * LANES
LENGTH = 32_000.0  # of a rounded row: each entry fits 16 bits, and each product 31
NONE = np.iinfo(np.int32).max

kernel = njit(cache=True, nogil=True, error_model="numpy")
summing_kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@summing_kernel
def round_rows(
    rows: np.ndarray,
    factors: np.ndarray,
    order: np.ndarray,
    centre: np.ndarray,
    pull: np.ndarray,
    first: int,
    last: int,
    panels: np.ndarray,
    measures: np.ndarray,
) -> None:
    """Centre, scale and round the rows of panels `first` to `last`, two 16-bit entries to a word."""
    width, height = rows.shape[1], panels.shape[2]
    centred, rounded = np.empty(width), np.zeros(2 * panels.shape[1], np.int16)
    words = rounded.view(np.int32)
    for at in range(first * height, min(last * height, len(order))):
        row, factor = order[at], factors[order[at]]
        square = product = residual = 0.0
        for d in range(width):
            centred[d] = rows[row, d] * factor - centre[d]
            square += centred[d] * centred[d]
            product += centred[d] * pull[d]
        scale = LENGTH / np.sqrt(square) if square > 0 else 0.0
        for d in range(width):
            whole = np.rint(centred[d] * scale)
            rounded[d] = np.int32(whole)
            residual += (centred[d] * scale - whole) ** 2
        panel, place = at // height, at % height
        for d in range(len(words)):
            panels[panel, d, place] = words[d]
        measures[0, at], measures[1, at], measures[2, at] = np.sqrt(square), product, np.sqrt(residual)


@intrinsic
def _tile(_: Any, left: Any, right: Any, words: Any, slack: Any, terms: Any, bounds: Any, hits: Any) -> Any:
    """Multiply a panel of queries by one of references, and test the upper bounds against the thresholds.

    `left`, `right` and `terms` are addresses; `terms` are those of the queries' scales and thresholds and
    of the references' scales and biases. It fills `bounds`, and `hits` with a bit mask for each query, and
    returns a mask of the queries that have a hit. numba cannot keep a tile in registers by itself, so this
    is portable vector code, which LLVM turns into `vpmaddwd` or `vpdpwssd`.
    """
    i32, i64, f32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
    ints, floats = ir.VectorType(i32, LANES), ir.VectorType(f32, LANES)
    halves, wide = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(i32, 2 * LANES)

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        left, right, words, slack, terms, bounds, hits = arguments
        row_scales, thresholds, column_scales, biases = cgutils.unpack_tuple(b, terms)

        def pointer(address: Any, kind: Any, offset: int, step: Any = None, stride: int = 0) -> Any:
            index = i64(offset) if step is None else b.add(b.mul(step, i64(stride)), i64(offset))
            return b.bitcast(b.gep(b.inttoptr(address, i32.as_pointer()), [index]), kind.as_pointer())

        def load(*where: Any) -> Any:
            return b.load(pointer(*where), align=4)

        def spread(value: Any) -> Any:
            vector = b.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, i32(0))
            return b.shuffle_vector(vector, vector, ints([0] * LANES))

        def multiply_pairs(x: Any, y: Any) -> Any:
            products = b.mul(b.sext(b.bitcast(x, halves), wide), b.sext(b.bitcast(y, halves), wide))
            even, odd = (ints(list(range(start, 2 * LANES, 2))) for start in (0, 1))
            return b.add(b.shuffle_vector(products, products, even), b.shuffle_vector(products, products, odd))

        offsets = range(0, COLUMNS, LANES)
        start = spread(b.trunc(slack, i32))
        sums = {(row, at): cgutils.alloca_once_value(b, start) for row in range(ROWS) for at in offsets}
        with cgutils.for_range(b, words) as loop:
            columns = {at: load(right, ints, at, loop.index, COLUMNS) for at in offsets}
            for row in range(ROWS):
                word = spread(load(left, i32, row, loop.index, ROWS))
                for at in offsets:
                    b.store(b.add(b.load(sums[row, at]), multiply_pairs(word, columns[at])), sums[row, at])

        rows_hit = i64(0)
        for row in range(ROWS):
            mask = i32(0)
            for at in offsets:
                bound = b.fmul(b.sitofp(b.load(sums[row, at]), floats), load(column_scales, floats, at))
                bound = b.fmul(bound, spread(load(row_scales, f32, row)), flags=["contract"])
                bound = b.fadd(bound, load(biases, floats, at), flags=["contract"])
                b.store(bound, pointer(bounds, floats, row * COLUMNS + at), align=4)
                passed = b.fcmp_ordered(">=", bound, spread(load(thresholds, f32, row)))
                mask = b.or_(mask, b.shl(b.zext(b.bitcast(passed, ir.IntType(LANES)), i32), i32(at)))
            b.store(mask, pointer(hits, i32, row))
            rows_hit = b.or_(rows_hit, b.shl(b.zext(b.icmp_unsigned("!=", mask, i32(0)), i64), i64(row)))
        return rows_hit

    whole = types.int64
    return whole(whole, whole, whole, whole, types.UniTuple(whole, 4), whole, whole), generate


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
    slack: int,
    k: int,
    queries: int,
    held: np.ndarray,
    counts: np.ndarray,
    above: np.ndarray,
) -> None:
    """Fill `held` with candidates that provably include each query's k best. A count of -1 means no proof.

    After a share of the shuffled references, about k times that share of the k best have been seen. The
    threshold follows that rank, with a safety margin, so few pairs ever leave the registers. It is a
    guess, which the last step proves: nothing dropped may reach the k-th best lower bound.

    `ceilings` holds a level surely under each query's ceiling, and one surely over. A candidate that may lie
    between them is held, but does not count towards the k.
    """
    left, left_scales, ties, ceilings, left_groups = left_side
    right, right_scales, biases, right_groups, order = right_side
    room, words = held.shape[1], left.shape[1]
    upper, lower = np.empty(held.shape, np.float32), np.empty(held.shape, np.float32)
    thresholds, limits = np.empty(len(held), np.float32), np.empty(len(held), np.int64)
    surely_over = np.empty(len(held), np.float32)
    for query in range(len(held)):
        thresholds[query], limits[query], counts[query] = -np.inf if query < queries else np.inf, 32, 0
        level = ceilings[query, 1] + 2.0 * slack * left_scales[query] / LENGTH + ties[query] + 1e-25
        surely_over[query] = level * (1 + np.sign(level) * 2.0**-18)
    bounds, hits = np.empty((ROWS, COLUMNS), np.float32), np.empty(ROWS, np.uint32)
    scratch = np.empty((2, room), np.float32)
    at_left, at_right, at_bounds, at_hits = _address(left), _address(right), _address(bounds), _address(hits)
    at_terms = _address(left_scales), _address(thresholds), _address(right_scales), _address(biases)
    at_groups = _address(right_groups)

    for panel in range(len(right)):
        seen = (panel + 1) / len(right)
        rank = min(k, int(k * seen + 4 * np.sqrt(k * seen * (1 - seen))) + 4)
        for group in range(len(left)):
            down, along = 4 * ROWS * group, 4 * COLUMNS * panel
            terms = at_terms[0] + down, at_terms[1] + down, at_terms[2] + along, at_terms[3] + along
            rows = _tile(at_left + down * words, at_right + along * words, words, slack, terms, at_bounds, at_hits)
            while rows:
                row = trailing_zeros(rows)
                rows &= rows - 1
                query, mask = group * ROWS + row, np.int64(hits[row])
                if capped or grouped:
                    at_row = at_bounds + 4 * COLUMNS * row
                    over, same = _sift(at_row, surely_over[query], at_groups + along, left_groups[query])
                    mask &= ~same if grouped else -1
                    above[query] += _count_bits(mask & over)
                    mask &= ~over
                count = counts[query]
                while mask:
                    column = trailing_zeros(mask)
                    mask &= mask - 1
                    at, bound = panel * COLUMNS + column, bounds[row, column]
                    error = 2.0 * slack * left_scales[query] * right_scales[at] + ties[query]
                    error += abs(bound) * 2.0**-20 + 1e-25  # float32's own, here and in a rival's bound
                    upper[query, count], lower[query, count] = bound, bound - error
                    if capped and bound + abs(bound) * 2.0**-20 + 1e-25 > ceilings[query, 0]:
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
    """Score in float64 the candidates of the queries from `first` on. Empty places get minus infinity."""
    for at in range(len(held)):
        query = first + at
        for place in range(counts[at]):
            reference, total = held[at, place], 0.0
            if euclidean:
                for d in range(queries.shape[1]):
                    total += (np.float64(queries[query, d]) - references[reference, d]) ** 2
                scores[at, place] = -np.sqrt(total)
            else:
                for d in range(queries.shape[1]):
                    total += np.float64(queries[query, d]) * references[reference, d]
                scores[at, place] = total * reference_factors[reference] * query_factors[query]
        for place in range(max(0, counts[at]), held.shape[1]):
            scores[at, place] = -np.inf
