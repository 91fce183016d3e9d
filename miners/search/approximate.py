"""Approximate search by faiss, for tables too large to search exactly on CPUs."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import numpy as np
import torch

from hardneg.miners.errors import refuse_unknown
from hardneg.miners.search.exact import Index, SearchResult, best_first
from hardneg.miners.search.vectors import BLOCK, Metric, Vectors, score_pairs

logger = logging.getLogger(__name__)

IndexKind = Literal["exact", "ivf", "hnsw"]

MIN_REFERENCES = 2048  # `build_index` searches fewer than this exactly
SAMPLE = 500  # queries, on which recall is measured
SPARE_CANDIDATES = 16  # faiss is asked for this many beyond k
DEPTH_FACTORS = (1, 8)  # multiply that number, in turn, while groups or a ceiling leave a query short
MIN_REFERENCES_PER_CANDIDATE = 8  # a search that wants a larger share of the references is done exactly
ROWS_PER_CELL = 40  # an IVF index is trained on this many rows for each cell
ROWS_PER_ADD = 16_384  # limits the temporary copy that is made while the index is filled
MIN_HNSW_BEAM = 96  # faiss's efSearch, at an effort of 1


class Approximate(Index):
    """An index that finds candidates with faiss, and scores them in float64.

    The scores are exact, but some of the best references may be missed, and `SearchResult.above` counts only the
    references that faiss returned. A query that faiss leaves short is searched exactly, so a list is short only if
    the references run out. The answer does not depend on the number of threads.

    Args:
        references: An [N, D] tensor or array.
        metric: `cosine`, `dot` or `euclidean`.
        groups: [N] integers. A query never finds a reference of its own group.
        method: `ivf` for an inverted file, or `hnsw` for a graph.
        effort: Scales how much of the index a query visits. More effort finds more, and takes longer.
        allow_zeros: Whether a vector of zeros has cosine 0 with everything. Otherwise it is refused.

    Raises:
        InputError: For an unknown method, and for whatever `Index` refuses.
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
        refuse_unknown("method", method, ("ivf", "hnsw"))
        super().__init__(references, metric, groups, "cpu", allow_zeros)
        assert self._only_shard is not None  # references on a CPU are never split
        self._exact = self._only_shard
        self.references = self._exact.references
        self.effort = effort
        self.method = method
        self.centre = self.references.centre()
        if metric != "euclidean":  # only distances are unchanged by a shift
            self.centre = torch.zeros_like(self.centre)
        self.cell_count = max(1, min(int(2 * len(self) ** 0.5), len(self) // ROWS_PER_CELL))
        self.faiss_index = self._build_faiss_index()

    def search(self, queries: Any, k: int, ceiling: Any = None, groups: Any = None) -> SearchResult:
        """Find most of each query's `k` best references.

        Args:
            queries: A [Q, D] tensor or array.
            k: How many references to return for each query, at most.
            ceiling: The highest score to return, for all queries or for each.
            groups: The group to leave out, for all queries or for each.

        Returns:
            The result, on the CPU.

        Raises:
            InputError: For whatever `Index.search` refuses.
        """
        vectors = self._checked_queries(queries, k, ceiling, groups)
        k = min(int(k), len(self))
        result = SearchResult.empty(vectors, k)
        pending = torch.arange(len(vectors))
        for factor in DEPTH_FACTORS:
            depth = factor * (k + SPARE_CANDIDATES)
            if len(pending) and MIN_REFERENCES_PER_CANDIDATE * depth < len(self):
                for rows in pending.split(max(1, BLOCK // depth)):
                    result.set_rows(rows, self._search_faiss(vectors[rows], k, depth))
                is_short = result.indices[pending, -1] < 0
                pending = pending[is_short]
        result.set_rows(pending, self._exact.search(vectors[pending], k))
        return result

    def _build_faiss_index(self) -> Any:
        import faiss

        logger.info("Building an %s index of %d references.", self.method.upper(), len(self))
        is_ivf = self.method == "ivf"
        description = f"IVF{self.cell_count},SQ8" if is_ivf else "HNSW32"
        faiss_metric = faiss.METRIC_L2 if self.metric == "euclidean" else faiss.METRIC_INNER_PRODUCT
        index = faiss.index_factory(self.references.width, description, faiss_metric)
        threads = torch.get_num_threads()  # torch and faiss may share one OpenMP, and so this setting
        faiss.omp_set_num_threads(threads if is_ivf else 1)  # threads race to link a graph
        if is_ivf:
            shuffled = np.random.default_rng(0).permutation(len(self))
            sample = torch.from_numpy(shuffled[: ROWS_PER_CELL * self.cell_count])
            faiss.extract_index_ivf(index).cp.min_points_per_centroid = 1  # or faiss prints a warning
            index.train(self._faiss_rows(self.references[sample]))
        for start in range(0, len(self), ROWS_PER_ADD):
            index.add(self._faiss_rows(self.references[start : start + ROWS_PER_ADD]))
        faiss.omp_set_num_threads(threads)
        return index

    def _search_faiss(self, queries: Vectors, k: int, depth: int) -> SearchResult:
        """Ask faiss for `depth` candidates a query, and return the best `k` that the groups and ceilings allow."""
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        name, value = self._search_parameter(depth)
        faiss.ParameterSpace().set_index_parameter(self.faiss_index, name, value)
        _, found = self.faiss_index.search(self._faiss_rows(queries), depth)
        indices = torch.from_numpy(found).sort().values  # so that ties go to the lower index
        if queries.groups is not None and self.groups is not None:
            indices.masked_fill_(queries.groups[:, None] == self.groups[indices], -1)
        scores = score_pairs(queries, torch.arange(len(queries)), self.references, indices, self.metric)
        ceilings = torch.inf if queries.ceilings is None else queries.ceilings[:, None]
        is_above = scores > ceilings
        scores, indices = best_first(scores.masked_fill_(is_above, -torch.inf), indices, k)
        return SearchResult(scores, indices, is_above.sum(1))

    def _search_parameter(self, depth: int) -> tuple[str, int]:
        """Return the name and value of the faiss setting that says how much of the index a query visits."""
        if self.method == "ivf":
            cells_for_depth = 4 * depth * self.cell_count / len(self)  # these hold four times the candidates wanted
            probes = max(self.cell_count**0.5 / 2, cells_for_depth)
            return "nprobe", min(self.cell_count, int(self.effort * probes) + 1)
        return "efSearch", max(depth, int(self.effort * max(MIN_HNSW_BEAM, 2 * depth)))

    def _faiss_rows(self, vectors: Vectors) -> np.ndarray:
        return (vectors.scaled() - self.centre).float().numpy()


def build_index(references: Any, metric: Metric, groups: Any, method: IndexKind, device: Any = None) -> Index:
    """Return the index that the miners search.

    It allows vectors of zeros, which a model in training may give for a while.

    Args:
        references: An [N, D] tensor or array.
        metric: `cosine`, `dot` or `euclidean`.
        groups: [N] integers, or None. A query never finds a reference of its own group.
        method: `exact`, `ivf` or `hnsw`. Fewer than `MIN_REFERENCES` are always searched exactly.
        device: Where an exact index searches. By default, where the references are.

    Raises:
        InputError: For an unknown method, and for whatever `Index` refuses.
    """
    refuse_unknown("index", method, get_args(IndexKind))
    if method != "exact":
        if len(references) >= MIN_REFERENCES:
            return Approximate(references, metric, groups, method, allow_zeros=True)
        logger.info("Searching exactly, since %d references are too few for %s.", len(references), method.upper())
    return Index(references, metric, groups, device, allow_zeros=True)


def sampled_recall(count: int, search: Callable[[np.ndarray], Iterable[np.ndarray]], rng: np.random.Generator) -> float:
    """Estimate the recall of an approximate search, on up to `SAMPLE` random queries.

    Args:
        count: How many queries there are to sample from.
        search: Takes the numbers of S queries, and returns their approximate lists and their exact lists, each [S, k].
        rng: Draws the sample.
    """
    sample = np.sort(rng.permutation(count)[:SAMPLE])
    found, exact = search(sample)
    return recall(found, exact)


def recall(found: np.ndarray, exact: np.ndarray) -> float:
    """Return the share of the exact neighbours that were found, or 1 if there are none.

    Args:
        found: [Q, k] indices from an approximate search.
        exact: [Q, k] indices from an exact search. -1 marks an empty slot.
    """
    hits = 0
    for found_row, exact_row in zip(found, exact, strict=True):
        hits += int(np.isin(exact_row[exact_row >= 0], found_row).sum())
    total = (exact >= 0).sum()
    return float(hits / total) if total else 1.0
