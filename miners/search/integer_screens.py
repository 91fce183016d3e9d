"""The CPU screens: integer products with a proven bound on their error.

Each centred row is scaled and rounded, so a product is exact in 32 bits, and by Cauchy-Schwarz differs from the true
one by at most each row's length times the other's rounding residual. That gives each pair an upper and a lower bound.
A reference can be dropped once its upper bound is below k lower bounds.

Processors multiply 16-bit integers twice as fast as float32, with or without bf16 hardware, and the bound is several
times tighter than bf16 allows. Bytes are twice as fast again, but their bound is about 2% of the rows' lengths, so only
their upper bounds are used in full.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from hardneg.miners.search import kernels, rounding
from hardneg.miners.search.centring import Centring
from hardneg.miners.search.kernels import BLUR, COLUMNS, FLOOR, ROWS
from hardneg.miners.search.vectors import BLOCK, TIE, Shortlist, Vectors

TRIAL = 40  # queries


class Rounded(NamedTuple):
    """Panels of rows, and what `rounding.round_rows` measured of each."""

    panels: np.ndarray
    norms: np.ndarray
    products: np.ndarray
    steps: np.ndarray
    residuals: np.ndarray
    totals: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.norms / np.where(self.steps > 0, self.steps, 1)


class LeftSide(NamedTuple):
    """What `kernels.scan` needs of the queries."""

    panels: np.ndarray
    starts: np.ndarray
    scales: np.ndarray
    gaps: np.ndarray
    ties: np.ndarray
    ceilings: np.ndarray
    groups: np.ndarray


class Int16Screen:
    """References, shuffled and rounded to 16 bits. They take half the memory that they take in float32."""

    run, spare = 0, 256
    doubt = 1.0  # the share of the error's bound by which a lower bound lies under the product

    def __init__(self, references: Vectors, frame: Centring) -> None:
        self.references, self.frame = references, frame
        # Shuffled, every prefix is a fair sample, from which the scan learns its thresholds.
        self.order = np.random.default_rng(0).permutation(len(references))
        right = self._rounded(references, self.order, frame.centre.numpy(), frame.pull.numpy(), COLUMNS, rounding.LIFT)
        self.panels, self.length, self.residual = right.panels, right.lengths.max(), right.residuals.max()
        biases = frame.biases(torch.from_numpy(right.products), torch.from_numpy(right.norms)).numpy()
        self.offset = 0.0 if frame.metric == "euclidean" else float(frame.centre.norm())
        # The scan's float32 works in units of the longest reference, so as not to overflow.
        self.unit = float(right.norms.max()) or 1.0
        self.scales = (right.steps / self.unit).astype(np.float32)
        self.biases = (biases / self.unit**2).clip(-1e30, 1e30).astype(np.float32)
        self.in_range = bool(np.abs(self.biases).max() < 1e29) and self.unit > 1e-140
        self.biases[len(references) :] = np.nan  # padding passes no threshold
        self.groups = np.zeros(len(biases), np.int32)
        if references.groups is not None:
            self.groups[: len(references)] = references.groups.numpy()[self.order]

    def roomier(self, k: int) -> Iterator[Int16Screen]:
        """This screen with room for more near-ties, as long as scoring them is cheaper than scoring everything."""
        if len(self.references) // 12 > 2 * self._room(k):
            screen = copy(self)
            screen.spare = min(len(self.references) // 12, 1 << 15)
            yield screen

    def at_once(self, k: int) -> int:
        return max(1, BLOCK // max(self._room(k), self.references.width))

    def _room(self, k: int) -> int:
        """How many candidates a query may hold. More near-ties than that defeat the screen."""
        return 3 * k + self.spare

    def candidates(self, queries: Vectors, k: int) -> Shortlist:
        return self._scanned(queries, k)[0]

    def _scanned(self, queries: Vectors, k: int) -> tuple[Shortlist, np.ndarray]:
        """Also gives the levels that no dropped reference reaches."""
        count, side = len(queries), self._side(queries)
        panels, *terms = side
        sifts, size = (queries.ceilings is not None, queries.groups is not None), len(panels) * ROWS
        thresholds = np.where(np.arange(size) < count, -np.inf, np.inf).astype(np.float32)
        indices, (counts, above) = np.empty((size, self._room(k)), np.int32), np.zeros((2, size), np.int64)
        euclidean = self.frame.metric == "euclidean"
        left = queries.rows.numpy(), queries.factors.numpy()
        right = self.references.rows.numpy(), self.references.factors.numpy()

        def search(first: int, last: int) -> None:
            rows = slice(first * ROWS, last * ROWS)
            kernels.scan(
                (panels[first:last], *(term[rows] for term in terms)),
                (self.panels, self.scales, self.biases, self.groups, self.order),
                *(*sifts, self.run, k, thresholds[rows], indices[rows], counts[rows], above[rows]),
            )
            indices[rows, : max(0, counts[rows].max())].sort()

        def score(first: int, last: int) -> None:
            rows = slice(first, last)
            kernels.rescore(*left, *right, first, indices[rows], counts[rows], euclidean, scores[rows])

        cached = COLUMNS * min(12, 3200 // panels.shape[1])  # queries; wider registers come with a larger cache
        _in_threads(search, len(panels), most=max(1, cached // ROWS))
        scores = np.full((count, max(k, int(counts.max()))), -np.inf)
        _in_threads(score, count, most=count)
        proven = (counts[:count] >= 0) & (side.scales[:count] < 1e9) & self.in_range
        found = proven, scores, indices[:count, : scores.shape[1]].astype(int), above[:count]
        return Shortlist(*map(torch.from_numpy, found)), thresholds[:count].astype(float)

    def _side(self, queries: Vectors) -> LeftSide:
        count, centre = len(queries), self.frame.query_centre.numpy()
        left = self._rounded(queries, np.arange(count), centre, centre, ROWS, 0)
        scales = (left.steps / self.unit).clip(max=1e20).astype(np.float32)
        slack = left.lengths * self.residual + left.residuals * (self.length + self.residual)
        slack = np.ceil(slack + left.lengths * self.length * BLUR)  # which covers the scan's own float32
        lifts = rounding.LIFT * left.totals * bool(self.run and kernels.VNNI)
        starts = (slack - lifts).astype(np.int64).astype(np.int32)  # it may wrap around, as the sums do
        # Scores closer than this may tie in the final order, so the screen must not part them.
        ties = (left.norms + np.linalg.norm(centre)) * self.offset / self.unit**2 * TIE
        ceilings, groups = np.full((len(scales), 2), np.inf), np.full(len(scales), -1, np.int32)
        if queries.ceilings is not None:
            ceilings[:count] = torch.stack(self.frame.levels(queries, queries.ceilings), 1).numpy() / self.unit**2
            over = ceilings[:, 1] + 2 * slack * scales * float(self.scales.max()) + ties + FLOOR
            ceilings[:, 1] = over * (1 + np.sign(over) * 4 * BLUR)
        if queries.groups is not None:
            groups[:count] = queries.groups.numpy()
        return LeftSide(left.panels, starts, scales, (1 + self.doubt) * slack * scales, ties, ceilings, groups)

    def _rounded(
        self, vectors: Vectors, order: np.ndarray, centre: np.ndarray, pull: np.ndarray, height: int, lift: int
    ) -> Rounded:
        words = -(-vectors.width // (4 * self.run)) * (self.run + 1) if self.run else -(-vectors.width // 2)
        shape = -(-len(order) // height), words, height
        panels = torch.empty(shape, dtype=torch.int32, device="cpu").numpy()  # torch aligns it to a cache line
        panels[-1] = 0
        measures = np.zeros((5, len(panels) * height))
        given = vectors.rows.numpy(), vectors.factors.numpy(), order, centre, pull, self.run, lift
        _in_threads(lambda first, last: rounding.round_rows(*given, first, last, panels, measures), len(panels), 4096)
        return Rounded(panels, *measures)


class Int8Screen(Int16Screen):
    """References in bytes. Rounding errors mostly cancel, so its lower bounds are guesses, which the scores prove."""

    def __init__(self, references: Vectors, frame: Centring) -> None:
        words = ceil(references.width / 4)
        runs = 1 if kernels.VNNI else ceil(words / rounding.RUN)
        self.run = ceil(words / runs)  # even runs need the least padding
        self.doubt = min(1.0, 3 / references.width**0.5)  # about four standard deviations
        self.spare = 256 + min(len(references) // 128, 2048)
        super().__init__(references, frame)

    def suits(self, queries: Vectors, k: int) -> bool:
        """Whether it proves most of a sample. Many near-ties, or a ceiling amid the crowd, call for 16 bits."""
        sample = queries[torch.linspace(0, len(queries) - 1, min(len(queries), TRIAL)).long()]
        return bool(self.candidates(sample, k).proven.float().mean() >= 0.75)

    def candidates(self, queries: Vectors, k: int) -> Shortlist:
        found, levels = self._scanned(queries, k)
        bars = torch.from_numpy(levels * (1 + np.sign(levels) * BLUR) + FLOOR) * self.unit**2
        return found._replace(proven=found.proven & self.frame.clear(queries, found.scores, k, bars))


def _in_threads(work: Callable[[int, int], None], count: int, most: int) -> None:
    """Cover `range(count)` in pieces of at most `most`, on as many threads as torch may use."""
    threads = torch.get_num_threads()
    pieces = min(count, -(-count // (most * threads)) * threads)
    edges = [count * piece // pieces for piece in range(pieces + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, edges, edges[1:]))
