"""Searches anchors in blocks, which can be done anywhere and in any order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hardneg.miners.auction import Lists
from hardneg.miners.gallery import Gallery
from hardneg.miners.neighbours import Neighbours
from hardneg.miners.relations import Relations
from hardneg.miners.search import Method, Metric
from hardneg.miners.selection import Selection

BLOCK = 4096  # anchors
FILTERS = ("positive", "unknown", "margin", "band", "max_score", "min_score", "rank_window", "per_identity")
REASONS = ("", "too_few_candidates", "no_positive", "one_to_one", *FILTERS[2:])


class Mined(NamedTuple):
    """For each anchor: rows and scores, hardest first and padded with -1, and why it fell short, out of `REASONS`.

    `removed` counts, for each of `FILTERS`, the candidates that it took away ahead of those that were kept. A floor
    counts once for each list that it ended.
    """

    negatives: np.ndarray
    scores: np.ndarray
    reasons: np.ndarray
    removed: np.ndarray


def gallery_for(relations: Relations, candidates: np.ndarray, selection: Selection) -> Gallery:
    """An assignment may use a content once for each row that has it."""
    return Gallery.of(relations, candidates, distinct=selection.method != "assignment")


@dataclass(frozen=True)
class Anchors:
    """Rows to mine for. `queries` has a vector for every row of the table, and is read a block at a time."""

    rows: np.ndarray
    queries: Any
    positive_scores: np.ndarray

    def block(self, at: Any) -> Block:
        return Block(self.rows[at], self.queries[self.rows[at]], self.positive_scores[at])

    def spans(self) -> list[slice]:
        return [slice(start, start + BLOCK) for start in range(0, len(self.rows), BLOCK)]

    def blocks(self) -> Any:
        return map(self.block, self.spans())


class Block(NamedTuple):
    rows: np.ndarray
    queries: np.ndarray
    positive_scores: np.ndarray


class Miner:
    """`references` are the vectors of the gallery's columns."""

    def __init__(
        self,
        selection: Selection,
        gallery: Gallery,
        references: np.ndarray,
        metric: Metric,
        index: Method = "exact",
        device: Any = None,
    ) -> None:
        self.selection, self.gallery, self.references, self.metric = selection, gallery, references, metric
        self.index, self.device = index, device
        self.identities = gallery.relations.identities
        self.sizes = np.bincount(self.identities[gallery.rows], minlength=self.identities.max() + 2)

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self.gallery, self.references, self.metric, self.index, self.device)

    def limits(self, block: Block) -> list[np.ndarray]:
        """The anchors' floors and ceilings."""
        return [bound for bound, _ in self.bounds(block.positive_scores)]

    def search(self, block: Block) -> Mined:
        """Each anchor's eligible columns in the order of preference, and what ends its list if that is short."""
        selection, skip = self.selection, self.selection.min_rank - 1
        (floors, floor_names), (ceilings, ceiling_names) = self.bounds(block.positive_scores)
        found, above, floored = self.neighbours.search(
            block.rows, block.queries, skip + selection.depth, floors, ceilings
        )
        columns, scores = found.columns[:, skip:], found.scores[:, skip:]
        short, skipped = columns[:, -1] < 0, (found.columns[:, :skip] >= 0).sum(axis=1)

        reasons = np.full(len(columns), "too_few_candidates", object)
        if len(ask := np.flatnonzero(short & ~floored & (above > 0))):  # is any of those above a negative?
            best = self.neighbours.search(block.rows[ask], block.queries[ask], 1)[0].columns[:, 0]
            reasons[ask] = np.where(best == found.columns[ask, 0], reasons[ask], ceiling_names[ask])
        reasons[(skipped > 0) & (found.columns[:, selection.negatives - 1] >= 0)] = "rank_window"
        reasons[floored] = np.where(reasons[floored] == "rank_window", "rank_window", floor_names[floored])
        reasons[ceilings == -np.inf], reasons[~short] = "no_positive", "rank_window" if selection.max_rank else ""

        removed = dict.fromkeys(FILTERS, 0) | {"unknown": found.unknown.sum(), "rank_window": skipped.sum()}
        removed["positive"] = (
            found.positive.sum() + self.sizes[self.gallery.relations.barred_identities(block.rows)].sum()
        )
        if not self.gallery.relations.two_views:  # a row is no candidate of its own
            removed["positive"] -= (self.sizes[self.gallery.relations.barred_identities(block.rows)] > 0).sum()
        for name in FILTERS:
            removed[name] += above[(ceiling_names == name) & (ceilings > -np.inf)].sum()
            removed[name] += (floored & short & (floor_names == name)).sum()
        if selection.method == "dss":
            columns, scores = self._drawn(columns, scores, int(block.rows[0]))
        codes = np.array([REASONS.index(reason) for reason in reasons], np.int8)
        return Mined(columns, scores, codes, np.array(list(removed.values()), np.int64))

    def bounds(self, positive_scores: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each anchor's floor and ceiling, with the filters that set them."""
        bounds = []
        for sign, filters in zip((-1, 1), self.selection.bounds(positive_scores), strict=True):
            values = np.array([np.full(len(positive_scores), sign * np.inf), *filters.values()]) * sign
            bounds.append((values.min(axis=0) * sign, np.array(["", *filters], object)[values.argmin(axis=0)]))
        if self.selection.method == "semi-hard":
            bounds[1][0][np.isnan(positive_scores)] = -np.inf
        return bounds

    def _drawn(self, columns: np.ndarray, scores: np.ndarray, first_row: int) -> Lists:
        draws = np.random.default_rng([self.selection.seed, first_row]).random(columns.shape)
        draws[:, : (self.selection.negatives + 1) // 2] = -1
        order = np.argsort(np.where(columns < 0, 2, draws), axis=1, kind="stable")
        order = order if self.selection.per_identity else order[:, : self.selection.negatives]
        return np.take_along_axis(columns, order, axis=1), np.take_along_axis(scores, order, axis=1)
