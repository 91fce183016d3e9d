"""The compiled loops of the integer screens: `scan` finds the candidates, and `rescore` scores them in float64.

They share one file with the code that they call, because numba's cache watches only a kernel's own file.

The scan reads rows that `rounding.py` has turned into integers, in this layout:

- A *word* is 32 bits of one row: two 16-bit entries, or four bytes.
- A *panel* is a [words, rows] int32 array of `ROWS` queries or of `COLUMNS` references. The same word of all its rows
  lies together, so that one load fills a vector register. A tile is a panel of queries times a panel of references.
- A row of bytes is cut into *segments*, each a header word and then `run` words of bytes. Without VNNI instructions,
  the products of a segment are summed in 16 bits, and `run` is small enough for that. For 16-bit entries `run` is 0.
- The processor multiplies unsigned bytes by signed ones, so a *lift* is added to every byte of a reference. That adds
  a known amount to each dot product, and the sums start that much lower.
"""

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

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_AVX512 = "+avx512bw" in _FEATURES
LANES = 16 if _AVX512 else 8  # words in a vector register
# A tile of ROWS queries by COLUMNS references keeps its sums in the vector registers: 32 with AVX-512, otherwise 16.
ROWS = 12 if _AVX512 else 5
COLUMNS = 2 * LANES
BYTES = "+avx2" in _FEATURES  # whether the processor multiplies bytes
VNNI = ("+avx512vnni" if _AVX512 else "+avxvnni") in _FEATURES  # whether it also sums them in 32 bits

# The scan's float32 arithmetic misses a level by less than RELATIVE_ERROR times the level, plus ABSOLUTE_ERROR.
RELATIVE_ERROR = 2.0**-20
ABSOLUTE_ERROR = 1e-25

EMPTY_SLOT = np.iinfo(np.int32).max  # in a list of candidates. It sorts after every reference
WORD_SIZE = 4  # bytes
CACHE_LINE = 64  # bytes
MAX_PREFETCH = 1024  # bytes of a reference that `rescore` asks for ahead of time
FIRST_PRUNING = 32  # a query's candidates are first pruned when it has this many
BUCKET_BITS = 10  # `rescore` sorts its pairs by this many leading bits of the reference's index

kernel = partial(compile_cached, error_model="numpy")
# A kernel that may add its terms in any order, so that its sums can use vector instructions.
summing_kernel = partial(compile_cached, error_model="numpy", fastmath={"reassoc", "contract"})

_INT8 = ir.IntType(8)
_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_FLOAT32 = ir.FloatType()
# Each of these fills one vector register.
_INT8_VECTOR = ir.VectorType(_INT8, 4 * LANES)
_INT16_VECTOR = ir.VectorType(_INT16, 2 * LANES)
_INT32_VECTOR = ir.VectorType(_INT32, LANES)
_FLOAT32_VECTOR = ir.VectorType(_FLOAT32, LANES)
_REGISTER_COLUMNS = range(0, COLUMNS, LANES)  # the first column of each register in a row of a tile

_Registers = dict[tuple[int, int], Any]  # a tile's vector variables, by row and first column


def _call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, arguments)


def _broadcast(builder: Any, value: Any, count: int = LANES) -> Any:
    """Emit a vector of `count` copies of `value`."""
    undefined = ir.VectorType(value.type, count)(ir.Undefined)
    vector = builder.insert_element(undefined, value, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, count)([0] * count))


