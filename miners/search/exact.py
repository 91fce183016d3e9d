"""Exact search: the checks of the inputs, the choice of screens, and the final order.

The package's docstring explains the method and its terms.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol, get_args

import numpy as np
import torch
from torch import Tensor

from hardneg.miners.compilation import CompileThreshold
from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.search.centring import Centring
from hardneg.miners.search.float64_screen import Float64Screen
from hardneg.miners.search.tile_screen import TileScreen
from hardneg.miners.search.vectors import TIE, Metric, Shortlist, Vectors, as_matrix, refuse_zero_vectors, sort_keys

logger = logging.getLogger(__name__)

FEW = 48  # up to this many queries, centring or rounding the references costs more than it saves
MANY = 1000  # from this many queries on, a second rounding of the references, to bytes, pays
SMALL = 2e7  # up to this much work, in multiplications, float64 is as fast as any screen
PAIR_OVERHEAD = 128  # the work on a pair beside its dot product, in multiplications
ROW_OVERHEAD = 64  # bytes that a reference takes on a GPU beside its vector

_screen_compiler = CompileThreshold(worth=1.5e10)


class SearchResult(NamedTuple):
    """Each query's best references, best first.

    Where groups or a ceiling leave fewer than k, scores of minus infinity and indices of -1 fill the list.

    Attributes:
        scores: [Q, k] float64.
        indices: [Q, k] int64 rows of the references.
        above: [Q] how many references were left out because they exceed the query's ceiling.
    """

    scores: Tensor
    indices: Tensor
    above: Tensor

    @classmethod
    def empty(cls, queries: Vectors, k: int) -> SearchResult:
        """Return a result for `queries`, on their device, whose `k` columns are yet to be filled by `set_rows`."""
        scores = queries.factors.new_empty(len(queries), k)
        indices = scores.new_empty(len(queries), k, dtype=torch.int64)
        return cls(scores, indices, indices.new_zeros(len(queries)))

    def set_rows(self, rows: Tensor, part: SearchResult) -> None:
        """Store `part` as the result of the queries numbered `rows`."""
        self.scores[rows] = part.scores
        self.indices[rows] = part.indices
        self.above[rows] = part.above


class Screen(Protocol):
    """One way to screen, rescore and prove. It is made for one set of references."""

    def at_once(self, k: int) -> int:
        """Return how many queries to pass to one call of `candidates`, if each wants `k` references."""

    def candidates(self, queries: Vectors, k: int) -> Shortlist:
        """Return scored candidates for the `k` best references of each query, and which queries are proven."""


def nearest(queries: Any, references: Any, k: int, metric: Metric = "cosine", ceiling: Any = None) -> tuple[Any, Any]:
    """Find each query's `k` best references, exactly, without storing the matrix of scores.

    Args:
        queries: A [Q, D] tensor or array.
        references: An [N, D] tensor or array. It may be memory-mapped. If the queries are on a GPU and it is
            not, it is streamed through the GPU in parts that fit.
        k: How many to return. If N is smaller, N are returned.
        metric: `cosine`, `dot`, or `euclidean`, whose scores are negated distances.
        ceiling: The highest score to return, for all queries or for each. Minus infinity and -1 fill a short list.

    Returns:
        Scores (float32) and indices (int64), both [Q, min(k, N)], best first, ties by lower index. The
        order is that of float64 scores, to 12 digits. They are tensors if an input is one, else arrays.

    Raises:
        InputError: For NaN or infinity, a vector of zeros under the cosine, unequal widths, k below 1, or an
            unknown metric.

    >>> scores, indices = nearest([[1.0, 0.0]], [[0.0, 1.0], [3.0, 4.0], [2.0, 0.0]], k=2)
    >>> indices.tolist()
    [[2, 1]]
    """
    tensors = [side for side in (queries, references) if isinstance(side, Tensor)]
    gpu = next((side.device for side in tensors if side.is_cuda), None)
    scores, indices, _ = Index(references, metric, device=gpu).search(queries, k, ceiling)
    if tensors:
        return scores.to(tensors[0].device, torch.float32), indices.to(tensors[0].device)
    return scores.float().numpy(), indices.numpy()


class Index:
    """References that are checked and rounded once, for many exact searches. Do not change them meanwhile.

    Args:
        references: An [N, D] tensor or array, as for `nearest`.
        metric: `cosine`, `dot` or `euclidean`.
        groups: [N] integers. A query never finds a reference of its own group.
        device: Where to search. By default, where the references are.
        allow_zeros: Whether a vector of zeros has cosine 0 with everything. Otherwise it is refused.

    Raises:
        InputError: For NaN or infinity, a refused vector of zeros, groups of the wrong shape, or an unknown metric.

    >>> index = Index([[0.0], [1.0], [3.0], [7.0]], "euclidean", groups=[0, 1, 1, 2])
    >>> index.search([[1.0]], k=2, groups=[1]).indices.tolist()
    [[0, 3]]
    """

    def __init__(
        self,
        references: Any,
        metric: Metric = "cosine",
        groups: Any = None,
        device: torch.device | str | None = None,
        allow_zeros: bool = False,
    ) -> None:
        refuse_unknown("metric", metric, get_args(Metric))
        self.rows = as_matrix(references, "references")
        self.metric = metric
        self.allow_zeros = allow_zeros
        if not allow_zeros:
            refuse_zero_vectors(self.rows, "references", metric)
        self.device = torch.device(device or self.rows.device)
        self.groups = self._one_per_row(groups, len(self), "groups", torch.int32)
        self._shard_size = max(1, _rows_that_fit(self.rows, self.device))
        self._only_shard: _Shard | None = None  # references that all fit on the device stay there between searches
        if self._shard_size >= len(self):
            self._only_shard = self._load_shard(0)
        else:
            logger.info("Streaming %d references through %s, %d at a time.", len(self), self.device, self._shard_size)

    def __len__(self) -> int:
        return len(self.rows)

    def search(self, queries: Any, k: int, ceiling: Any = None, groups: Any = None) -> SearchResult:
        """Find each query's `k` best references, in the same order as `nearest`.

        Args:
            queries: A [Q, D] tensor or array.
            k: How many to return. If there are fewer references, that many are returned.
            ceiling: The highest score to return, for all queries or for each.
            groups: The group to leave out, for all queries or for each.

        Returns:
            The result, on the index's device.

        Raises:
            InputError: For what `nearest` refuses, a ceiling that is NaN, a ceiling or groups of the wrong shape, or
                groups where the index has none.
        """
        vectors = self._checked_queries(queries, k, ceiling, groups)
        k = int(k)
        if self._only_shard is not None:
            return self._only_shard.search(vectors, min(k, len(self)))
        result = self._load_shard(0).search(vectors, min(k, self._shard_size))
        for start in range(self._shard_size, len(self), self._shard_size):
            more = self._load_shard(start).search(vectors, min(k, self._shard_size, len(self) - start))
            scores = torch.cat([result.scores, more.scores], 1)
            indices = torch.cat([result.indices, more.indices + start], 1)
            scores, indices = best_first(scores, indices, k)
            result = SearchResult(scores, indices, result.above + more.above)
        return result

    def _checked_queries(self, queries: Any, k: int, ceiling: Any, groups: Any) -> Vectors:
        """Check the arguments of `search`, and return the queries on the device, with their ceilings and groups."""
        if not hasattr(k, "__index__") or k < 1:
            raise InputError(f"k must be a whole number of at least 1, not {k!r}.")
        vectors = Vectors.checked(as_matrix(queries, "queries"), "queries", self.metric, self.device)
        if not self.allow_zeros:
            refuse_zero_vectors(vectors.rows, "queries", self.metric)
        if vectors.width != self.rows.shape[1]:
            raise InputError(f"Queries have {vectors.width} dimensions, but references have {self.rows.shape[1]}.")
        if groups is not None and self.groups is None:
            raise InputError("The queries have groups, but the index was made without any.")
        ceilings = self._one_per_row(ceiling, len(vectors), "ceiling", torch.float64)
        if ceilings is not None:
            if ceilings.isnan().any():
                raise InputError("A ceiling is NaN.")
            ceilings = ceilings * (1 + ceilings.sign() * TIE / 4)  # a tie with the ceiling is under it
        query_groups = self._one_per_row(groups, len(vectors), "groups", torch.int32)
        return replace(vectors, groups=query_groups, ceilings=ceilings)

    def _one_per_row(self, given: Any, size: int, name: str, dtype: torch.dtype) -> Tensor | None:
        """Turn one value, or `size` values, into a [size] tensor on the device."""
        if given is None:
            return None
        values = given.detach() if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
        if values.shape not in ((), (size,)):
            raise InputError(f"{name} needs one value, or one for each of {size} rows, not {tuple(values.shape)}.")
        if dtype == torch.int32 and (values != values.int()).any():
            raise InputError(f"{name} must be whole numbers of 32 bits.")
        return values.to(self.device, dtype).expand(size).contiguous()

    def _load_shard(self, start: int) -> _Shard:
        rows = slice(start, start + self._shard_size)
        references = Vectors.checked(self.rows[rows], "references", self.metric, self.device, start)
        groups = None if self.groups is None else self.groups[rows]
        return _Shard(replace(references, groups=groups), self.metric)


class _Shard:
    """References that fit on the device together, and the screens that were made for them."""

    def __init__(self, references: Vectors, metric: Metric) -> None:
        self.references = references
        self.metric = metric
        # These two take work to make, so they are kept between searches.
        self._main_screen: Any = None  # a GPU's screen, or a CPU's of 16 bits
        self._int8_screen: Any = None
        self._queries_so_far = 0

    def search(self, queries: Vectors, k: int) -> SearchResult:
        """Pass each query through ever more precise screens, until one proves its answer."""
        result = SearchResult.empty(queries, k)
        if not len(queries) or not k:
            return result
        pending = torch.arange(len(queries), device=queries.rows.device)
        for screen in self._screens(queries, k):
            pending = _apply_screen(screen, queries, pending, k, result)
            if not len(pending):
                break
        return result

    def _screens(self, queries: Vectors, k: int) -> Iterator[Screen]:
        """Yield the screens that suit this search, the fastest first. None is made before it is needed."""
        references = self.references
        self._queries_so_far += len(queries)
        work = len(queries) * len(references) * (queries.width + PAIR_OVERHEAD)
        drops_most = 4 * k < len(references)
        has_screen = self._main_screen is not None or self._int8_screen is not None
        if drops_most and (work > SMALL or has_screen):
            if _on_gpu(references):
                if self._main_screen is None:
                    self._main_screen = _gpu_screen()(references, self._centring(queries))
                yield self._main_screen
            elif self._main_screen is not None or (_screen_compiler.pays(work) and self._queries_so_far > FEW):
                yield from self._integer_screens(queries, k)
            else:
                yield TileScreen(references, self._centring(queries), centred=len(queries) > FEW)
        yield Float64Screen(references, self.metric)

    def _integer_screens(self, queries: Vectors, k: int) -> Iterator[Screen]:
        # These load numba, for which a small search should not wait.
        from hardneg.miners.search.integer_screens import Int8Screen, Int16Screen
        from hardneg.miners.search.kernels import BYTES

        if BYTES and _bytes_pay(self._queries_so_far, len(queries), self.references, k):
            if self._int8_screen is None:
                self._int8_screen = Int8Screen(self.references, self._centring(queries))
            if self._int8_screen.suits(queries, k):
                yield self._int8_screen
        if self._main_screen is None:
            self._main_screen = Int16Screen(self.references, self._centring(queries))
        yield self._main_screen
        larger_screen = self._main_screen.with_more_capacity(k)
        if larger_screen is not None:
            yield larger_screen

    def _centring(self, queries: Vectors) -> Centring:
        return Centring(queries.centre(), self.references.centre(), self.metric)


def best_first(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Sort each query's candidates by score, and keep the best `k`. Ties keep their order.

    Args:
        scores: [Q, C] float64 scores. Minus infinity marks an empty slot.
        indices: [Q, C] references that have those scores.
        k: How many to keep.

    Returns:
        Scores and indices, both [Q, min(k, C)]. An empty slot has the index -1.
    """
    order = sort_keys(scores).argsort(descending=True, stable=True)[:, :k]
    scores = scores.gather(1, order)
    return scores, indices.gather(1, order).masked_fill_(scores == -torch.inf, -1)


