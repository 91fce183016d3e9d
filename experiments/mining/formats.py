"""The columns of each format that `mine` writes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

ANCHORS_AT_ONCE = 16_384


@dataclass(frozen=True)
class MinedTable:
    """For each anchor, its row, its positive's and its negatives'. Texts and ids are by row, and -1 is no row."""

    anchors: np.ndarray
    positives: np.ndarray
    positive_scores: np.ndarray
    negatives: np.ndarray
    scores: np.ndarray
    ids: pd.Series
    queries: pd.Series
    documents: pd.Series
    contents: np.ndarray  # of the queries
    names: tuple[str, str]
    extras: pd.DataFrame  # what FlagEmbedding reads beside the texts

    def usable(self, format: str) -> np.ndarray:
        """Which anchors a format has room for."""
        found = self.negatives[:, -1 if format == "n-tuple" else 0] >= 0
        return found if format == "pairs" else found & (self.positives >= 0)

    def tables(self, format: str, with_scores: bool) -> Iterator[dict[str, Any]]:
        """Columns, for a block of anchors at a time. There is always one block."""
        at = np.flatnonzero(
            self.usable(format) | (self.positives >= 0) & (format in ("labeled-pair", "flag-embedding"))
        )
        pieces = 1 if format == "flag-embedding" else 1 + len(at) // ANCHORS_AT_ONCE
        return (WRITERS[format](self, block, with_scores) for block in np.array_split(at, pieces))

    def each_pair(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        anchor, place = np.nonzero(self.negatives[at] >= 0)
        return at[anchor], place

    def pair_texts(self, at: np.ndarray) -> dict[str, Any]:
        return {self.names[0]: _take(self.queries, self.anchors[at]), self.names[1]: self.document(self.positives[at])}

    def document(self, rows: np.ndarray) -> Any:
        return _take(self.documents, rows)

    def all_scores(self, at: int) -> list[float]:
        return _short(np.r_[self.positive_scores[at], self.scores[at][self.negatives[at] >= 0]])


def _take(texts: pd.Series, rows: np.ndarray) -> Any:
    return texts.array.take(rows)


def _short(scores: np.ndarray) -> list[float]:
    """With the digits that float32 holds."""
    return [float(f"{score:.7g}") for score in scores.tolist()]


def _pairs(result: MinedTable, at: np.ndarray, _: bool) -> dict[str, Any]:
    at, place = result.each_pair(at)
    return {
        "anchor_id": _take(result.ids, result.anchors[at]),
        "negative_id": _take(result.ids, result.negatives[at, place]),
        "rank": place + 1,
        "score": result.scores[at, place].astype(np.float32),
        "positive_score": result.positive_scores[at].astype(np.float32),
    }


def _triplets(result: MinedTable, at: np.ndarray, with_scores: bool) -> dict[str, Any]:
    at, place = result.each_pair(at)
    columns = result.pair_texts(at) | {"negative": result.document(result.negatives[at, place])}
    both = np.column_stack([result.positive_scores[at], result.scores[at, place]])
    return columns | ({"scores": [_short(pair) for pair in both]} if with_scores else {})


def _tuples(result: MinedTable, at: np.ndarray, with_scores: bool) -> dict[str, Any]:
    negatives = {f"negative_{n}": result.document(rows) for n, rows in enumerate(result.negatives[at].T, 1)}
    return result.pair_texts(at) | negatives | ({"scores": list(map(result.all_scores, at))} if with_scores else {})


def _labeled_pairs(result: MinedTable, at: np.ndarray, with_scores: bool) -> dict[str, Any]:
    rows = np.column_stack([result.positives[at], result.negatives[at]])
    anchor, place = np.nonzero(rows >= 0)
    columns = {
        result.names[0]: _take(result.queries, result.anchors[at[anchor]]),
        result.names[1]: result.document(rows[anchor, place]),
    }
    scores = np.column_stack([result.positive_scores[at], result.scores[at]])[anchor, place]
    return columns | ({"score": scores.astype(np.float32)} if with_scores else {"label": (place == 0).astype(int)})


def _labeled_lists(result: MinedTable, at: np.ndarray, with_scores: bool) -> dict[str, Any]:
    texts = iter(result.document((rows := np.column_stack([result.positives[at], result.negatives[at]]))[rows >= 0]))
    lists = [[next(texts) for _ in range(count)] for count in (rows >= 0).sum(axis=1)]
    columns = result.pair_texts(at) | {result.names[1]: lists}
    if with_scores:
        return columns | {"scores": list(map(result.all_scores, at))}
    return columns | {"labels": [[1] + [0] * (len(texts) - 1) for texts in lists]}


def _flag_embedding(result: MinedTable, at: np.ndarray, with_scores: bool) -> dict[str, Any]:
    """A line for each query. Its negatives are those of its weakest positive, so the margin holds for them all."""
    documents, lines = result.documents.to_numpy(object), []
    for same in pd.Series(at).groupby(result.contents[result.anchors[at]], sort=False).indices.values():
        weakest = at[same][np.argmin(result.positive_scores[at[same]])]
        if len(negatives := result.negatives[weakest][result.negatives[weakest] >= 0]):
            positives = dict(zip(documents[result.positives[at[same]]], result.positive_scores[at[same]], strict=True))
            scores = _short(np.array(list(positives.values()))), result.all_scores(weakest)[1:]
            lines.append((result.anchors[at[same[0]]], list(positives), documents[negatives].tolist(), *scores))
    names = ["query", "pos", "neg", "pos_scores", "neg_scores"][: 3 + 2 * with_scores]
    columns: dict[str, Any] = {name: [line[place] for line in lines] for place, name in enumerate(names)}
    rows = np.array(columns["query"], int)
    extras = {str(name): _take(cells, rows) for name, cells in result.extras.items()}
    return columns | {"query": _take(result.queries, rows)} | extras


WRITERS: dict[str, Callable[[MinedTable, np.ndarray, bool], dict[str, Any]]] = {
    "pairs": _pairs,
    "triplet": _triplets,
    "n-tuple": _tuples,
    "labeled-pair": _labeled_pairs,
    "labeled-list": _labeled_lists,
    "flag-embedding": _flag_embedding,
}


def has_lists(format: str, with_scores: bool) -> bool:
    return format in ("labeled-list", "flag-embedding") or (with_scores and format in ("triplet", "n-tuple"))