class _TileEmitter:
    """Emits the LLVM code for one tile, since numba cannot keep a tile in registers by itself.

    The Python loops here run at compile time, and so are unrolled. All arguments but the builder are LLVM values, and
    an array is given as its address.

    Args:
        builder: The LLVM builder to emit into.
        query_panel: A panel of queries.
        reference_panel: A panel of references.
        word_count: How many words each row has.
        initial_sums: [ROWS] int32, at which each query's sums start.
    """

    def __init__(
        self, builder: Any, query_panel: Any, reference_panel: Any, word_count: Any, initial_sums: Any
    ) -> None:
        self.builder = builder
        self.query_panel = query_panel
        self.reference_panel = reference_panel
        self.word_count = word_count
        self.sums = self._new_registers(lambda row: _broadcast(builder, self._load(initial_sums, _INT32, row)))

    def multiply_int16(self) -> None:
        """Emit the dot products of 16-bit entries, as portable code that LLVM turns into `vpmaddwd` or `vpdpwssd`."""
        self._accumulate(self.sums, _INT64(0), self.word_count, self._add_int16_products)

    def multiply_bytes(self, run: Any) -> None:
        """Emit the dot products of bytes, in segments of one header and `run` more words."""
        builder = self.builder
        segment_size = builder.add(run, _INT64(1))
        with cgutils.for_range(builder, builder.udiv(self.word_count, segment_size)) as segment:
            header = builder.mul(segment.index, segment_size)
            if VNNI:
                self._accumulate(self.sums, builder.add(header, _INT64(1)), run, self._add_bytes_in_32_bits)
            else:
                self._multiply_segment_in_16_bits(header, run)

    def compare(self, terms: Sequence[Any], bounds: Any, hits: Any) -> Any:
        """Emit the code that turns the sums into upper bounds on the levels, and compares them with the thresholds.

        `_tile` describes the arguments and the result.
        """
        builder = self.builder
        query_scales, thresholds, reference_scales, biases = terms
        rows_with_hits = _INT64(0)
        for row in range(ROWS):
            row_hits = _INT32(0)
            for column in _REGISTER_COLUMNS:
                bound = builder.sitofp(builder.load(self.sums[row, column]), _FLOAT32_VECTOR)
                bound = builder.fmul(bound, self._load(reference_scales, _FLOAT32_VECTOR, column))
                query_scale = _broadcast(builder, self._load(query_scales, _FLOAT32, row))
                bound = builder.fmul(bound, query_scale, flags=["contract"])
                bound = builder.fadd(bound, self._load(biases, _FLOAT32_VECTOR, column), flags=["contract"])
                builder.store(bound, self._pointer(bounds, _FLOAT32_VECTOR, row * COLUMNS + column), align=WORD_SIZE)

                threshold = _broadcast(builder, self._load(thresholds, _FLOAT32, row))
                is_hit = builder.fcmp_ordered(">=", bound, threshold)
                hit_bits = builder.zext(builder.bitcast(is_hit, ir.IntType(LANES)), _INT32)
                row_hits = builder.or_(row_hits, builder.shl(hit_bits, _INT32(column)))
            builder.store(row_hits, self._pointer(hits, _INT32, row))
            has_hits = builder.zext(builder.icmp_unsigned("!=", row_hits, _INT32(0)), _INT64)
            rows_with_hits = builder.or_(rows_with_hits, builder.shl(has_hits, _INT64(row)))
        return rows_with_hits

    def _multiply_segment_in_16_bits(self, header: Any, run: Any) -> None:
        """Sum one segment's products in 16 bits, starting from the query's header, and add them to the 32-bit sums."""
        builder = self.builder
        short_sums = self._new_registers(lambda row: builder.bitcast(self._query_word(row, header), _INT16_VECTOR))
        self._accumulate(short_sums, builder.add(header, _INT64(1)), run, self._add_bytes_in_16_bits)
        ones = _INT16_VECTOR([1] * _INT16_VECTOR.count)
        for position, total in self.sums.items():
            widened = self._multiply_and_add_pairs(builder.load(short_sums[position]), ones)
            builder.store(builder.add(builder.load(total), widened), total)

    def _accumulate(self, sums: _Registers, first_word: Any, count: Any, add_products: Callable[..., Any]) -> None:
        """Emit the inner loop, which adds to `sums` the products of `count` words of every query and reference."""
        builder = self.builder
        with cgutils.for_range(builder, count) as loop:
            word = builder.add(first_word, loop.index)
            reference_words = {
                column: self._load(self.reference_panel, _INT32_VECTOR, column, word, COLUMNS)
                for column in _REGISTER_COLUMNS
            }
            for row in range(ROWS):
                query_word = self._query_word(row, word)
                for column in _REGISTER_COLUMNS:
                    total = add_products(builder.load(sums[row, column]), query_word, reference_words[column])
                    builder.store(total, sums[row, column])

    def _add_int16_products(self, total: Any, query_word: Any, reference_words: Any) -> Any:
        return self.builder.add(total, self._multiply_and_add_pairs(query_word, reference_words))

    def _add_bytes_in_32_bits(self, total: Any, query_word: Any, reference_words: Any) -> Any:
        name = f"x86.avx512.vpdpbusd.{32 * LANES}"
        # Older versions of LLVM want the bytes typed as words.
        return _call(self.builder, name, _INT32_VECTOR, total, reference_words, query_word)

    def _add_bytes_in_16_bits(self, total: Any, query_word: Any, reference_words: Any) -> Any:
        builder = self.builder
        name = "x86.avx512.pmaddubs.w.512" if _AVX512 else "x86.avx2.pmadd.ub.sw"
        unsigned = builder.bitcast(reference_words, _INT8_VECTOR)
        signed = builder.bitcast(query_word, _INT8_VECTOR)
        return builder.add(total, _call(builder, name, _INT16_VECTOR, unsigned, signed))

    def _multiply_and_add_pairs(self, first: Any, second: Any) -> Any:
        """Multiply two vectors of 16-bit entries, and add each two neighbouring products in 32 bits."""
        builder = self.builder
        wide_type = ir.VectorType(_INT32, 2 * LANES)
        first = builder.sext(builder.bitcast(first, _INT16_VECTOR), wide_type)
        second = builder.sext(builder.bitcast(second, _INT16_VECTOR), wide_type)
        products = builder.mul(first, second)
        even = builder.shuffle_vector(products, products, _INT32_VECTOR(list(range(0, 2 * LANES, 2))))
        odd = builder.shuffle_vector(products, products, _INT32_VECTOR(list(range(1, 2 * LANES, 2))))
        return builder.add(even, odd)

    def _new_registers(self, initial_value: Callable[[int], Any]) -> _Registers:
        """Emit the vector variables of a tile. Each starts at the `initial_value` of its row."""
        return {
            (row, column): cgutils.alloca_once_value(self.builder, initial_value(row))
            for row in range(ROWS)
            for column in _REGISTER_COLUMNS
        }

    def _query_word(self, row: int, word: Any) -> Any:
        """Load one word of one query into every lane of a register."""
        return _broadcast(self.builder, self._load(self.query_panel, _INT32, row, word, ROWS))

    def _load(self, address: Any, value_type: Any, offset: int, step: Any = None, stride: int = 0) -> Any:
        return self.builder.load(self._pointer(address, value_type, offset, step, stride), align=WORD_SIZE)

    def _pointer(self, address: Any, value_type: Any, offset: int, step: Any = None, stride: int = 0) -> Any:
        """Emit a pointer to the value that lies `step * stride + offset` words after `address`."""
        builder = self.builder
        index = _INT64(offset)
        if step is not None:
            index = builder.add(builder.mul(step, _INT64(stride)), index)
        words = builder.inttoptr(address, _INT32.as_pointer())
        return builder.bitcast(builder.gep(words, [index]), value_type.as_pointer())


