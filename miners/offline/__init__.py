"""Mines negatives for a whole table."""

import numpy as np

from hardneg.miners.errors import InputError
from hardneg.miners.offline.blocks import REASONS, Anchors, Mined, Miner, gallery_for
from hardneg.miners.offline.settling import settle
from hardneg.miners.planners import Embeddings
from hardneg.miners.positives import nearest_positives
from hardneg.miners.relations import Relations
from hardneg.miners.search import Method
from hardneg.miners.search.vectors import as_matrix
from hardneg.miners.selection import Selection

__all__ = ["REASONS", "mine"]


def mine(table: Embeddings, relations: Relations, selection: Selection, index: Method = "exact") -> Mined:
    """Negatives for every row. If enough eligible ones exist anywhere in the table, a row gets them.

    The search runs on a GPU if either side of the table is on one.

    >>> points = np.array([[0.0], [1.0], [1.5], [4.0]])
    >>> mined = mine(Embeddings(points, points, "euclidean"), Relations(4, labels=list("aabc")), Selection(2, margin=0))
    >>> mined.negatives[1].tolist(), REASONS[mined.reasons[1]]
    ([3, -1], 'margin')
    """
    table.check(relations)
    table.refuse_zeros()
    sides = as_matrix(table.queries, "queries"), as_matrix(table.references, "references")
    if sides[0].shape[1] != sides[1].shape[1]:
        raise InputError(f"Queries have {sides[0].shape[1]} dimensions, but references have {sides[1].shape[1]}.")
    device = next((side.device for side in sides if side.is_cuda), None)
    queries, references = ((s.float() if s.itemsize < 4 else s).cpu().numpy() for s in sides)
    table, rows = Embeddings(queries, references, table.metric), np.arange(len(relations))
    gallery = gallery_for(relations, rows, selection)
    miner = Miner(selection, gallery, table.references[gallery.rows], table.metric, index, device)
    anchors = Anchors(rows, table.queries, nearest_positives(table, relations, rows, rows)[1])
    return settle(miner, anchors, [miner.search(block) for block in anchors.blocks()])
