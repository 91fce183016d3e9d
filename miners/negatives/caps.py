"""Limits how many pairs one identity is in."""

import numpy as np

from hardneg.miners.compilation import CompileThreshold

_compiler = CompileThreshold(worth=1e6)


def within_cap(
    anchors: np.ndarray, lists: np.ndarray, wanted: np.ndarray, room: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Which places of the lists are taken, first places first, while the identities at both ends have room.

    `anchors` and `lists` hold identities, and -1 is an empty place. `wanted` and `room` are counted down.
    """
    return _compiler.choose(_take, lists.size)(anchors, lists, wanted, room, rng.permutation(len(lists)))


def packed_left(values: np.ndarray, keep: np.ndarray, fill: float) -> np.ndarray:
    return np.take_along_axis(np.where(keep, values, fill), np.argsort(~keep, axis=1, kind="stable"), axis=1)


def _take(
    anchors: np.ndarray, lists: np.ndarray, wanted: np.ndarray, room: np.ndarray, order: np.ndarray
) -> np.ndarray:
    taken = np.zeros(lists.shape, np.bool_)
    for rank in range(lists.shape[1]):
        for row in order:
            own, other = anchors[row], lists[row, rank]
            if other >= 0 and wanted[row] > 0 and room[own] > 0 and room[other] > 0:
                room[own] -= 1
                room[other] -= 1
                wanted[row] -= 1
                taken[row, rank] = True
    return taken