@intrinsic
def _tile(typing_context: Any, operands: Any, run: Any, terms: Any, bounds: Any, hits: Any) -> Any:
    """Multiply a panel of queries by a panel of references, and find the *hits*: pairs that reach their threshold.

    Each array is given as its address.

    Args:
        typing_context: Supplied by numba, and not by the caller.
        operands: The panel of queries, the panel of references, the words in a row, and the queries' initial sums.
        run: The words of bytes in a segment, or 0 for 16-bit entries.
        terms: The queries' scales and thresholds, and the references' scales and biases.
        bounds: [ROWS, COLUMNS] float32, which receives an upper bound on each pair's level.
        hits: [ROWS] uint32, which receives for each query a bit mask of its hits.

    Returns:
        A bit mask of the queries that have a hit.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands, run, terms, bounds, hits = arguments
        emitter = _TileEmitter(builder, *cgutils.unpack_tuple(builder, operands))
        with builder.if_else(cgutils.is_null(builder, run)) as (int16_branch, byte_branch):
            with int16_branch:
                emitter.multiply_int16()
            with byte_branch:
                if BYTES:
                    emitter.multiply_bytes(run)
        return emitter.compare(cgutils.unpack_tuple(builder, terms), bounds, hits)

    integer = types.int64
    four_integers = types.UniTuple(integer, 4)
    return integer(four_integers, integer, four_integers, integer, integer), generate


@intrinsic
def _exclusion_masks(typing_context: Any, bounds: Any, ceiling: Any, groups: Any, group: Any) -> Any:
    """Return two bit masks for one row of a tile: of the `bounds` over `ceiling`, and of the `groups` equal to `group`.

    `bounds` and `groups` are the addresses of `COLUMNS` values.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def compare_row(address: Any, compare: Callable[..., Any], operator: str, value: Any) -> Any:
            row_type = ir.VectorType(value.type, COLUMNS)
            row = builder.load(builder.inttoptr(address, row_type.as_pointer()), align=WORD_SIZE)
            passed = compare(operator, row, _broadcast(builder, value, COLUMNS))
            return builder.zext(builder.bitcast(passed, ir.IntType(COLUMNS)), _INT64)

        bounds, ceiling, groups, group = arguments
        over_ceiling = compare_row(bounds, builder.fcmp_ordered, ">", ceiling)
        same_group = compare_row(groups, builder.icmp_signed, "==", group)
        return context.make_tuple(builder, signature.return_type, [over_ceiling, same_group])

    two_masks = types.UniTuple(types.int64, 2)
    return two_masks(types.int64, types.float32, types.int64, types.int32), generate


