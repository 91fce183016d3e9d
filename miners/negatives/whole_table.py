"""Mines negatives for a whole table, in one process."""

import logging

import numpy as np
from torch import Tensor

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.negatives.joint_selection import select_jointly
from hardneg.miners.negatives.miner import Anchors, MinedNegatives, NegativeMiner, candidates_for
from hardneg.miners.negatives.neighbours import gpu_of
from hardneg.miners.negatives.positive_scores import nearest_positives
from hardneg.miners.negatives.selection import Selection
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import IndexKind
from hardneg.miners.search.vectors import as_matrix

logger = logging.getLogger(__name__)

FLOAT32_BYTES = 4


def mine(table: Embeddings, relations: Relations, selection: Selection, index: IndexKind = "exact") -> MinedNegatives:
    """Return hard negatives for every query.

    If enough eligible ones exist anywhere among the references, a query gets them.

    Args:
        table: The vectors of Q queries and of the references. The search runs on a GPU if either side is on one.
        relations: Among a table's rows, or between queries and a corpus (see `Relations.from_judgements`).
        selection: How many negatives to mine, by which method, and with which filters.
        index: `exact`, or faiss's `ivf` or `hnsw`.

    Returns:
        A named tuple. `negatives` holds [Q, selection.negatives] references, hardest first, with -1 at the end of a
        short list. `scores` holds their scores. `reasons` says why each short list is short, as an index into
        `REASONS`. `removed` counts the candidates that each filter took away.

    Raises:
        InputError: If the table does not fit `relations`, its two sides differ in width or, with the cosine metric,
            a vector is all zeros.

    >>> from hardneg.miners import REASONS
    >>> points = np.array([[0.0], [1.0], [1.5], [4.0]])
    >>> mined = mine(Embeddings(points, points, "euclidean"), Relations(4, labels=list("aabc")), Selection(2, margin=0))
    >>> mined.negatives[1].tolist(), REASONS[mined.reasons[1]]
    ([3, -1], 'margin')
    """
    table.check(relations)
    table.refuse_zeros()
    queries = as_matrix(table.queries, "queries")
    references = as_matrix(table.references, "references")
    if queries.shape[1] != references.shape[1]:
        raise InputError(f"Queries have {queries.shape[1]} dimensions, but references have {references.shape[1]}.")
    device = gpu_of(queries, references)
    table = Embeddings(_as_array(queries), _as_array(references), table.metric)
    logger.info("Mining negatives for %d queries among %d references, on %s.", *relations.shape, device or "the CPU")

    all_queries = np.arange(len(queries))
    all_references = np.arange(len(references))
    candidate_set = candidates_for(relations, all_references, selection)
    miner = NegativeMiner(selection, candidate_set, table.references[candidate_set.rows], table.metric, index, device)
    _, positive_scores = nearest_positives(table, relations, all_queries, all_references)
    anchors = Anchors(all_queries, table.queries, positive_scores)
    blocks = [miner.search(block) for block in anchors.blocks()]
    return select_jointly(miner, anchors, blocks)


def _as_array(vectors: Tensor) -> np.ndarray:
    """The vectors in numpy, with at least 32 bits, since numpy has no bfloat16."""
    if vectors.itemsize < FLOAT32_BYTES:
        vectors = vectors.float()
    return vectors.cpu().numpy()
