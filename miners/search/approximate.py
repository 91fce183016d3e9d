"""Approximate search by faiss, for tables too large to search exactly on CPUs."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import numpy as np
import torch

from hardneg.miners.errors import refuse_unknown
from hardneg.miners.search.exact import Index, SearchResult, best_first
from hardneg.miners.search.vectors import BLOCK, Metric, Vectors, score_pairs

IndexKind = Literal["exact", "ivf", "hnsw"]

FEWEST = 2048  # references. Fewer are searched exactly
SAMPLE = 500  # queries, on which recall is measured
DEPTHS = (1, 8)  # times k, tried in turn while groups or a ceiling leave a query short


class Approximate(Index):
    """Scores are exact, but some of the best references may be missed, and `above` counts only those that were met.

    A query that faiss leaves short is searched exactly, so a list is short only if the references run out. The
    answer does not depend on the number of threads. `effort` scales how much of the index a query visits.
    """

    def __init__(
        self,
        references: Any,
        metric: Metric = "cosine",
        groups: Any = None,
        method: str = "ivf",
        effort: float = 1,
        allow_zeros: bool = False,
    ) -> None:
        import faiss

        refuse_unknown("method", method, ("ivf", "hnsw"))
        super().__init__(references, metric, groups, "cpu", allow_zeros)
        assert self._whole
        self.references, self.effort, self.method = self._whole.references, effort, method
        self.centre = self.references.centre() * (metric == "euclidean")
        kind = faiss.METRIC_L2 if metric == "euclidean" else faiss.METRIC_INNER_PRODUCT
        self.cells = max(1, min(int(2 * len(self) ** 0.5), len(self) // 40))
        self.faiss = faiss.index_factory(
            self.rows.shape[1], f"IVF{self.cells},SQ8" if method == "ivf" else "HNSW32", kind
        )
        threads = torch.get_num_threads()  # the two may share one OpenMP, and so this setting
        faiss.omp_set_num_threads(threads if method == "ivf" else 1)  # threads race to link a graph
        if method == "ivf":
            sample = torch.from_numpy(np.random.default_rng(0).permutation(len(self))[: 40 * self.cells])
            faiss.extract_index_ivf(self.faiss).cp.min_points_per_centroid = 1  # or faiss prints a warning
            self.faiss.train(self._floats(self.references[sample]))
        for start in range(0, len(self), 16_384):
            self.faiss.add(self._floats(self.references[start : start + 16_384]))
        faiss.omp_set_num_threads(threads)

    def search(self, queries: Any, k: int, ceiling: Any = None, groups: Any = None) -> SearchResult:
        left, k = self._queries(queries, k, ceiling, groups), min(int(k), len(self))
        pending = torch.arange(len(left))
        found = SearchResult(
            left.factors.new_empty(len(left), k), pending.new_empty(len(left), k), torch.zeros_like(pending)
        )
        for depth in (times * (k + 16) for times in DEPTHS):
            if len(pending) and 8 * depth < len(self):
                for rows in pending.split(max(1, BLOCK // depth)):
                    found.scores[rows], found.indices[rows], found.above[rows] = self._guess(left[rows], k, depth)
                pending = pending[found.indices[pending, -1] < 0]
        assert self._whole
        found.scores[pending], found.indices[pending], found.above[pending] = self._whole.search(left[pending], k)
        return found

    def _guess(self, queries: Vectors, k: int, depth: int) -> SearchResult:
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        if self.method == "ivf":
            probes = max(self.cells**0.5 / 2, 4 * depth * self.cells / len(self))
            name, value = "nprobe", min(self.cells, int(self.effort * probes) + 1)
        else:
            name, value = "efSearch", max(depth, int(self.effort * max(96, 2 * depth)))
        faiss.ParameterSpace().set_index_parameter(self.faiss, name, value)
        indices = torch.from_numpy(self.faiss.search(self._floats(queries), depth)[1]).sort().values
        if queries.groups is not None and self.groups is not None:
            indices.masked_fill_(queries.groups[:, None] == self.groups[indices], -1)
        scores = score_pairs(queries, torch.arange(len(queries)), self.references, indices, self.metric)
        over = scores > (torch.inf if queries.ceilings is None else queries.ceilings[:, None])
        return SearchResult(*best_first(scores.masked_fill_(over, -torch.inf), indices, k), over.sum(1))

    def _floats(self, vectors: Vectors) -> np.ndarray:
        return (vectors.scaled() - self.centre).float().numpy()


def build_index(references: Any, metric: Metric, groups: Any, method: IndexKind, device: Any = None) -> Index:
    """The miners' index. It allows vectors of zeros, which a model in training may give for a while."""
    refuse_unknown("index", method, get_args(IndexKind))
    if method == "exact" or len(references) < FEWEST:
        return Index(references, metric, groups, device, allow_zeros=True)
    return Approximate(references, metric, groups, method, allow_zeros=True)


def sampled_recall(count: int, search: Callable[[np.ndarray], Iterable[np.ndarray]], rng: np.random.Generator) -> float:
    """On a sample of `count` queries, for which `search` gives the approximate lists and then the exact ones."""
    return recall(*search(np.sort(rng.permutation(count)[:SAMPLE])))


def recall(found: np.ndarray, exact: np.ndarray) -> float:
    """The share of the exact lists' entries that the found ones hold. -1 is no entry."""
    hits = sum(np.isin(theirs[theirs >= 0], ours).sum() for ours, theirs in zip(found, exact, strict=True))
    return float(hits / total) if (total := (exact >= 0).sum()) else 1.0
