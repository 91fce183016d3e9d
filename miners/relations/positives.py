"""Lists the positives among a table's rows, without looking at every pair."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from hardneg.miners.relations.places import Places
from hardneg.miners.relations.relation import POSITIVE
from hardneg.miners.relations.rule import Relations

ROWS_AT_ONCE = 65_536
PLACES_AT_ONCE = 1024

Pairs = tuple[np.ndarray, ...]  # some queries, and a reference for each


def sample_positives(relations: Relations, most: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random sample of the other rows that are positives of each row.

    Args:
        relations: Among N rows.
        most: The sample's size.
        rng: Draws the sample and its order.

    Returns:
        [N, most] rows, as int32. -1 fills the list of a row with fewer positives.
    """
    relations.refuse_unpaired("sample_positives")
    sources = []
    if relations.queries.labels is not None:
        sources.append(pairs_within_groups(relations.queries.labels, most, rng))
    if relations.places is not None:
        crowds = relations.places.crowds(relations.positive_within)
        if (crowds >= 0).any():
            sources.append(pairs_within_groups(crowds, most, rng))
        sources.append(close_pairs(relations.places, relations.positive_within, crowds))

    lists = np.full((len(relations), most), -1, np.int32)
    filled = np.zeros(len(relations), np.int64)
    for rows, others in chain(*sources, [tuple(relations.verdicts.pairs.T)]):
        kept = np.flatnonzero((rows != others) & (relations.between(rows, others) == POSITIVE))
        kept = kept[np.argsort(rows[kept] + rng.random(len(kept)))]  # by row, and in random order within a row
        rows = rows[kept]
        others = others[kept]
        places = filled[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)
        fits = places < most
        lists[rows[fits], places[fits]] = others[fits]
        np.add.at(filled, rows, 1)
    return lists


def pairs_within_groups(
    groups: np.ndarray, most: int, rng: np.random.Generator, largest: float = np.inf
) -> Iterator[Pairs]:
    """Yield, in blocks, each row with up to `most` others of its group.

    Each group's rows stand in a shuffled ring, and a row is paired with those that follow it.

    Args:
        groups: [N] each row's group, or -1.
        most: The most pairs for one row.
        rng: Shuffles the rings.
        largest: Groups with more rows than this are left out.
    """
    ring = rng.permutation(np.flatnonzero(groups >= 0))
    ring = ring[np.argsort(groups[ring], kind="stable")]
    ordered = groups[ring]
    starts = np.searchsorted(ordered, ordered)
    sizes = np.bincount(ordered)[ordered]
    for block in np.array_split(np.arange(len(ring)), 1 + len(ring) // ROWS_AT_ONCE):
        block_sizes = sizes[block, None]
        within, steps = np.nonzero((np.arange(1, most + 1) < block_sizes) & (block_sizes <= largest))
        at = block[within]
        following = starts[at] + (at - starts[at] + steps + 1) % sizes[at]
        yield ring[at], ring[following]


def close_pairs(places: Places, radius: float, crowds: np.ndarray) -> Iterator[Pairs]:
    """Yield, in blocks, the pairs of rows within `radius` metres of each other, but none within one of `crowds`."""
    reach = radius + 1e-6
    for rows, tree in places.trees():
        loose = tree.indices[crowds[rows[tree.indices]] < 0]  # the tree's order keeps blocks compact
        searches = [(loose, np.arange(len(rows)), tree)]
        for crowd in np.unique(crowds[rows][crowds[rows] >= 0]):
            near = np.array(tree.query_ball_point(places.points[crowd], 2 * reach))
            inside = crowds[rows[near]] == crowd
            if not inside.all():
                searches.append((near[inside], near[~inside], type(tree)(tree.data[near[~inside]])))
        for asking, searched, searched_tree in searches:
            for block in np.array_split(asking, 1 + len(asking) // PLACES_AT_ONCE):
                found = type(tree)(tree.data[block]).sparse_distance_matrix(searched_tree, reach, output_type="ndarray")
                yield rows[block[found["i"]]], rows[searched[found["j"]]]
