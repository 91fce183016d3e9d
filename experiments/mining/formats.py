"""The columns of each format that `mine` writes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

ANCHORS_AT_ONCE = 16_384

Columns = dict[str, Any]  # a block of a table, by the columns' names


@dataclass(frozen=True)
class MinedTable:
    """The mined rows of A anchors, with the ids and texts that the formats write. The row -1 stands for none.

    Attributes:
        anchors: The [A] anchors' rows.
        positives: The [A] rows of their nearest positives.
        positive_scores: The [A] scores of those positives.
        negatives: The [A, K] rows of their negatives.
        scores: The [A, K] scores of those negatives.
        ids: Each row's id.
        queries: Each row's query.
        documents: Each row's reference or, with one view, its query.
        query_contents: For each row, a number that rows with the same query share.
        names: What the input called its columns of anchors and of positives.
        extras: For each row, what FlagEmbedding reads beside the texts.
    """

    anchors: np.ndarray
    positives: np.ndarray
    positive_scores: np.ndarray
    negatives: np.ndarray
    scores: np.ndarray
    ids: pd.Series
    queries: pd.Series
    documents: pd.Series
    query_contents: np.ndarray
    names: tuple[str, str]
    extras: pd.DataFrame

    def usable(self, format: str) -> np.ndarray:
        """Return an [A] mask of the anchors that have the positive and the negatives that a format needs."""
        last_needed = -1 if format == "n-tuple" else 0
        has_negatives = self.negatives[:, last_needed] >= 0
        if format == "pairs":
            return has_negatives
        return has_negatives & (self.positives >= 0)

    def tables(self, format: str, with_scores: bool) -> Iterator[Columns]:
        """Return the columns of a format, for a block of anchors at a time. There is always at least one block."""
        written = self.usable(format)
        if format in ("labeled-pair", "flag-embedding"):  # these keep a positive that has no negatives of its own
            written = written | (self.positives >= 0)
        chosen = np.flatnonzero(written)
        # FlagEmbedding's lines join the anchors that share a query, so they must all be in one block.
        block_count = 1 if format == "flag-embedding" else 1 + len(chosen) // ANCHORS_AT_ONCE
        return (WRITERS[format](self, block, with_scores) for block in np.array_split(chosen, block_count))


def has_lists(format: str, with_scores: bool) -> bool:
    """Return whether the format has cells that are lists, which CSV cannot hold."""
    return format in ("labeled-list", "flag-embedding") or (with_scores and format in ("triplet", "n-tuple"))


def _take(texts: pd.Series, rows: np.ndarray) -> Any:
    return texts.array.take(rows)


def _rounded(scores: np.ndarray) -> list[float]:
    """Return the scores with only the digits that float32 holds."""
    return [float(f"{score:.7g}") for score in scores.tolist()]


def _each_pair(mined: MinedTable, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the anchor of each mined pair in the block, and its negative's rank from 0."""
    in_block, ranks = np.nonzero(mined.negatives[block] >= 0)
    return block[in_block], ranks


def _anchor_and_positive(mined: MinedTable, anchors: np.ndarray) -> Columns:
    anchor_name, positive_name = mined.names
    return {
        anchor_name: _take(mined.queries, mined.anchors[anchors]),
        positive_name: _take(mined.documents, mined.positives[anchors]),
    }


def _scores_of(mined: MinedTable, anchor: int) -> list[float]:
    """Return the score of an anchor's positive, and then those of its negatives."""
    negative_scores = mined.scores[anchor][mined.negatives[anchor] >= 0]
    return _rounded(np.r_[mined.positive_scores[anchor], negative_scores])


def _pairs(mined: MinedTable, block: np.ndarray, with_scores: bool) -> Columns:
    """This format always has scores."""
    anchors, ranks = _each_pair(mined, block)
    return {
        "anchor_id": _take(mined.ids, mined.anchors[anchors]),
        "negative_id": _take(mined.ids, mined.negatives[anchors, ranks]),
        "rank": ranks + 1,
        "score": mined.scores[anchors, ranks].astype(np.float32),
        "positive_score": mined.positive_scores[anchors].astype(np.float32),
    }


