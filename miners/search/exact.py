"""`nearest` and `Index`: the checks, the choice of screens, and the final order."""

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

FEW = 48  # queries, for which rounding the references costs more than it saves
MANY = 1000  # queries, for which a second rounding, to bytes, pays
SMALL = 2e7  # work, below which float64 is as fast as any screen

_screen_compiler = CompileThreshold(worth=1.5e10)


class SearchResult(NamedTuple):
    """[Q, k] float64 scores and int64 indices, best first, and how many references exceed each query's ceiling.

    Where groups or a ceiling leave fewer than k, minus infinity and -1 fill the list.
    """

    scores: Tensor
    indices: Tensor
    above: Tensor


class Screen(Protocol):
    def at_once(self, k: int) -> int:
        """How many queries to pass in one call."""

    def candidates(self, queries: Vectors, k: int) -> Shortlist: ...


def nearest(queries: Any, references: Any, k: int, metric: Metric = "cosine", ceiling: Any = None) -> tuple[Any, Any]:
    """Find each query's `k` best references, exactly, without storing the matrix of scores.

    Args:
        queries: a [Q, D] tensor or array.
        references: an [N, D] tensor or array. It may be memory-mapped. If the queries are on a GPU and it is
            not, it is streamed through the GPU in parts that fit.
        k: how many to return. If N is smaller, N are returned.
        metric: `cosine`, `dot`, or `euclidean`, whose scores are negated distances.
        ceiling: the highest score to return, for all queries or for each. Minus infinity and -1 fill a short list.

    Returns:
        Scores (float32) and indices (int64), both [Q, min(k, N)], best first, ties by lower index. The
        order is that of float64 scores, to 12 digits. They are tensors if an input is one, else arrays.

    Raises:
        InputError: for NaN or infinity, a vector of zeros under the cosine, unequal widths, k below 1, or an
            unknown metric.

    >>> scores, indices = nearest([[1.0, 0.0]], [[0.0, 1.0], [3.0, 4.0], [2.0, 0.0]], k=2)
    >>> indices.tolist()
    [[2, 1]]
    """
    tensors = [side for side in (queries, references) if isinstance(side, Tensor)]
    device = next((side.device for side in tensors if side.is_cuda), None)
    scores, indices, _ = Index(references, metric, device=device).search(queries, k, ceiling)
    if tensors:
        return scores.to(tensors[0].device, torch.float32), indices.to(tensors[0].device)
    return scores.float().numpy(), indices.numpy()


