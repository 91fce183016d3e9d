"""Groups rows by their position, so that a split can hold out whole places."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

from hardneg.miners import Places

BLOCKS = 64  # places are held out in about this many blocks
SCALES = (4, 1, 1 / 4, 1 / 16, 1 / 64)  # times the radius: the steps by which the rows of one place may be linked
COMPACT = 4  # a place spans at most this many steps. A longer chain is a road, and may be cut
LARGEST_SHARE = 1 / 6  # of the rows, for a place whose steps exceed the radius


def blocks(places: Places, radius: float) -> np.ndarray:
    """Return a group for each row. Groups are compact, and none cuts through a place.

    Args:
        places: The rows' positions. A row without one is a group of its own.
        radius: Rows this many metres apart may show the same place.

    Returns:
        [N] for each row, the number of one row of its group.
    """
    groups = np.arange(len(places))
    pending = [rows for rows, _ in places.trees()]
    points = places.points.copy()
    for rows in pending:
        points[rows] = _merge_places(points[rows], radius, LARGEST_SHARE * len(places))
    while pending:  # each site is halved along its longest side
        rows = pending.pop()
        longest_axis = np.ptp(points[rows], axis=0).argmax()
        coordinates = points[rows, longest_axis]
        if len(rows) <= len(places) / BLOCKS or np.ptp(coordinates) == 0:
            groups[rows] = rows[0]
        else:
            lower = (coordinates <= np.median(coordinates)) & (coordinates < coordinates.max())
            pending += [rows[lower], rows[~lower]]
    return groups


def _merge_places(points: np.ndarray, radius: float, most_rows: float) -> np.ndarray:
    """The points, with all those of one place moved onto its first, so that no cut can divide them.

    A place is a compact chain of nearby points. Chains that are too long are tried again with shorter steps.
    """
    points = points.copy()
    unplaced = np.arange(len(points))
    for scale in SCALES:
        if not len(unplaced):
            break
        step = scale * radius
        chains = pd.DataFrame(points[unplaced]).groupby(_chains(points[unplaced], step))
        extent = (chains.transform("max") - chains.transform("min")).max(axis=1).to_numpy()
        is_place = extent <= COMPACT * step
        if scale > 1:
            is_place &= chains[0].transform("size").to_numpy() <= most_rows
        points[unplaced[is_place]] = chains.transform("first").to_numpy()[is_place]
        unplaced = unplaced[~is_place]
    return points


def _chains(points: np.ndarray, step: float) -> np.ndarray:
    """A chain number for each point. On a grid of `step` metres, occupied cells that touch are in one chain."""
    cells, cell_of_point = np.unique(np.floor(points / step), axis=0, return_inverse=True)
    touching = KDTree(cells).query_pairs(1, p=np.inf, output_type="ndarray")
    links = coo_array((np.ones(len(touching)), tuple(touching.T)), shape=(len(cells), len(cells)))
    return csgraph.connected_components(links, directed=False)[1][cell_of_point]
