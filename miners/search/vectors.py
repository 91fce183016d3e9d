"""One side of a search, checked, and what its scores mean."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from hardneg.miners.errors import InputError

Metric = Literal["cosine", "dot", "euclidean"]

BLOCK = 1 << 21  # elements in a temporary float64 tensor
TIE_BITS = 13  # float64 scores that differ only in this many last bits are ties


@dataclass(frozen=True)
class Vectors:
    """Rows as the user gave them, never written to, and the factor that each is scaled by in a score."""

    rows: Tensor
    factors: Tensor

    @classmethod
    def checked(cls, given: Any, name: str, metric: Metric, device: torch.device) -> Vectors:
        rows = _as_floats(given, name).to(device).contiguous()
        if rows.ndim != 2 or rows.shape[1] == 0:
            raise InputError(f"{name} must be a matrix with one vector per row, not {tuple(rows.shape)}.")
        step = max(1, BLOCK // 8 // rows.shape[1])
        norms = torch.cat([part.double().norm(dim=1) for part in rows.split(step)])
        if not norms.isfinite().all():
            raise InputError(f"Row {int((~norms.isfinite()).nonzero()[0])} of {name} holds NaN or infinity.")
        if metric == "cosine":
            return cls(rows, torch.where(norms > 0, 1 / norms, 0))
        return cls(rows, torch.ones_like(norms))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | Tensor) -> Vectors:
        return replace(self, rows=self.rows[index], factors=self.factors[index])

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def centre(self) -> Tensor:
        """A point amid the scaled rows. It is a median, which a few huge rows do not drag away."""
        sample = self[:: max(1, len(self) // 101)]
        return (sample.rows * sample.factors[:, None]).median(dim=0).values


def sort_keys(scores: Tensor) -> Tensor:
    """Whole numbers that sort as float64 `scores` do, and whose last `TIE_BITS` bits are zero.

    Rounding those bits away lets scores that are equal in exact arithmetic tie, in whatever order
    their terms were added.
    """
    bits = scores.view(torch.int64)
    size = (bits & (2**63 - 1)).add_(1 << (TIE_BITS - 1)).bitwise_and_(-1 << TIE_BITS)
    return size.mul_((bits >> 63).bitwise_or_(1))


def _as_floats(given: Any, name: str) -> Tensor:
    if not isinstance(given, Tensor):
        try:
            array = np.asarray(given)
            with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which we only read
                given = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), "C"))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a matrix of numbers.") from error
    if given.is_complex():
        raise InputError(f"{name} must hold real numbers.")
    wide = given.dtype in (torch.float64, torch.int64, torch.int32)
    return given.detach().to(torch.float64 if wide else torch.float32)
