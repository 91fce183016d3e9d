"""Each row's positives, found without looking at every pair."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch

from hardneg.miners.relations import POSITIVE, Relations
from hardneg.miners.search import Index
from hardneg.miners.search.vectors import BLOCK, Vectors, as_matrix, score_pairs

if TYPE_CHECKING:
    from hardneg.miners.planners import Embeddings

LARGE = 16  # rows. A larger label is searched, and a smaller one's pairs are scored one by one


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


def nearest_positives(
    table: Embeddings, relations: Relations, anchors: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each anchor's own reference or else its nearest positive among the candidates, and the score; or -1 and NaN."""
    best, scores = np.full(len(relations), -1), np.full(len(relations), -np.inf)
    asking, usable = np.zeros((2, len(relations)), bool)
    asking[anchors] = usable[candidates] = True

    def offer(rows: np.ndarray, others: np.ndarray) -> None:
        keep = asking[rows] & usable[others] & (relations.between(rows, others) == POSITIVE)
        rows, others = rows[keep], others[keep]
        values = pair_scores(table, rows, others)
        np.maximum.at(scores, rows, values)
        best[rows[values == scores[rows]]] = others[values == scores[rows]]

    offer(anchors, anchors)
    asking &= best < 0
    if asking.any():
        small = _same_label(relations, LARGE - 1, np.random.default_rng(0), largest=LARGE)
        large = _nearest_in_label(table, relations, asking, usable)
        for pairs in chain(small, large, _close_by(relations), [tuple(relations.verdicts.pairs.T)]):
            offer(*pairs)
    return best[anchors], np.where(best < 0, np.nan, scores)[anchors]


def pair_scores(table: Embeddings, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The float64 score of each row's query with the other's reference."""
    scores, step = np.empty(len(rows)), max(1, BLOCK // np.shape(table.references[:1])[1])
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        sides = as_matrix(table.queries[rows[part]], "queries"), as_matrix(table.references[others[part]], "references")
        left, right = (Vectors.checked(side, "the table", table.metric, sides[1].device) for side in sides)
        every = torch.arange(len(left), device=left.rows.device)
        scores[part] = score_pairs(left, every, right, every[:, None], table.metric)[:, 0].cpu().numpy()
    return scores


def _nearest_in_label(
    table: Embeddings, relations: Relations, asking: np.ndarray, usable: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    if relations.labels is None:
        return
    order = np.argsort(relations.labels, kind="stable")
    labels, starts, sizes = np.unique(relations.labels[order], return_index=True, return_counts=True)
    judged = np.bincount(relations.verdicts.pairs[:, 0], minlength=len(relations))
    for start, size in np.column_stack([starts, sizes])[(labels >= 0) & (sizes > LARGE)]:
        members = order[start : start + size]
        rows, others = members[asking[members]], members[usable[members]]
        if len(rows) and len(others):  # the row itself, and each pair with a verdict, may stand in the way
            index = Index(table.references[others], table.metric, allow_zeros=True)
            found = index.search(table.queries[rows], 2 + judged[rows].max())
            yield np.repeat(rows, found.indices.shape[1]), others[found.indices.cpu().numpy().ravel()]


def _same_label(
    relations: Relations, most: int, rng: np.random.Generator, largest: float = np.inf
) -> Iterator[tuple[np.ndarray, ...]]:
    """Each row and those that follow it, once its label's rows stand in a shuffled ring."""
    if relations.labels is None:
        return
    ring = rng.permutation(np.flatnonzero(relations.labels >= 0))
    ring = ring[np.argsort(relations.labels[ring], kind="stable")]
    labels = relations.labels[ring]
    first, size = np.searchsorted(labels, labels), np.bincount(labels)[labels]
    for block in np.array_split(np.arange(len(ring)), 1 + len(ring) // 65_536):
        at, step = np.nonzero((np.arange(1, most + 1) < size[block, None]) & (size[block, None] <= largest))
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