def _apply_screen(screen: Screen, queries: Vectors, pending: Tensor, k: int, result: SearchResult) -> Tensor:
    """Write the screen's answers to the `pending` queries into `result`, and return those that it did not prove."""
    unproven: list[Tensor] = []
    blocks = list(pending.split(screen.at_once(k)))
    while blocks:
        rows = blocks.pop()
        block = queries[rows]
        proven, scores, indices, above = screen.candidates(block, k)
        if block.ceilings is not None:  # the screen keeps what it cannot tell from the ceiling
            is_above = scores > block.ceilings[:, None]
            scores.masked_fill_(is_above, -torch.inf)
            above = above + is_above.sum(1)
        scores, indices = best_first(scores, indices, k)
        result.set_rows(rows, SearchResult(scores, indices, above))
        unproven.append(rows[~proven])
        is_first_block = len(unproven) == 1
        if is_first_block and 2 * len(unproven[0]) > len(rows):  # this screen does not suit the data
            return torch.cat(unproven + blocks)
    return torch.cat(unproven)


def _bytes_pay(queries_so_far: int, query_count: int, references: Vectors, k: int) -> bool:
    """Return whether a search is large enough for the 8-bit screen.

    Bytes halve the products' time, but cost a rounding, a trial in each call, and more candidates to score.
    """
    enough_queries = queries_so_far >= MANY and 4 * query_count >= MANY
    saving_on_products = len(references) * min(references.width, 256)
    cost_of_candidates = 25_000 * (k + 16)
    return enough_queries and saving_on_products > cost_of_candidates


def _on_gpu(references: Vectors) -> bool:
    return references.rows.is_cuda


def _gpu_screen() -> type[TileScreen]:
    if os.environ.get("HARDNEG_TRITON") == "1" and find_spec("triton"):
        from hardneg.miners.search.triton_screen import TritonScreen

        return TritonScreen
    return TileScreen


def _rows_that_fit(references: Tensor, device: torch.device) -> int:
    """Return how many references the device can hold at once."""
    if device.type != "cuda":
        return len(references)
    unused_cache = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + unused_cache
    float32_size = torch.float32.itemsize
    entry_size = max(float32_size, references.element_size()) + float32_size  # a row is held as given, and centred
    row_size = references.shape[1] * entry_size + ROW_OVERHEAD
    return free // 2 // row_size  # the other half is left to the search and the model
