"""Limits how many mined pairs one identity is in, so that a few hubs do not become everyone's negatives."""

import numpy as np

from hardneg.miners.compilation import CompileThreshold

_compiler = CompileThreshold(worth=1e6)


def take_within_cap(
    anchor_identities: np.ndarray,
    listed_identities: np.ndarray,
    wanted: np.ndarray,
    room: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Take pairs from the anchors' lists while the identities at both ends have room.

    Every anchor's first choice is considered before any anchor's second, and so on.

    Args:
        anchor_identities: [A] the identity of each anchor.
        listed_identities: [A, K] the identities of its negatives, best first, with -1 in empty places.
        wanted: [A] how many more negatives each anchor wants. It is counted down in place.
        room: How many more pairs each identity may be in. It is counted down in place.
        rng: Draws the order in which the anchors are served.

    Returns:
        An [A, K] mask of the pairs that were taken.
    """
    take = _compiler.choose(_take_pairs, listed_identities.size)
    order = rng.permutation(len(listed_identities))
    return take(anchor_identities, listed_identities, wanted, room, order)


def packed_left(values: np.ndarray, keep: np.ndarray, fill: float) -> np.ndarray:
    """Return the [A, K] `values` with those that `keep` marks moved to the start of each row, and `fill` after them.

    >>> packed_left(np.array([[7, 8, 9]]), np.array([[True, False, True]]), -1).tolist()
    [[7, 9, -1]]
    """
    kept_first = np.argsort(~keep, axis=1, kind="stable")
    return np.take_along_axis(np.where(keep, values, fill), kept_first, axis=1)


def _take_pairs(
    anchor_identities: np.ndarray,
    listed_identities: np.ndarray,
    wanted: np.ndarray,
    room: np.ndarray,
    order: np.ndarray,
) -> np.ndarray:
    """The loop of `take_within_cap`. It runs as plain Python or under numba."""
    taken = np.zeros(listed_identities.shape, np.bool_)
    for rank in range(listed_identities.shape[1]):
        for anchor in order:
            own = anchor_identities[anchor]
            other = listed_identities[anchor, rank]
            if other >= 0 and wanted[anchor] > 0 and room[own] > 0 and room[other] > (own == other):
                room[own] -= 1
                room[other] -= 1
                wanted[anchor] -= 1
                taken[anchor, rank] = True
    return taken
