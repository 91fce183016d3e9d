"""Turns labels of any type into small integers, which are quick to compare."""

import unicodedata
from typing import Any

import numpy as np

from hardneg.miners.errors import InputError

EMPTY = -1  # the number of a missing label


def encode_labels(values: Any) -> np.ndarray:
    """Number the distinct values from 0, in the order in which they first appear.

    Args:
        values: N hashable values, in any iterable, array or tensor.

    Returns:
        [N] int64 numbers. None, NaN and "" become `EMPTY`.

    Raises:
        InputError: If `values` is an array that does not have one dimension.

    >>> encode_labels(["b", "a", None, "b"]).tolist()
    [0, 1, -1, 0]
    """
    if getattr(values, "ndim", 1) != 1:
        raise InputError(f"There must be one label for each row, not an array of shape {tuple(values.shape)}.")
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        _, first_rows, sorted_numbers = np.unique(values, return_index=True, return_inverse=True)
        rank_of_appearance = np.argsort(np.argsort(first_rows))
        return rank_of_appearance[sorted_numbers]
    if hasattr(values, "tolist"):
        values = values.tolist()
    number_of: dict[Any, int] = {}
    numbers = []
    for value in values:
        label = value.item() if hasattr(value, "item") else value  # a tensor would hash by its address
        # NaN is unequal to itself, and comparing pandas's NA gives neither True nor False.
        if label is None or (label == label) is not True or label == "":
            numbers.append(EMPTY)
        else:
            numbers.append(number_of.setdefault(label, len(number_of)))
    return np.fromiter(numbers, np.int64, len(numbers))


def normalise_text(text: str) -> str:
    """Return a form of `text` that is the same for texts that differ only in case, spacing or Unicode composition."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