@intrinsic
def _count_bits(typing_context: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """Ask the processor to bring the memory at `address` into its cache. An invalid address does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        for_reading = _INT32(0)
        closest_cache = _INT32(3)
        as_data = _INT32(1)
        _call(builder, "prefetch.p0", ir.VoidType(), pointer, for_reading, closest_cache, as_data)

    return types.void(types.int64), generate


@kernel
def _address(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@kernel
def _kth_largest(values: np.ndarray, count: int, k: int, spare: np.ndarray) -> float:
    """Quickselect on `values[:count]`, without branches in its inner loop. Both arrays are overwritten."""
    while True:
        pivot = values[count // 2]
        larger = 0
        smaller = 0
        for position in range(count):
            value = values[position]
            # An unsigned index spares numba's check for a negative one.
            values[np.uint64(larger)] = value
            spare[np.uint64(smaller)] = value
            larger += value > pivot
            smaller += value < pivot
        if k <= larger:
            count = larger
        elif k <= count - smaller:
            return pivot
        else:
            k -= count - smaller
            count = smaller
            smaller_values = spare
            spare = values
            values = smaller_values


@kernel
def _prune(
    upper: np.ndarray, lower: np.ndarray, candidates: np.ndarray, count: int, rank: int, scratch: np.ndarray
) -> tuple[int, float]:
    """Keep those of a query's `count` candidates whose `upper` bound reaches the `rank`-th best `lower` bound.

    Returns:
        How many were kept, at the front of the three arrays, and that lower bound.
    """
    for slot in range(count):
        scratch[0, slot] = lower[slot]
    cutoff = _kth_largest(scratch[0], count, rank, scratch[1])
    kept = 0
    for slot in range(count):
        # Every candidate is copied, and a dropped one is then overwritten, so that the loop has no branch.
        target = np.uint64(kept)
        upper_bound = upper[slot]
        kept += upper_bound >= cutoff
        lower_bound = lower[slot]
        reference = candidates[slot]
        upper[target] = upper_bound
        lower[target] = lower_bound
        candidates[target] = reference
    return kept, cutoff


@kernel
def scan(
    queries: tuple[np.ndarray, ...],
    references: tuple[np.ndarray, ...],
    has_ceilings: bool,
    has_groups: bool,
    run: int,
    k: int,
    thresholds: np.ndarray,
    candidates: np.ndarray,
    counts: np.ndarray,
    above: np.ndarray,
) -> None:
    """Find each query's candidates: the references whose upper bound reaches its k-th best lower bound.

    A query's *threshold* is the level that a pair's upper bound must reach for the pair to be kept. It rises during the
    scan. The references are shuffled, so after any share of them, about that share of the k best have been seen. The
    threshold follows that rank, with a safety margin, so few pairs ever leave the registers. A query fails if its
    threshold ends too high, or if its candidates overflow.

    A candidate that is too close to the ceiling to call is kept, but does not count towards the k.

    This is the hottest loop of a search. It is one function because numba passes an array to another as many separate
    values, and may count references to it.

    Args:
        queries: The arrays of `integer_screens.ScanQueries`, for Q queries in whole panels.
        references: The arrays of `integer_screens.ScanReferences`.
        has_ceilings: Whether the queries have ceilings.
        has_groups: Whether the queries have groups.
        run: The words of bytes in a segment, or 0 for 16-bit entries.
        k: How many references each query wants.
        thresholds: [Q] float32, which starts at minus infinity, or at infinity for padding. It receives the bars.
        candidates: [Q, capacity] int32, which receives the candidates in no order, and then `EMPTY_SLOT`.
        counts: [Q] zeros, which receives the number of candidates, or -1 for a query that failed.
        above: [Q] zeros, which receives the number of references that are surely above the ceiling.
    """
    query_panels, initial_sums, query_scales, bound_gaps, tie_margins, ceilings, query_groups = queries
    reference_panels, reference_scales, biases, reference_groups, order = references
    capacity = candidates.shape[1]
    word_count = query_panels.shape[1]
    upper = np.empty(candidates.shape, np.float32)
    lower = np.empty(candidates.shape, np.float32)
    next_pruning = np.full(len(candidates), FIRST_PRUNING)
    bounds = np.empty((ROWS, COLUMNS), np.float32)
    hits = np.empty(ROWS, np.uint32)
    scratch = np.empty((2, capacity), np.float32)

    # The vector code takes addresses, and not arrays.
    queries_address = _address(query_panels)
    references_address = _address(reference_panels)
    bounds_address = _address(bounds)
    hits_address = _address(hits)
    query_scales_address = _address(query_scales)
    thresholds_address = _address(thresholds)
    reference_scales_address = _address(reference_scales)
    biases_address = _address(biases)
    initial_sums_address = _address(initial_sums)
    groups_address = _address(reference_groups)
    # Each tile fetches an equal part of the next panel of references into the cache.
    prefetch_size = (COLUMNS * word_count // (CACHE_LINE // WORD_SIZE * len(query_panels)) + 1) * CACHE_LINE

    for reference_panel in range(len(reference_panels)):
        # How many of the k best can have been seen: the binomial mean, four standard deviations, and four more.
        seen = (reference_panel + 1) / len(reference_panels)
        rank = min(k, int(k * seen + 4 * np.sqrt(k * seen * (1 - seen))) + 4)
        for query_panel in range(len(query_panels)):
            # Multiply one tile. The offsets are in bytes, into arrays that have one word for each row.
            query_offset = WORD_SIZE * ROWS * query_panel
            reference_offset = WORD_SIZE * COLUMNS * reference_panel
            terms = (
                query_scales_address + query_offset,
                thresholds_address + query_offset,
                reference_scales_address + reference_offset,
                biases_address + reference_offset,
            )
            operands = (
                queries_address + query_offset * word_count,
                references_address + reference_offset * word_count,
                word_count,
                initial_sums_address + query_offset,
            )
            next_panel_address = references_address + (reference_offset + WORD_SIZE * COLUMNS) * word_count
            prefetch_address = next_panel_address + query_panel * prefetch_size
            for line in range(0, prefetch_size, CACHE_LINE):
                _prefetch(prefetch_address + line)
            rows_with_hits = _tile(operands, run, terms, bounds_address, hits_address)

            while rows_with_hits:
                row = trailing_zeros(rows_with_hits)
                rows_with_hits &= rows_with_hits - 1  # clears the lowest set bit
                query = query_panel * ROWS + row
                row_hits = np.int64(hits[row])

                # Discard the hits in the query's own group, and those that are surely above its ceiling.
                if has_ceilings or has_groups:
                    row_address = bounds_address + WORD_SIZE * COLUMNS * row
                    surely_over = np.float32(ceilings[query, 1])
                    over_ceiling, same_group = _exclusion_masks(
                        row_address, surely_over, groups_address + reference_offset, query_groups[query]
                    )
                    if has_groups:
                        row_hits &= ~same_group
                    above[query] += _count_bits(row_hits & over_ceiling)
                    row_hits &= ~over_ceiling

                # The other hits become candidates.
                count = counts[query]
                while row_hits:
                    column = trailing_zeros(row_hits)
                    row_hits &= row_hits - 1
                    position = reference_panel * COLUMNS + column
                    bound = bounds[row, column]
                    error = bound_gaps[query] * reference_scales[position] + tie_margins[query]
                    error += abs(bound) * RELATIVE_ERROR + ABSOLUTE_ERROR  # float32's own, here and in a rival's bound
                    upper[query, count] = bound
                    lower[query, count] = bound - error
                    if has_ceilings and bound + abs(bound) * RELATIVE_ERROR + ABSOLUTE_ERROR > ceilings[query, 0]:
                        lower[query, count] = -np.inf  # it may be above the ceiling, so it must displace no other
                    candidates[query, count] = order[position]
                    count += 1

                # Now and then, prune them and raise the threshold. The next tile needs `COLUMNS` free slots.
                if count >= next_pruning[query] and (count > rank or count > capacity - COLUMNS):
                    count, cutoff = _prune(upper[query], lower[query], candidates[query], count, rank, scratch)
                    thresholds[query] = max(thresholds[query], cutoff)
                    next_pruning[query] = min(count + count // 2 + 8, capacity - COLUMNS)
                    if count > capacity - 2 * COLUMNS:  # too many near-ties, so this query fails
                        count = 0
                        thresholds[query] = np.inf
                counts[query] = count

    # If a threshold passed the final k-th best lower bound, one of the k best may have been dropped.
    for query in range(len(candidates)):
        count = counts[query]
        cutoff = -np.inf
        if counts[query] >= k:
            count, cutoff = _prune(upper[query], lower[query], candidates[query], counts[query], k, scratch)
        counts[query] = count if cutoff >= thresholds[query] else -1
        thresholds[query] = cutoff
        for slot in range(max(0, counts[query]), capacity):
            candidates[query, slot] = EMPTY_SLOT


@summing_kernel
def rescore(
    queries: np.ndarray,
    query_factors: np.ndarray,
    references: np.ndarray,
    reference_factors: np.ndarray,
    first_query: int,
    candidates: np.ndarray,
    counts: np.ndarray,
    euclidean: bool,
    scores: np.ndarray,
) -> None:
    """Score the candidates of P consecutive queries in float64.

    Args:
        queries: [Q, D] rows of all the queries.
        query_factors: [Q] their `Vectors.factors`.
        references: [N, D] rows of the references.
        reference_factors: [N] their `Vectors.factors`.
        first_query: The first of the P queries.
        candidates: [P, capacity] indices of references.
        counts: [P] how many candidates each query has.
        euclidean: Whether a score is a negated distance, and not a scaled dot product.
        scores: [P, C] float64, which receives the scores. Empty slots are left as they are.
    """
    row_size = references.shape[1] * references.itemsize
    pairs = _pairs_by_reference(candidates, counts, len(references))
    for pair in range(len(pairs)):
        row = pairs[pair, 0]
        slot = pairs[pair, 1]
        reference = pairs[pair, 2]
        query = first_query + row
        total = 0.0
        coming_reference = pairs[min(pair + 2, len(pairs) - 1), 2]
        for line in range(0, min(row_size, MAX_PREFETCH), CACHE_LINE):
            _prefetch(_address(references) + coming_reference * row_size + line)
        if euclidean:
            for dimension in range(queries.shape[1]):
                total += (np.float64(queries[query, dimension]) - references[reference, dimension]) ** 2
            scores[row, slot] = -np.sqrt(total)
        else:
            for dimension in range(queries.shape[1]):
                total += np.float64(queries[query, dimension]) * references[reference, dimension]
            scores[row, slot] = total * reference_factors[reference] * query_factors[query]


@kernel
def _pairs_by_reference(candidates: np.ndarray, counts: np.ndarray, reference_count: int) -> np.ndarray:
    """Return each candidate's row, slot and reference, as a [pairs, 3] array.

    A counting sort puts them roughly in the order of the references, so that memory is read only once.
    """
    shift = max(0, int(np.log2(reference_count)) - (BUCKET_BITS - 1))
    sizes = np.zeros((1 << BUCKET_BITS) + 1, np.int64)
    for row in range(len(candidates)):
        for slot in range(counts[row]):
            sizes[(candidates[row, slot] >> shift) + 1] += 1
    next_free = sizes.cumsum()
    pairs = np.empty((next_free[-1], 3), np.int32)
    for row in range(len(candidates)):
        for slot in range(counts[row]):
            reference = candidates[row, slot]
            bucket = reference >> shift
            pair = next_free[bucket]
            pairs[pair, 0] = row
            pairs[pair, 1] = slot
            pairs[pair, 2] = reference
            next_free[bucket] += 1
    return pairs
