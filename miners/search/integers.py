"""The CPU screen: 16-bit integer products with a proven bound on their error.

Each centred row is scaled to a length of about 2^15 and rounded, so a product is exact in 32 bits, and by
Cauchy-Schwarz differs from the true one by at most the length times the two rounding residuals. That gives each
pair an upper and a lower bound. A reference can be dropped once its upper bound is below k lower bounds.

Processors multiply these integers twice as fast as float32, with or without bf16 hardware, and the bound
is several times tighter than bf16 allows.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import numpy as np
import torch

from hardneg.miners.search import kernels
from hardneg.miners.search.frame import Frame
from hardneg.miners.search.kernels import COLUMNS, LENGTH, ROWS
from hardneg.miners.search.vectors import BLOCK, TIE, Candidates, Vectors


class Integers:
    """References, shuffled and rounded. It takes half the memory that they take in float32."""

    def __init__(self, references: Vectors, frame: Frame) -> None:
        self.references, self.frame, self.spare = references, frame, 256
        # Shuffled, every prefix is a fair sample, from which the scan learns its thresholds.
        self.order = np.random.default_rng(0).permutation(len(references))
        self.panels, norms, products, self.residual = _rounded(
            references, self.order, frame.centre.numpy(), frame.pull.numpy(), COLUMNS
        )
        biases = frame.biases(torch.from_numpy(products), torch.from_numpy(norms)).numpy()
        self.offset = 0.0 if frame.metric == "euclidean" else float(frame.centre.norm())
        # The scan's float32 works in units of the longest reference, so as not to overflow.
        self.unit = float(norms.max()) or 1.0
        self.scales = (norms / self.unit / LENGTH).astype(np.float32)
        self.biases = (biases / self.unit**2).clip(-1e30, 1e30).astype(np.float32)
        self.in_range = bool(np.abs(self.biases).max() < 1e29)
        self.biases[len(references) :] = np.nan  # padding passes no threshold
        self.groups = np.zeros(len(norms), np.int32)
        if references.groups is not None:
            self.groups[: len(references)] = references.groups.numpy()[self.order]

    def roomier(self, k: int) -> Iterator["Integers"]:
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

    def candidates(self, queries: Vectors, k: int) -> Candidates:
        count, centre = len(queries), self.frame.query_centre.numpy()
        panels, norms, _, residual = _rounded(queries, np.arange(count), centre, centre, ROWS)
        scales = (norms / self.unit / LENGTH).clip(max=1e20).astype(np.float32)
        # Scores closer than this may tie in the final order, so the screen must not part them.
        ties = (norms + np.linalg.norm(centre)) * self.offset / self.unit**2 * TIE
        error = residual + self.residual
        slack = int(LENGTH * error + error**2) + 1024  # the last term covers the scan's own float32
        ceilings, groups = np.full((len(norms), 2), np.inf), np.full(len(norms), -1, np.int32)
        if queries.ceilings is not None:
            ceilings[:count] = torch.stack(self.frame.levels(queries, queries.ceilings), 1).numpy() / self.unit**2
        if queries.groups is not None:
            groups[:count] = queries.groups.numpy()
        sifts = queries.ceilings is not None, queries.groups is not None
        indices = np.empty((len(norms), self._room(k)), np.int32)
        (counts, above), scores = np.zeros((2, len(norms)), np.int64), np.empty(indices.shape)
        left = queries.rows.numpy(), queries.factors.numpy()
        right = self.references.rows.numpy(), self.references.factors.numpy()
        euclidean = self.frame.metric == "euclidean"

        def search(first: int, last: int) -> None:
            rows = slice(first * ROWS, last * ROWS)
            kernels.scan(
                (panels[first:last], scales[rows], ties[rows], ceilings[rows], groups[rows]),
                (self.panels, self.scales, self.biases, self.groups, self.order),
                *(*sifts, slack, k, min(rows.stop, count) - rows.start, indices[rows], counts[rows], above[rows]),
            )
            indices[rows, : max(0, counts[rows].max())].sort()
            kernels.rescore(*left, *right, rows.start, indices[rows], counts[rows], euclidean, scores[rows])

        _in_threads(search, len(panels), most=max(1, min(192, 100_000 // queries.width) // ROWS))
        proven = (counts[:count] >= 0) & (scales[:count] < 1e19) & self.in_range
        used = np.s_[:count, : max(k, counts.max())]
        return Candidates(*map(torch.from_numpy, (proven, scores[used], indices[used].astype(int), above[:count])))


def _rounded(
    vectors: Vectors, order: np.ndarray, centre: np.ndarray, pull: np.ndarray, height: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Panels of `height` rounded rows, the centred rows' norms and products with `pull`, the worst residual."""
    panels = np.zeros((-(-len(order) // height), (vectors.width + 1) // 2, height), np.int32)
    measures = np.zeros((3, len(panels) * height))
    rows, factors = vectors.rows.numpy(), vectors.factors.numpy()

    def work(first: int, last: int) -> None:
        kernels.round_rows(rows, factors, order, centre, pull, first, last, panels, measures)

    _in_threads(work, len(panels), most=4096)
    return panels, measures[0], measures[1], float(measures[2].max())


def _in_threads(work: Callable[[int, int], None], count: int, most: int) -> None:
    """Cover `range(count)` in pieces of at most `most`, on as many threads as torch may use."""
    threads = torch.get_num_threads()
    pieces = min(count, -(-count // (most * threads)) * threads)
    edges = [count * piece // pieces for piece in range(pieces + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, edges, edges[1:]))
