"""Samples of each row's positives, found without looking at every pair."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from hardneg.miners.relations import POSITIVE, Relations


def sample_positives(relations: Relations, most: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `most` other rows that are positives of each row, in random order, as [N, most]. -1 fills a list."""
    lists = np.full((len(relations), most), -1, np.int32)
    judged = tuple(relations.verdicts.pairs.T)
    filled = np.zeros(len(relations), np.int64)
    for rows, others in chain(_same_label(relations, most, rng), _close_by(relations), [judged]):
        keep = np.flatnonzero((rows != others) & (relations.between(rows, others) == POSITIVE))
        keep = keep[np.argsort(rows[keep] + rng.random(len(keep)))]
        rows, others = rows[keep], others[keep]
        place = filled[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)
        lists[rows[place < most], place[place < most]] = others[place < most]
        np.add.at(filled, rows, 1)
    return lists


def _same_label(relations: Relations, most: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, ...]]:
    """Each row and those that follow it, once its label's rows stand in a shuffled ring."""
    if relations.labels is None:
        return
    ring = rng.permutation(np.flatnonzero(relations.labels >= 0))
    ring = ring[np.argsort(relations.labels[ring], kind="stable")]
    labels = relations.labels[ring]
    first, size = np.searchsorted(labels, labels), np.bincount(labels)[labels]
    for block in np.array_split(np.arange(len(ring)), 1 + len(ring) // 65_536):
        at, step = np.nonzero(np.arange(1, most + 1) < size[block, None])
        at = block[at]
        yield ring[at], ring[first[at] + (at - first[at] + step + 1) % size[at]]


def _close_by(relations: Relations) -> Iterator[tuple[np.ndarray, ...]]:
    if relations.places is None:
        return
    for rows, tree in relations.places.trees():
        for block in np.array_split(tree.indices, 1 + len(rows) // 1024):  # the tree's order keeps blocks compact
            near = type(tree)(tree.data[block]).sparse_distance_matrix(
                tree, relations.positive_within + 1e-6, output_type="ndarray"
            )
            yield rows[block[near["i"]]], rows[near["j"]]
