"""Reads vectors from .npy files, a block at a time."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.io import limits
from hardneg.miners import InputError, Metric

BYTES_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class VectorRows:
    """Row i is the vector at `places[i]` of the files, end to end. A file is mapped only while it is read."""

    files: list[Path]
    sizes: list[int]
    places: np.ndarray

    @classmethod
    def of(cls, files: list[Path], places: np.ndarray) -> VectorRows:
        return cls(files, [len(mapped(file)) for file in files], places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Any) -> np.ndarray:
        places, starts, first = self.places[rows], np.cumsum([0, *self.sizes]), mapped(self.files[0])
        found = np.zeros((len(places), first.shape[1]), np.float64 if first.itemsize == 8 else np.float32)
        order, step = np.argsort(places, kind="stable"), max(1, BYTES_AT_ONCE // first[0].nbytes)
        ends = np.searchsorted(places[order], starts)
        for number in np.flatnonzero(np.diff(ends)):
            for start in range(ends[number], ends[number + 1], step):
                at = order[start : min(start + step, ends[number + 1])]
                found[at] = mapped(self.files[number])[places[at] - starts[number]]
        return found

    def digest(self, data: Dataset, rows: np.ndarray, metric: Metric) -> str:
        """A hash of these rows' vectors, which must be finite and, for the cosine, not all zeros."""
        digest = hashlib.sha256()
        for block in np.array_split(rows, 1 + len(rows) * self[:1].nbytes // BYTES_AT_ONCE):
            vectors = self[block]
            faults = {"holds NaN or infinity": ~np.isfinite(vectors).all(axis=1)}
            if metric == "cosine":
                faults["is all zeros, and so has no cosine"] = ~vectors.any(axis=1)
            for fault, bad in faults.items():
                for row in block[bad][:1]:
                    file = self.files[np.searchsorted(np.cumsum(self.sizes), self.places[row], "right")]
                    raise data.manifest.error(row, f"its vector in {file} {fault}.")
            digest.update(vectors.data)
        return digest.hexdigest()[:16]


def mapped(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy file of numbers. Write it with numpy.save.") from error
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiu":
        raise InputError(f"{path} must hold one vector of numbers per row, not {array.dtype} of shape {array.shape}.")
    if array.shape[1] > limits.WIDTH:
        raise InputError(f"{path} has vectors of {array.shape[1]:,} numbers, and the limit is {limits.WIDTH:,}.")
    return array
