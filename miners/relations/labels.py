"""Labels and contents of any type as small whole numbers."""

import unicodedata
from typing import Any

import numpy as np

from hardneg.miners.errors import InputError

EMPTY = -1


def encode_labels(values: Any) -> np.ndarray:
    """Number the distinct values from 0 in order of appearance. None, NaN and "" become `EMPTY`."""
    if getattr(values, "ndim", 1) != 1:
        raise InputError(f"There must be one label for each row, not an array of shape {tuple(values.shape)}.")
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(firsts))[inverse]
    seen: dict[Any, int] = {}
    items = values.tolist() if hasattr(values, "tolist") else values
    items = (v.item() if hasattr(v, "item") else v for v in items)  # a tensor would hash by its address
    codes = (EMPTY if v is None or (v == v) is not True or v == "" else seen.setdefault(v, len(seen)) for v in items)
    return np.fromiter(codes, np.int64)


def normalise_text(text: str) -> str:
    """Texts that differ only in case and spaces are one content."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
