"""One side of a search, checked, and what its scores mean."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hardneg.miners.errors import InputError

Metric = Literal["cosine", "dot", "euclidean"]

BLOCK = 1 << 21  # elements in a temporary float64 tensor
TIE_BITS = 13  # float64 scores that differ only in this many last bits are ties
TIE = 2.0 ** (TIE_BITS - 51)  # more than the relative gap of any tie


@dataclass(frozen=True)
class Vectors:
    """Rows as the user gave them, never written to, and the factor that each is scaled by in a score.

    A query never finds a reference of its own group, nor one that scores above its ceiling.
    """

    rows: Tensor
    factors: Tensor
    lengths: Tensor  # once scaled
    groups: Tensor | None = None
    ceilings: Tensor | None = None

    @classmethod
    def checked(cls, rows: Tensor, name: str, metric: Metric, device: torch.device, first: int = 0) -> Vectors:
        """`rows` are from `as_matrix`, and `first` is the number of the first, for messages."""
        wide = rows.dtype in (torch.float64, torch.int64, torch.int32)
        rows = rows.to(device).to(torch.float64 if wide else torch.float32).contiguous()
        norms = rows.new_empty(len(rows), dtype=torch.float64)
        step = max(1, room_on(device) // 4 // rows.shape[1])
        buffer = norms.new_empty(min(step, len(rows)), rows.shape[1])
        for part, out in zip(rows.split(step), norms.split(step), strict=True):
            torch.linalg.vector_norm(buffer[: len(part)].copy_(part), dim=1, out=out)
        if not norms.isfinite().all():
            raise InputError(f"Row {first + int((~norms.isfinite()).nonzero()[0])} of {name} holds NaN or infinity.")
        factors = torch.where(norms > 0, 1 / norms, 0) if metric == "cosine" else torch.ones_like(norms)
        return cls(rows, factors, norms * factors)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | Tensor) -> Vectors:
        fields: list[Any] = [None if field is None else field[index] for field in vars(self).values()]
        return Vectors(*fields)

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def scaled(self) -> Tensor:
        return self.rows * self.factors[:, None]

    def centre(self) -> Tensor:
        """A point amid the scaled rows. It is a median, which a few huge rows do not drag away."""
        return self[:: max(1, len(self) // 101)].scaled().median(dim=0).values


class Shortlist(NamedTuple):
    """A screen's answer. Each `proven` query's k best are among its `indices`, which rise.

    `scores` are float64, and minus infinity in an empty place. `above` counts the references that were dropped
    for exceeding the ceiling. Those too close to call are still among the candidates.
    """

    proven: Tensor
    scores: Tensor
    indices: Tensor
    above: Tensor


def refuse_zero_vectors(vectors: Any, name: str, metric: Metric) -> None:
    """Raise `InputError`, naming the row, if the metric is the cosine and one of `vectors` is all zeros."""
    if metric != "cosine":
        return
    rows = as_matrix(vectors, name)
    suspects = (rows[:, 0] == 0).nonzero()[:, 0]
    for block in suspects.split(max(1, BLOCK // rows.shape[1])):
        if len(zeros := block[~rows[block].any(dim=1).bool()]):
            raise InputError(
                f"Row {int(zeros[0])} of {name} is all zeros, and so has no cosine. Remove it, or change the metric."
            )


def room_on(device: torch.device) -> int:
    return BLOCK * (32 if device.type == "cuda" else 1)


def score_pairs(queries: Vectors, i: Tensor, references: Vectors, j: Tensor, metric: Metric) -> Tensor:
    """The float64 scores of queries `i` [P] with their own references `j` [P, K]. -1 gets minus infinity."""
    scores = torch.empty(j.shape, dtype=torch.float64, device=j.device)
    step = max(1, room_on(j.device) // 8 // max(1, j.shape[1] * queries.width))
    for rows, columns, out in zip(i.split(step), j.split(step), scores.split(step), strict=True):
        left, right = queries.rows[rows, None].double(), references.rows[columns].double()
        if metric == "euclidean":
            out[:] = -right.sub_(left).norm(dim=2)
        else:
            out[:] = right.mul_(left).sum(2) * references.factors[columns] * queries.factors[rows, None]
    return scores.masked_fill_(j < 0, -torch.inf)


def sort_keys(scores: Tensor) -> Tensor:
    """Whole numbers that sort as float64 `scores` do, and whose last `TIE_BITS` bits are zero.

    Rounding those bits away lets scores that are equal in exact arithmetic tie, in whatever order
    their terms were added.
    """
    bits = scores.view(torch.int64)
    size = (bits & (2**63 - 1)).add_(1 << (TIE_BITS - 1)).bitwise_and_(-1 << TIE_BITS)
    return size.mul_((bits >> 63).bitwise_or_(1))


def as_matrix(given: Any, name: str) -> Tensor:
    """`given` as a tensor, without a copy if it can be helped."""
    if not isinstance(given, Tensor):
        try:
            array = np.asarray(given)
            with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which we only read
                given = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), "C"))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a matrix of numbers.") from error
    if given.is_complex():
        raise InputError(f"{name} must hold real numbers.")
    if given.ndim != 2 or given.shape[1] == 0:
        raise InputError(f"{name} must be a matrix with one vector per row, not {tuple(given.shape)}.")
    return given.detach()
