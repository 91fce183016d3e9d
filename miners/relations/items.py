"""One side of a set of pairs: the queries, or the references."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hardneg.miners.relations.labels import EMPTY, encode_labels


@dataclass(frozen=True)
class Items:
    """What the rule for pairs knows about the queries, or about the references.

    Attributes:
        contents: [N] whole numbers, equal where two items are copies of each other, on either side.
        labels: [N] whole numbers, equal where two items have the same label, and `EMPTY` where an item has none.
            None if the data has no labels.
    """

    contents: np.ndarray
    labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.contents)


def encode_contents(columns: list[Any], sizes: list[int]) -> list[np.ndarray]:
    """Number the contents of several columns together, so that equal contents get equal numbers.

    Args:
        columns: Each has a key of any type for each of its items, or is None.
        sizes: How many items each column has.

    Returns:
        One array for each column. An item without a key gets a number that equals no other.
    """
    given = [column for column in columns if column is not None]
    if not all(isinstance(column, np.ndarray) and column.dtype.kind == "i" for column in given):
        given = [np.fromiter(column, object) for column in given]
    numbers = np.full(sum(sizes), EMPTY)
    if given:
        has_keys = np.repeat([column is not None for column in columns], sizes)
        numbers[has_keys] = encode_labels(np.concatenate(given))
    empty = numbers == EMPTY
    numbers[empty] = numbers.max(initial=EMPTY) + 1 + np.arange(empty.sum())
    return np.split(numbers, np.cumsum(sizes)[:-1])
