"""Rearranges batches so that no two rows in one clash, for losses that take every other row for a negative."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

OFFERS = 64  # batches' worth of rows that are offered to one batch before it is given up
FAILURES = 3  # batches in a row that cannot be filled, after which the rest are given up

Clashes = Callable[[np.ndarray], np.ndarray]  # from B rows to a [B, B] mask of those that must not meet


def separated(batches: list[np.ndarray], clashes: Clashes, size: int) -> Iterator[np.ndarray]:
    """Yield batches of exactly `size` rows without a clash.

    A row that clashes leaves its batch. Rows that left earlier batches take its place, and then the rows of the last
    batches. Some rows may find no place.
    """
    batches = list(batches)
    spare: deque[int] = deque()
    failures = 0
    while batches and failures < FAILURES:
        batch = _filled(batches.pop(0), spare, batches, clashes, size)
        if len(batch) == size:
            failures = 0
            yield batch
        else:
            failures += 1


def _filled(offer: np.ndarray, spare: deque[int], later: list[np.ndarray], clashes: Clashes, size: int) -> np.ndarray:
    """One batch, which starts from `offer`. Rejected rows go to `spare`, and new ones come from it or from `later`."""
    kept = np.empty(0, np.int64)
    for _ in range(OFFERS):
        rows = np.concatenate([kept, offer])
        keep = _first_without_clashes(clashes(rows))
        keep &= keep.cumsum() <= size
        kept = rows[keep]
        spare.extend(rows[~keep])
        if len(kept) == size:
            break
        took_none = not keep[-len(offer) :].any()
        if later and (len(spare) < size or took_none):
            spare.extendleft(later.pop())
        if not spare:
            break
        offer = np.array([spare.popleft() for _ in range(min(size, len(spare)))])
    return kept


def _first_without_clashes(clashing: np.ndarray) -> np.ndarray:
    """Keeps each row, in order, that clashes with none that was kept before it."""
    with_earlier = np.tril(clashing | clashing.T, -1)
    keep = np.ones(len(clashing), bool)
    for row in np.flatnonzero(with_earlier.any(axis=1)):
        keep[row] = not (with_earlier[row] & keep).any()
    return keep
