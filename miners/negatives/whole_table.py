"""Mines negatives for a whole table."""

import numpy as np

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.negatives.joint_selection import select_jointly
from hardneg.miners.negatives.miner import Anchors, MinedNegatives, NegativeMiner, candidates_for
from hardneg.miners.negatives.positive_scores import nearest_positives
from hardneg.miners.negatives.selection import Selection
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import IndexKind
from hardneg.miners.search.vectors import as_matrix


def mine(table: Embeddings, relations: Relations, selection: Selection, index: IndexKind = "exact") -> MinedNegatives:
    """Negatives for every query. If enough eligible ones exist anywhere among the references, a query gets them.

    `relations` may be among a table's rows, or between queries and a corpus (`Relations.from_judgements`).

    The search runs on a GPU if either side of the table is on one.

    >>> points = np.array([[0.0], [1.0], [1.5], [4.0]])
    >>> mined = mine(Embeddings(points, points, "euclidean"), Relations(4, labels=list("aabc")), Selection(2, margin=0))
    >>> from hardneg.miners import REASONS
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
    table = Embeddings(queries, references, table.metric)
    rows = np.arange(len(queries))
    candidates = np.arange(len(references))
    candidate_set = candidates_for(relations, candidates, selection)
    miner = NegativeMiner(selection, candidate_set, table.references[candidate_set.rows], table.metric, index, device)
    anchors = Anchors(rows, table.queries, nearest_positives(table, relations, rows, candidates)[1])
    return select_jointly(miner, anchors, [miner.search(block) for block in anchors.blocks()])