class Index:
    """References that are checked and rounded once, for many exact searches. Do not change them meanwhile.

    Args:
        references, metric: as for `nearest`.
        groups: a whole number for each reference. A query never finds one of its own group.
        device: where to search. By default, where the references are.
        allow_zeros: whether a vector of zeros has cosine 0 with everything. Otherwise it is refused.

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
        self.rows, self.metric = as_matrix(references, "references"), metric
        self.allow_zeros = allow_zeros
        if not allow_zeros:
            refuse_zero_vectors(self.rows, "references", metric)
        self.device = torch.device(device or self.rows.device)
        self.groups = self._column(groups, len(self), "groups", torch.int32)
        self._step = max(1, _rows_that_fit(self.rows, self.device))
        self._whole = self._part(0) if self._step >= len(self) else None

    def __len__(self) -> int:
        return len(self.rows)

    def search(self, queries: Any, k: int, ceiling: Any = None, groups: Any = None) -> SearchResult:
        """As `nearest` does. `groups` are the queries'. The tensors are on the index's device."""
        left, k = self._queries(queries, k, ceiling, groups), int(k)
        if self._whole:
            return self._whole.search(left, min(k, len(self)))
        found = self._part(0).search(left, min(k, self._step))
        for start in range(self._step, len(self), self._step):
            more = self._part(start).search(left, min(k, self._step, len(self) - start))
            scores = torch.cat([found.scores, more.scores], 1)
            indices = torch.cat([found.indices, more.indices + start], 1)
            found = SearchResult(*best_first(scores, indices, k), found.above + more.above)
        return found

    def _queries(self, queries: Any, k: int, ceiling: Any, groups: Any) -> Vectors:
        if not hasattr(k, "__index__") or k < 1:
            raise InputError(f"k must be a whole number of at least 1, not {k!r}.")
        left = Vectors.checked(as_matrix(queries, "queries"), "queries", self.metric, self.device)
        if not self.allow_zeros:
            refuse_zero_vectors(left.rows, "queries", self.metric)
        if left.width != self.rows.shape[1]:
            raise InputError(f"Queries have {left.width} dimensions, but references have {self.rows.shape[1]}.")
        if groups is not None and self.groups is None:
            raise InputError("The queries have groups, but the index was made without any.")
        if (ceilings := self._column(ceiling, len(left), "ceiling", torch.float64)) is not None:
            if ceilings.isnan().any():
                raise InputError("A ceiling is NaN.")
            ceilings = ceilings * (1 + ceilings.sign() * TIE / 4)  # a tie with the ceiling is under it
        return replace(left, groups=self._column(groups, len(left), "groups", torch.int32), ceilings=ceilings)

    def _column(self, given: Any, size: int, name: str, dtype: torch.dtype) -> Tensor | None:
        if given is None:
            return None
        column = given.detach() if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
        if column.shape not in ((), (size,)):
            raise InputError(f"{name} needs one value, or one for each of {size} rows, not {tuple(column.shape)}.")
        if dtype == torch.int32 and (column != column.int()).any():
            raise InputError(f"{name} must be whole numbers of 32 bits.")
        return column.to(self.device, dtype).expand(size).contiguous()

    def _part(self, start: int) -> _Part:
        rows = slice(start, start + self._step)
        part = Vectors.checked(self.rows[rows], "references", self.metric, self.device, start)
        return _Part(replace(part, groups=None if self.groups is None else self.groups[rows]), self.metric)


class _Part:
    """References on the device. Each query goes through ever surer screens, until one proves its answer."""

    def __init__(self, references: Vectors, metric: Metric) -> None:
        self.references, self.metric = references, metric
        self._kept: Any = None  # the screen that took work to make
        self._bytes: Any = None
        self._asked = 0

    def search(self, queries: Vectors, k: int) -> SearchResult:
        pending = torch.arange(len(queries), device=queries.rows.device)
        shape = len(queries), k
        found = SearchResult(queries.factors.new_empty(shape), pending.new_empty(shape), torch.zeros_like(pending))
        for screen in self._screens(queries, k) if len(queries) and k else ():
            unproven, blocks = [], list(pending.split(screen.at_once(k)))
            while blocks:
                rows = blocks.pop()
                block = queries[rows]
                proven, scores, indices, above = screen.candidates(block, k)
                if block.ceilings is not None:
                    over = scores > block.ceilings[:, None]
                    scores, above = scores.masked_fill_(over, -torch.inf), above + over.sum(1)
                found.scores[rows], found.indices[rows] = best_first(scores, indices, k)
                found.above[rows] = above
                unproven.append(rows[~proven])
                if len(unproven) == 1 and 2 * len(unproven[0]) > len(rows):  # this screen does not suit the data
                    unproven, blocks = unproven + blocks, []
            if not len(pending := torch.cat(unproven)):
                break
        return found

    def _screens(self, queries: Vectors, k: int) -> Iterator[Screen]:
        references, self._asked = self.references, self._asked + len(queries)
        work = len(queries) * len(references) * (queries.width + 128)
        if 4 * k < len(references) and (work > SMALL or self._kept or self._bytes):
            if _on_gpu(references):
                self._kept = self._kept or _gpu_screen()(references, self._frame(queries))
                yield self._kept
            elif self._kept or (_screen_compiler.pays(work) and self._asked > FEW):
                yield from self._compiled(queries, k)
            else:
                yield TileScreen(references, self._frame(queries), centred=len(queries) > FEW)
        yield Float64Screen(references, self.metric)

    def _compiled(self, queries: Vectors, k: int) -> Iterator[Screen]:
        from hardneg.miners.search.integer_screens import Int8Screen, Int16Screen
        from hardneg.miners.search.kernels import BYTES

        if BYTES and _bytes_pay(self._asked, len(queries), self.references, k):
            self._bytes = self._bytes or Int8Screen(self.references, self._frame(queries))
            if self._bytes.suits(queries, k):
                yield self._bytes
        self._kept = self._kept or Int16Screen(self.references, self._frame(queries))
        yield self._kept
        yield from self._kept.roomier(k)

    def _frame(self, queries: Vectors) -> Centring:
        return Centring(queries.centre(), self.references.centre(), self.metric)


def best_first(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k best of each row. Ties keep their order."""
    order = sort_keys(scores).argsort(descending=True, stable=True)[:, :k]
    scores = scores.gather(1, order)
    return scores, indices.gather(1, order).masked_fill_(scores == -torch.inf, -1)


def _bytes_pay(asked: int, count: int, references: Vectors, k: int) -> bool:
    """They halve the products' time, but cost a rounding, a trial in each call, and more candidates to score."""
    return asked >= MANY and 4 * count >= MANY and len(references) * min(references.width, 256) > 25_000 * (k + 16)


def _on_gpu(references: Vectors) -> bool:
    return references.rows.is_cuda


def _gpu_screen() -> type[TileScreen]:
    if os.environ.get("HARDNEG_TRITON") == "1" and find_spec("triton"):
        from hardneg.miners.search.triton_screen import TritonScreen

        return TritonScreen
    return TileScreen


def _rows_that_fit(references: Tensor, device: torch.device) -> int:
    """A row is held as given and centred, and half of a GPU's free memory is left to the search and the model."""
    if device.type != "cuda":
        return len(references)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free // 2 // (references.shape[1] * (max(4, references.element_size()) + 4) + 64)
