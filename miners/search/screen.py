"""The CPU screen: 16-bit integer products with a proven bound on their error.

Every metric ranks as `q·r + bias(r)` does, for centred q and r. Each row is scaled to a length of about
2^15 and rounded, so a product is exact in 32 bits, and by Cauchy-Schwarz differs from the true one by at
most the length times the two rounding residuals. That gives each pair an upper and a lower bound. A
reference can be dropped once its upper bound is below k lower bounds.

Processors multiply these integers twice as fast as float32, with or without bf16 hardware, and the bound
is several times tighter than bf16 allows.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from hardneg.miners.search import kernels
from hardneg.miners.search.kernels import COLUMNS, LENGTH, ROWS
from hardneg.miners.search.vectors import TIE_BITS, Metric, Vectors


class Screen:
    """References, shuffled and rounded. It takes half the memory that they take in float32."""

    def __init__(self, queries: Vectors, references: Vectors, metric: Metric) -> None:
        self.references, self.euclidean = references, metric == "euclidean"
        self.query_centre, centre = queries.centre().numpy(), references.centre().numpy()
        # Shuffled, every prefix is a fair sample, from which the scan learns its thresholds.
        self.order = np.random.default_rng(0).permutation(len(references))
        pull = self.query_centre - centre if self.euclidean else self.query_centre
        self.panels, norms, biases, self.residual = _rounded(references, self.order, centre, pull, COLUMNS)
        if self.euclidean:
            biases -= norms**2 / 2
        self.offset = 0.0 if self.euclidean else float(np.linalg.norm(centre))
        # The scan's float32 works in units of the longest reference, so as not to overflow.
        self.unit = float(norms.max()) or 1.0
        self.scales = (norms / self.unit / LENGTH).astype(np.float32)
        self.biases = (biases / self.unit**2).clip(-1e30, 1e30).astype(np.float32)
        self.in_range = bool(np.abs(self.biases).max() < 1e29)
        self.biases[len(references) :] = np.nan  # padding passes no threshold

    @staticmethod
    def room(k: int) -> int:
        """How many candidates a query may hold. More near-ties than that defeat the screen."""
        return 3 * k + 256

    def candidates(self, queries: Vectors, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Which queries are proven, and their candidates' float64 scores and rising indices."""
        count, centre = len(queries), self.query_centre
        panels, norms, _, residual = _rounded(queries, np.arange(count), centre, centre, ROWS)
        scales = (norms / self.unit / LENGTH).clip(max=1e20).astype(np.float32)
        # Scores closer than this may tie in the final order, so the screen must not part them.
        ties = (norms + np.linalg.norm(centre)) * self.offset / self.unit**2 * 2.0 ** (TIE_BITS - 51)
        error = residual + self.residual
        slack = int(LENGTH * error + error**2) + 1024  # the last term covers the scan's own float32
        indices = np.empty((len(norms), self.room(k)), np.int32)
        counts, scores = np.empty(len(norms), np.int64), np.empty(indices.shape)
        left = queries.rows.numpy(), queries.factors.numpy()
        right = self.references.rows.numpy(), self.references.factors.numpy()

        def search(first: int, last: int) -> None:
            rows = slice(first * ROWS, last * ROWS)
            kernels.scan(
                *(panels[first:last], scales[rows], ties[rows], self.panels, self.scales, self.biases),
                *(self.order, slack, k, min(rows.stop, count) - rows.start, indices[rows], counts[rows]),
            )
            indices[rows, : counts[rows].max()].sort()
            kernels.rescore(*left, *right, rows.start, indices[rows], counts[rows], self.euclidean, scores[rows])

        _in_threads(search, len(panels), most=max(1, min(192, 100_000 // queries.width) // ROWS))
        proven = (counts[:count] >= k) & (scales[:count] < 1e19) & self.in_range
        used = np.s_[:count, : max(k, counts.max())]
        return (
            torch.from_numpy(proven),
            torch.from_numpy(scores[used]),
            torch.from_numpy(indices[used]).long(),
        )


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
