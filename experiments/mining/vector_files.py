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
    """An [N, D] array whose vectors lie in several files. A file is mapped into memory only while it is read.

    Attributes:
        files: The .npy files.
        sizes: The number of vectors in each.
        positions: For each of the N rows, where its vector is if the files are laid end to end. A row at -1 has none,
            and reads as zeros.
    """

    files: list[Path]
    sizes: list[int]
    positions: np.ndarray

    @classmethod
    def of(cls, files: list[Path], positions: np.ndarray) -> VectorRows:
        """Return the rows at these `positions` of the `files`, whose sizes are looked up."""
        return cls(files, [len(open_vectors(file)) for file in files], positions)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Any) -> np.ndarray:
        positions = self.positions[rows]
        first_file = open_vectors(self.files[0])
        dtype = np.float64 if first_file.itemsize == 8 else np.float32
        vectors = np.zeros((len(positions), first_file.shape[1]), dtype)
        rows_at_once = max(1, BYTES_AT_ONCE // first_file[0].nbytes)

        order = np.argsort(positions, kind="stable")  # so that each file is read once, from front to back
        file_starts = np.cumsum([0, *self.sizes])
        bounds = np.searchsorted(positions[order], file_starts)
        for number in np.flatnonzero(np.diff(bounds)):
            in_this_file = order[bounds[number] : bounds[number + 1]]
            for start in range(0, len(in_this_file), rows_at_once):
                block = in_this_file[start : start + rows_at_once]
                vectors[block] = open_vectors(self.files[number])[positions[block] - file_starts[number]]
        return vectors

    def digest(self, data: Dataset, rows: np.ndarray, metric: Metric) -> str:
        """Check the vectors of these rows, and return a hash of them.

        Args:
            data: Names a bad row.
            rows: The rows to read.
            metric: The one that will score them.

        Raises:
            InputError: If a vector is not finite or, for the cosine, is all zeros.
        """
        digest = hashlib.sha256()
        bytes_per_vector = self[:1].nbytes
        for block in np.array_split(rows, 1 + len(rows) * bytes_per_vector // BYTES_AT_ONCE):
            vectors = self[block]
            self._refuse(data, block[~np.isfinite(vectors).all(axis=1)], "holds NaN or infinity")
            if metric == "cosine":
                self._refuse(data, block[~vectors.any(axis=1)], "is all zeros, and so has no cosine")
            digest.update(vectors.data)
        return digest.hexdigest()[:16]

    def _refuse(self, data: Dataset, bad_rows: np.ndarray, fault: str) -> None:
        if len(bad_rows):
            row = bad_rows[0]
            file = self.files[np.searchsorted(np.cumsum(self.sizes), self.positions[row], "right")]
            raise data.manifest.error(row, f"its vector in {file} {fault}.")


def open_vectors(path: Path) -> np.ndarray:
    """Return the [N, D] array in a .npy file, mapped into memory and read-only.

    Raises:
        InputError: If the file cannot be read, holds anything else, or its vectors are too wide.
    """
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