def _triplets(mined: MinedTable, block: np.ndarray, with_scores: bool) -> Columns:
    anchors, ranks = _each_pair(mined, block)
    columns = _anchor_and_positive(mined, anchors)
    columns["negative"] = _take(mined.documents, mined.negatives[anchors, ranks])
    if with_scores:
        scores = np.column_stack([mined.positive_scores[anchors], mined.scores[anchors, ranks]])
        columns["scores"] = [_rounded(pair) for pair in scores]
    return columns


def _tuples(mined: MinedTable, block: np.ndarray, with_scores: bool) -> Columns:
    columns = _anchor_and_positive(mined, block)
    for number, rows in enumerate(mined.negatives[block].T, 1):
        columns[f"negative_{number}"] = _take(mined.documents, rows)
    if with_scores:
        columns["scores"] = [_scores_of(mined, anchor) for anchor in block]
    return columns


def _labeled_pairs(mined: MinedTable, block: np.ndarray, with_scores: bool) -> Columns:
    anchor_name, document_name = mined.names
    rows = np.column_stack([mined.positives[block], mined.negatives[block]])
    in_block, positions = np.nonzero(rows >= 0)
    columns = {
        anchor_name: _take(mined.queries, mined.anchors[block[in_block]]),
        document_name: _take(mined.documents, rows[in_block, positions]),
    }
    if with_scores:
        scores = np.column_stack([mined.positive_scores[block], mined.scores[block]])
        columns["score"] = scores[in_block, positions].astype(np.float32)
    else:
        columns["label"] = (positions == 0).astype(int)
    return columns


def _labeled_lists(mined: MinedTable, block: np.ndarray, with_scores: bool) -> Columns:
    rows = np.column_stack([mined.positives[block], mined.negatives[block]])
    texts = iter(_take(mined.documents, rows[rows >= 0]))
    lists = [[next(texts) for _ in range(count)] for count in (rows >= 0).sum(axis=1)]
    columns = _anchor_and_positive(mined, block)
    columns[mined.names[1]] = lists
    if with_scores:
        columns["scores"] = [_scores_of(mined, anchor) for anchor in block]
    else:
        columns["labels"] = [[1] + [0] * (len(documents) - 1) for documents in lists]
    return columns


def _flag_embedding(mined: MinedTable, block: np.ndarray, with_scores: bool) -> Columns:
    """A line for each query. Its negatives are those of its weakest positive, so the margin holds for them all."""
    documents = mined.documents.to_numpy(object)
    query_rows = []
    lists: dict[str, list[Any]] = {"pos": [], "neg": [], "pos_scores": [], "neg_scores": []}
    by_query = pd.Series(block).groupby(mined.query_contents[mined.anchors[block]], sort=False)
    for in_block in by_query.indices.values():
        anchors = block[in_block]
        weakest = anchors[np.argmin(mined.positive_scores[anchors])]
        negatives = mined.negatives[weakest][mined.negatives[weakest] >= 0]
        if not len(negatives):  # FlagEmbedding's trainer fails on an empty list
            continue
        score_by_text = dict(zip(documents[mined.positives[anchors]], mined.positive_scores[anchors], strict=True))
        query_rows.append(mined.anchors[anchors[0]])
        lists["pos"].append(list(score_by_text))
        lists["neg"].append(documents[negatives].tolist())
        lists["pos_scores"].append(_rounded(np.array(list(score_by_text.values()))))
        lists["neg_scores"].append(_scores_of(mined, weakest)[1:])
    if not with_scores:
        del lists["pos_scores"], lists["neg_scores"]
    rows = np.array(query_rows, int)
    extras = {str(name): _take(cells, rows) for name, cells in mined.extras.items()}
    return {"query": _take(mined.queries, rows), **lists, **extras}


# Each takes the mined table, a block of positions among its anchors, and whether to write scores.
WRITERS: dict[str, Callable[[MinedTable, np.ndarray, bool], Columns]] = {
    "pairs": _pairs,
    "triplet": _triplets,
    "n-tuple": _tuples,
    "labeled-pair": _labeled_pairs,
    "labeled-list": _labeled_lists,
    "flag-embedding": _flag_embedding,
}
