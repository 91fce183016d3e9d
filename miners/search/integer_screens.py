"""The screens for large searches on a CPU: integer products with a proven bound on their error.

Each centred row is scaled and rounded, so a dot product is exact in 32 bits. By Cauchy-Schwarz it differs from the true
one by at most each row's norm times the other's *residual*, which is the norm of what the rounding lost. That gives
each pair an upper and a lower bound on its level. A reference can be dropped once its upper bound is below k lower
bounds.

Processors multiply 16-bit integers twice as fast as float32, with or without bf16 hardware, and the bound is several
times tighter than bf16 allows. Bytes are twice as fast again, but their bound is about 2% of the rows' lengths, so only
their upper bounds are used in full.

`kernels.py` defines words, panels, segments and the lift. `rounding.py` defines steps and runs.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from hardneg.miners.search import kernels, rounding
from hardneg.miners.search.centring import Centring
from hardneg.miners.search.kernels import ABSOLUTE_ERROR, COLUMNS, RELATIVE_ERROR, ROWS
from hardneg.miners.search.vectors import BLOCK, TIE, Shortlist, Vectors

TRIAL = 40  # queries, on which the 8-bit screen is tried before it gets the rest
MIN_PROVEN_SHARE = 0.75  # of those queries
RESCORING_COST = 12  # rescoring one reference in this many costs about as much as the float64 screen
MAX_SPARE = 1 << 15  # slots for near-ties
PANELS_PER_TASK = 4096  # the most that a thread rounds in one go
# A thread scans few enough queries at once for them to stay in its cache. Wider registers come with a larger cache.
MAX_CACHED_QUERIES = 12 * COLUMNS
MAX_CACHED_WORDS = 3200  # times COLUMNS

# The scan works in float32. Values are clipped so that it cannot overflow, and near those limits nothing is proven.
CLIPPED_BIAS = 1e30
CLIPPED_QUERY_SCALE = 1e20
MAX_BIAS = 1e29
MAX_QUERY_SCALE = 1e9
MIN_UNIT = 1e-140  # the square of a smaller one nears the end of float64's range


class RoundedRows(NamedTuple):
    """Centred rows as integers, and what was measured of each. Zeros pad every array to whole panels.

    Attributes:
        panels: [panels, words, rows in a panel] int32.
        norms: The norm of each centred row.
        products: Its dot product with the bias direction.
        steps: The real value that its integer 1 stands for, or 0 for a row of zeros.
        residuals: The norm of what its rounding lost, in steps.
        totals: The sum of its integers.
    """

    panels: np.ndarray
    norms: np.ndarray
    products: np.ndarray
    steps: np.ndarray
    residuals: np.ndarray
    totals: np.ndarray

    @property
    def norms_in_steps(self) -> np.ndarray:
        """The norm of each centred row, in its own steps."""
        return self.norms / np.where(self.steps > 0, self.steps, 1)


class ScanQueries(NamedTuple):
    """What `kernels.scan` needs of the queries. Every array is padded to Q queries in whole panels.

    A pair's upper bound is `(initial sum + integer dot product) * query's scale * reference's scale + bias`.

    Attributes:
        panels: [Q / ROWS, words, ROWS] int32.
        initial_sums: [Q] int32. They add the error bound to each dot product, and with VNNI they undo the lift.
        scales: [Q] float32 steps, divided by the screen's unit.
        bound_gaps: [Q] how far a lower bound lies under the upper one, once multiplied by the reference's scale.
        tie_margins: [Q] how far apart two levels can be whose scores tie.
        ceilings: [Q, 2] an upper bound at which a pair is surely under the ceiling, and one at which it is surely over.
        groups: [Q] int32.
    """

    panels: np.ndarray
    initial_sums: np.ndarray
    scales: np.ndarray
    bound_gaps: np.ndarray
    tie_margins: np.ndarray
    ceilings: np.ndarray
    groups: np.ndarray

    def of_panels(self, first: int, end: int) -> tuple[np.ndarray, ...]:
        """Return the arrays of the queries in the panels from `first` up to `end`, as a plain tuple."""
        rows = slice(first * ROWS, end * ROWS)
        panels, *per_query = self
        return (panels[first:end], *(array[rows] for array in per_query))


class ScanReferences(NamedTuple):
    """What `kernels.scan` needs of the references, shuffled. All but `order` are padded to N in whole panels.

    Attributes:
        panels: [N / COLUMNS, words, COLUMNS] int32.
        scales: [N] float32 steps, divided by the screen's unit.
        biases: [N] float32, divided by the square of that unit.
        groups: [N] int32.
        order: The index that the reference at each position had before the shuffle.
    """

    panels: np.ndarray
    scales: np.ndarray
    biases: np.ndarray
    groups: np.ndarray
    order: np.ndarray


class Int16Screen:
    """A screen whose references are rounded to 16 bits. They take half the memory that they take in float32.

    Args:
        references: The references to search, on the CPU.
        centring: The centres that define the levels.

    Attributes:
        run: The words of bytes in a segment. It is 0 for 16-bit entries.
        spare: How many slots each query has for near-ties, beyond three times k.
        error_share: The share of the error bound by which a lower bound lies under the rounded level.
        unit: The norm of the longest centred reference. The scan divides vectors by it, and so levels by its square,
            to stay within the range of float32.
    """

    run = 0
    spare = 256
    error_share = 1.0

    def __init__(self, references: Vectors, centring: Centring) -> None:
        self.references = references
        self.centring = centring
        # Shuffled, every prefix is a fair sample, from which the scan learns its thresholds.
        order = np.random.default_rng(0).permutation(len(references))
        centre = centring.reference_centre
        rounded = self._round(
            references, order, centre.numpy(), centring.bias_direction.numpy(), COLUMNS, rounding.LIFT
        )
        self.largest_norm_in_steps = rounded.norms_in_steps.max()
        self.largest_residual = rounded.residuals.max()
        self.centre_norm = 0.0 if centring.metric == "euclidean" else float(centre.norm())
        self.unit = float(rounded.norms.max()) or 1.0

        scales = (rounded.steps / self.unit).astype(np.float32)
        biases = centring.biases(torch.from_numpy(rounded.products), torch.from_numpy(rounded.norms)).numpy()
        biases = (biases / self.unit**2).clip(-CLIPPED_BIAS, CLIPPED_BIAS).astype(np.float32)
        self.fits_float32 = bool(np.abs(biases).max() < MAX_BIAS) and self.unit > MIN_UNIT
        biases[len(references) :] = np.nan  # padding passes no threshold
        groups = np.zeros(len(biases), np.int32)
        if references.groups is not None:
            groups[: len(references)] = references.groups.numpy()[order]
        self.scan_references = ScanReferences(rounded.panels, scales, biases, groups, order)

    def with_more_capacity(self, k: int) -> Int16Screen | None:
        """Return a copy of this screen that holds more near-ties, for the queries that this one failed to prove.

        It holds no more than are cheaper to rescore than the float64 screen would be. If that is little more than this
        screen holds for `k`, the result is None.
        """
        affordable = len(self.references) // RESCORING_COST
        if affordable <= 2 * self._capacity(k):
            return None
        screen = copy(self)
        screen.spare = min(affordable, MAX_SPARE)
        return screen

    def at_once(self, k: int) -> int:
        """Return how many queries to pass to one call of `candidates`, if each wants `k` references."""
        return max(1, BLOCK // max(self._capacity(k), self.references.width))

    def candidates(self, queries: Vectors, k: int) -> Shortlist:
        """Return scored candidates for the `k` best references of each query, and which queries are proven."""
        shortlist, _ = self._scan_and_rescore(queries, k)
        return shortlist

    def _capacity(self, k: int) -> int:
        """Return how many candidates a query may hold. More near-ties than that defeat the screen."""
        return 3 * k + self.spare

    def _scan_and_rescore(self, queries: Vectors, k: int) -> tuple[Shortlist, np.ndarray]:
        """Return the shortlist, proven only if the lower bounds hold, and the [Q] bars in the scan's units."""
        count = len(queries)
        scan_queries = self._prepare_queries(queries)
        padded_count = len(scan_queries.panels) * ROWS
        # Padding has an infinite threshold, so it keeps no candidates.
        thresholds = np.where(np.arange(padded_count) < count, -np.inf, np.inf).astype(np.float32)
        candidates = np.empty((padded_count, self._capacity(k)), np.int32)
        counts = np.zeros(padded_count, np.int64)
        above = np.zeros(padded_count, np.int64)

        def scan_panels(first: int, end: int) -> None:
            rows = slice(first * ROWS, end * ROWS)
            kernels.scan(
                queries=scan_queries.of_panels(first, end),
                references=tuple(self.scan_references),
                has_ceilings=queries.ceilings is not None,
                has_groups=queries.groups is not None,
                run=self.run,
                k=k,
                thresholds=thresholds[rows],
                candidates=candidates[rows],
                counts=counts[rows],
                above=above[rows],
            )
            candidates[rows, : max(0, counts[rows].max())].sort()

        word_count = scan_queries.panels.shape[1]
        cached_queries = min(MAX_CACHED_QUERIES, COLUMNS * (MAX_CACHED_WORDS // word_count))
        _in_threads(scan_panels, len(scan_queries.panels), largest_task=max(1, cached_queries // ROWS))
        scores = self._rescore(queries, candidates, counts, k)
        proven = (counts[:count] >= 0) & (scan_queries.scales[:count] < MAX_QUERY_SCALE) & self.fits_float32
        shortlist = Shortlist(
            proven=torch.from_numpy(proven),
            scores=torch.from_numpy(scores),
            indices=torch.from_numpy(candidates[:count, : scores.shape[1]].astype(int)),
            above=torch.from_numpy(above[:count]),
        )
        return shortlist, thresholds[:count].astype(float)

    def _rescore(self, queries: Vectors, candidates: np.ndarray, counts: np.ndarray, k: int) -> np.ndarray:
        """Return the [Q, C] float64 scores of the candidates, where C is at least `k`."""
        scores = np.full((len(queries), max(k, int(counts.max()))), -np.inf)

        def rescore_queries(first: int, end: int) -> None:
            kernels.rescore(
                queries=queries.rows.numpy(),
                query_factors=queries.factors.numpy(),
                references=self.references.rows.numpy(),
                reference_factors=self.references.factors.numpy(),
                first_query=first,
                candidates=candidates[first:end],
                counts=counts[first:end],
                euclidean=self.centring.metric == "euclidean",
                scores=scores[first:end],
            )

        _in_threads(rescore_queries, len(queries), largest_task=len(queries))
        return scores

    def _prepare_queries(self, queries: Vectors) -> ScanQueries:
        """Round the queries, and work out the bounds on their errors."""
        count = len(queries)
        centre = self.centring.query_centre.numpy()
        rounded = self._round(queries, np.arange(count), centre, centre, ROWS, lift=0)
        scales = (rounded.steps / self.unit).clip(max=CLIPPED_QUERY_SCALE).astype(np.float32)
        errors = self._product_errors(rounded)
        initial_sums = errors
        if self.run and kernels.VNNI:  # without VNNI, the header of each segment undoes the lift
            initial_sums = errors - rounding.LIFT * rounded.totals
        initial_sums = initial_sums.astype(np.int64).astype(np.int32)  # it may wrap around, as the sums do
        bound_gaps = (1 + self.error_share) * errors * scales
        # Scores closer than this may tie in the final order, so the screen must not part them.
        tie_margins = (rounded.norms + np.linalg.norm(centre)) * self.centre_norm / self.unit**2 * TIE

        ceilings = np.full((len(scales), 2), np.inf)
        if queries.ceilings is not None:
            level_bounds = self.centring.level_bounds(queries, queries.ceilings)
            ceilings[:count] = torch.stack(level_bounds, 1).numpy() / self.unit**2
            # An upper bound may exceed the true level by twice the error.
            largest_excess = 2 * errors * scales * float(self.scan_references.scales.max())
            surely_over = ceilings[:, 1] + largest_excess + tie_margins + ABSOLUTE_ERROR
            ceilings[:, 1] = surely_over * (1 + np.sign(surely_over) * 4 * RELATIVE_ERROR)
        groups = np.full(len(scales), -1, np.int32)
        if queries.groups is not None:
            groups[:count] = queries.groups.numpy()
        return ScanQueries(rounded.panels, initial_sums, scales, bound_gaps, tie_margins, ceilings, groups)

    def _product_errors(self, queries: RoundedRows) -> np.ndarray:
        """Return, for each query, a whole number that bounds the error of its integer product with any reference."""
        norms = queries.norms_in_steps
        from_references = norms * self.largest_residual
        from_queries = queries.residuals * (self.largest_norm_in_steps + self.largest_residual)
        from_float32 = norms * self.largest_norm_in_steps * RELATIVE_ERROR
        return np.ceil(from_references + from_queries + from_float32)

    def _round(
        self,
        vectors: Vectors,
        order: np.ndarray,
        centre: np.ndarray,
        bias_direction: np.ndarray,
        panel_size: int,
        lift: int,
    ) -> RoundedRows:
        """Round `vectors` into panels of `panel_size` rows. `rounding.round_rows` describes the other arguments."""
        if self.run:
            segment_count = ceil(vectors.width / (4 * self.run))
            word_count = segment_count * (self.run + 1)
        else:
            word_count = ceil(vectors.width / 2)
        panel_count = ceil(len(order) / panel_size)
        # torch aligns its memory to a cache line, which numpy does not.
        panels = torch.empty((panel_count, word_count, panel_size), dtype=torch.int32, device="cpu").numpy()
        panels[-1] = 0
        statistics = np.zeros((len(RoundedRows._fields) - 1, panel_count * panel_size))
        rows = vectors.rows.numpy()
        factors = vectors.factors.numpy()

        def round_panels(first: int, end: int) -> None:
            rounding.round_rows(
                rows, factors, order, centre, bias_direction, self.run, lift, first, end, panels, statistics
            )

        _in_threads(round_panels, panel_count, largest_task=PANELS_PER_TASK)
        return RoundedRows(panels, *statistics)


class Int8Screen(Int16Screen):
    """A screen whose references are rounded to bytes. It takes the same arguments as `Int16Screen`.

    Its error bound is wide, but the errors of the entries mostly cancel. So it uses lower bounds that are only very
    likely to hold, and then proves each query from the float64 scores and the upper bounds, which always hold.
    """

    def __init__(self, references: Vectors, centring: Centring) -> None:
        word_count = ceil(references.width / 4)
        segment_count = 1 if kernels.VNNI else ceil(word_count / rounding.MAX_RUN)
        self.run = ceil(word_count / segment_count)  # equal segments need the least padding
        self.error_share = min(1.0, 3 / references.width**0.5)  # about four standard deviations
        self.spare = Int16Screen.spare + min(len(references) // 128, 2048)  # wider bounds make more near-ties
        super().__init__(references, centring)

    def suits(self, queries: Vectors, k: int) -> bool:
        """Return whether this screen proves the `k` best for most of a sample of `queries`.

        It does not if there are many near-ties, or many references close to the ceilings. Those call for 16 bits.
        """
        rows = torch.linspace(0, len(queries) - 1, min(len(queries), TRIAL)).long()
        proven = self.candidates(queries[rows], k).proven
        return bool(proven.float().mean() >= MIN_PROVEN_SHARE)

    def candidates(self, queries: Vectors, k: int) -> Shortlist:
        """Return scored candidates for the `k` best references of each query, and which queries are proven."""
        shortlist, scan_bars = self._scan_and_rescore(queries, k)
        raised_bars = scan_bars * (1 + np.sign(scan_bars) * RELATIVE_ERROR) + ABSOLUTE_ERROR
        bars = torch.from_numpy(raised_bars) * self.unit**2
        proven = shortlist.proven & self.centring.prove(queries, shortlist.scores, k, bars)
        return shortlist._replace(proven=proven)


def _in_threads(task: Callable[[int, int], None], count: int, largest_task: int) -> None:
    """Call `task(first, end)` on pieces that cover `range(count)`, on as many threads as torch may use."""
    threads = torch.get_num_threads()
    tasks_per_thread = ceil(count / (largest_task * threads))
    task_count = min(count, tasks_per_thread * threads)
    edges = [count * number // task_count for number in range(task_count + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(task, edges, edges[1:]))
