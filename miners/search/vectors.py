"""The checked vectors of a search, their float64 scores, and the rule for ties."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hardneg.miners.errors import InputError

Metric = Literal["cosine", "dot", "euclidean"]

BLOCK = 1 << 21  # elements in a temporary float64 tensor on a CPU
GPU_BLOCK = 32 * BLOCK
TIE_BITS = 13  # float64 scores that differ only in this many last bits are ties
TIE = 2.0 ** (TIE_BITS - 51)  # more than the relative gap of any tie
CENTRE_SAMPLE = 101  # about this many rows, evenly spaced, decide a centre
SIGN_BIT = 63  # of a float64


@dataclass(frozen=True)
class Vectors:
    """The queries or the references of a search, checked and on its device.

    Attributes:
        rows: [N, D] float32 or float64. They may share memory with the user's vectors, so they are never written to.
        factors: [N] float64, by which each row is scaled in a score. Under the cosine it is one over the row's norm,
            or 0 for a row of zeros. Under the other metrics it is 1.
        lengths: [N] float64 norms of the scaled rows.
        groups: [N] int32, if there are groups. A query never finds a reference of its own group.
        ceilings: [N] float64, if these are queries with ceilings. A query never finds a reference that scores higher.
    """

    rows: Tensor
    factors: Tensor
    lengths: Tensor
    groups: Tensor | None = None
    ceilings: Tensor | None = None

    @classmethod
    def checked(cls, rows: Tensor, name: str, metric: Metric, device: torch.device, first: int = 0) -> Vectors:
        """Move a matrix to the device, measure its rows, and check that they are finite.

        Args:
            rows: An [N, D] result of `as_matrix`.
            name: What to call the matrix in an error.
            metric: The metric, which decides the factors.
            device: Where the search runs.
            first: The number of the first row in an error, if the matrix is part of a larger one.

        Raises:
            InputError: If a row holds NaN or infinity.
        """
        needs_float64 = rows.dtype in (torch.float64, torch.int64, torch.int32)
        rows = rows.to(device).to(torch.float64 if needs_float64 else torch.float32).contiguous()
        norms = _float64_norms(rows)
        if not norms.isfinite().all():
            bad_row = first + int((~norms.isfinite()).nonzero()[0])
            raise InputError(f"Row {bad_row} of {name} holds NaN or infinity.")
        factors = torch.where(norms > 0, 1 / norms, 0) if metric == "cosine" else torch.ones_like(norms)
        return cls(rows, factors, norms * factors)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | Tensor) -> Vectors:
        groups = None if self.groups is None else self.groups[index]
        ceilings = None if self.ceilings is None else self.ceilings[index]
        return Vectors(self.rows[index], self.factors[index], self.lengths[index], groups, ceilings)

    @property
    def width(self) -> int:
        """The number of dimensions, D."""
        return self.rows.shape[1]

    def scaled(self) -> Tensor:
        """Return a new [N, D] float64 tensor of the rows times their factors."""
        return self.rows * self.factors[:, None]

    def centre(self) -> Tensor:
        """Return a [D] point amid the scaled rows. It is a sample's median, which a few huge rows do not drag away."""
        stride = max(1, len(self) // CENTRE_SAMPLE)
        return self[::stride].scaled().median(dim=0).values


class Shortlist(NamedTuple):
    """A screen's answer: up to C candidates for each of Q queries.

    Attributes:
        proven: A [Q] mask of the queries whose k best references are surely among their candidates.
        scores: [Q, C] float64 scores of the candidates. Minus infinity marks an empty slot.
        indices: [Q, C] rows of the references. They ascend, so that a stable sort gives a tie to the lower index.
        above: [Q] how many references were dropped for exceeding the ceiling. Those that were too close to call are
            still among the candidates.
    """

    proven: Tensor
    scores: Tensor
    indices: Tensor
    above: Tensor


def refuse_zero_vectors(vectors: Any, name: str, metric: Metric) -> None:
    """Check that every vector has a direction, if the metric is the cosine.

    Args:
        vectors: An [N, D] tensor or array.
        name: What to call it in an error.
        metric: Under any other than `cosine`, nothing is checked.

    Raises:
        InputError: If a row is all zeros. The message names the row.
    """
    if metric != "cosine":
        return
    rows = as_matrix(vectors, name)
    suspects = (rows[:, 0] == 0).nonzero()[:, 0]  # one column rules out most rows, and is quick to read
    for block in suspects.split(max(1, BLOCK // rows.shape[1])):
        zeros = block[~rows[block].any(dim=1).bool()]
        if len(zeros):
            raise InputError(
                f"Row {int(zeros[0])} of {name} is all zeros, and so has no cosine. Remove it, or change the metric."
            )


def block_size_on(device: torch.device) -> int:
    """Return how many elements a temporary tensor may have on `device`."""
    return GPU_BLOCK if device.type == "cuda" else BLOCK


def score_pairs(queries: Vectors, i: Tensor, references: Vectors, j: Tensor, metric: Metric) -> Tensor:
    """Score some queries, each with references of its own, in float64.

    Args:
        queries: The queries that `i` indexes.
        i: [P] rows of the queries.
        references: The references that `j` indexes.
        j: [P, K] rows of the references, for each of those queries. -1 marks an empty slot.
        metric: `cosine`, `dot` or `euclidean`.

    Returns:
        [P, K] scores, with minus infinity in the empty slots.
    """
    scores = torch.empty(j.shape, dtype=torch.float64, device=j.device)
    elements_per_query = max(1, j.shape[1] * queries.width)
    step = max(1, block_size_on(j.device) // 8 // elements_per_query)
    for rows, columns, out in zip(i.split(step), j.split(step), scores.split(step), strict=True):
        query_rows = queries.rows[rows, None].double()
        reference_rows = references.rows[columns].double()
        if metric == "euclidean":
            out[:] = -reference_rows.sub_(query_rows).norm(dim=2)
        else:
            products = reference_rows.mul_(query_rows).sum(2)
            out[:] = products * references.factors[columns] * queries.factors[rows, None]
    return scores.masked_fill_(j < 0, -torch.inf)


def sort_keys(scores: Tensor) -> Tensor:
    """Return int64 keys that sort as the float64 `scores` do, and whose last `TIE_BITS` bits are zero.

    Rounding those bits away lets scores that are equal in exact arithmetic tie, in whatever order
    their terms were added.
    """
    bits = scores.view(torch.int64)
    magnitudes = bits & (2**SIGN_BIT - 1)
    magnitudes.add_(1 << (TIE_BITS - 1))  # so that clearing the last bits rounds to the nearest
    magnitudes.bitwise_and_(-1 << TIE_BITS)
    signs = (bits >> SIGN_BIT).bitwise_or_(1)  # -1 or 1
    return magnitudes.mul_(signs)


def as_matrix(given: Any, name: str) -> Tensor:
    """Return a tensor, an array or nested lists as an [N, D] tensor without gradients. It copies only if it must.

    Args:
        given: One vector for each row.
        name: What to call it in an error.

    Raises:
        InputError: If it is not a matrix of real numbers with at least one column.
    """
    if not isinstance(given, Tensor):
        try:
            array = np.asarray(given)
            native_dtype = array.dtype.newbyteorder("=")
            with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which we only read
                given = torch.from_numpy(np.require(array, native_dtype, "C"))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a matrix of numbers.") from error
    if given.is_complex():
        raise InputError(f"{name} must hold real numbers.")
    if given.ndim != 2 or given.shape[1] == 0:
        raise InputError(f"{name} must be a matrix with one vector per row, not {tuple(given.shape)}.")
    return given.detach()


def _float64_norms(rows: Tensor) -> Tensor:
    """Return the rows' norms, without making a float64 copy of all the rows."""
    norms = rows.new_empty(len(rows), dtype=torch.float64)
    step = max(1, block_size_on(rows.device) // 4 // rows.shape[1])
    buffer = norms.new_empty(min(step, len(rows)), rows.shape[1])
    for part, out in zip(rows.split(step), norms.split(step), strict=True):
        torch.linalg.vector_norm(buffer[: len(part)].copy_(part), dim=1, out=out)
    return norms
