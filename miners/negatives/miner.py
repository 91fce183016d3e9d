"""Searches anchors in blocks, which can be done anywhere and in any order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hardneg.miners.negatives.auction import ScoredLists
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.negatives.neighbours import NegativeSearch
from hardneg.miners.negatives.selection import Selection
from hardneg.miners.relations.known_pairs import find_sorted
from hardneg.miners.relations.places import CROWD
from hardneg.miners.relations.relation import UNKNOWN
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import IndexKind, Metric

BLOCK = 4096  # anchors
FILTERS = ("positive", "unknown", "margin", "band", "max_score", "min_score", "rank_window", "per_identity")
REASONS = ("", "too_few_candidates", "no_positive", "one_to_one", *FILTERS[2:])


class MinedNegatives(NamedTuple):
    """For each anchor: rows and scores, hardest first and padded with -1, and why it fell short, out of `REASONS`.

    `removed` counts, for each of `FILTERS`, the candidates that it took away ahead of those that were kept. A floor
    counts once for each list that it ended.
    """

    negatives: np.ndarray
    scores: np.ndarray
    reasons: np.ndarray
    removed: np.ndarray


def candidates_for(relations: Relations, candidates: np.ndarray, selection: Selection) -> CandidateSet:
    """An assignment may use a content once for each row that has it."""
    return CandidateSet.of(relations, candidates, distinct=selection.method != "assignment")


@dataclass(frozen=True)
class Anchors:
    """Rows to mine for. `queries` has a vector for every row of the table, and is read a block at a time."""

    rows: np.ndarray
    queries: Any
    positive_scores: np.ndarray

    def block(self, at: Any) -> AnchorBlock:
        return AnchorBlock(self.rows[at], self.queries[self.rows[at]], self.positive_scores[at])

    def spans(self) -> list[slice]:
        return [slice(start, start + BLOCK) for start in range(0, len(self.rows), BLOCK)]

    def blocks(self) -> Any:
        return map(self.block, self.spans())


class AnchorBlock(NamedTuple):
    rows: np.ndarray
    queries: np.ndarray
    positive_scores: np.ndarray


class NegativeMiner:
    """`references` are the vectors of the candidate_set's columns."""

    def __init__(
        self,
        selection: Selection,
        candidate_set: CandidateSet,
        references: np.ndarray,
        metric: Metric,
        index: IndexKind = "exact",
        device: Any = None,
    ) -> None:
        self.selection, self.candidate_set, self.references, self.metric = selection, candidate_set, references, metric
        self.index, self.device = index, device

    @cached_property
    def neighbours(self) -> NegativeSearch:
        return NegativeSearch(self.candidate_set, self.references, self.metric, self.index, self.device)

    def limits(self, block: AnchorBlock) -> list[np.ndarray]:
        """The anchors' floors and ceilings."""
        return [bound for bound, _ in self.bounds(block.positive_scores)]

    def search(self, block: AnchorBlock) -> MinedNegatives:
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
        removed["positive"] = found.positive.sum()
        for name, count in self._skipped(block.rows).items():
            removed[name] += count
        for name in FILTERS:
            removed[name] += above[(ceiling_names == name) & (ceilings > -np.inf)].sum()
            removed[name] += (floored & short & (floor_names == name)).sum()
        if selection.method == "dss":
            columns, scores = self._drawn(columns, scores, int(block.rows[0]))
        codes = np.array([REASONS.index(reason) for reason in reasons], np.int8)
        return MinedNegatives(columns, scores, codes, np.array(list(removed.values()), np.int64))

    def _skipped(self, anchors: np.ndarray) -> dict[str, int]:
        """How many positive and unknown candidates the search passed over as whole groups."""
        relations = self.candidate_set.relations
        names, firsts, sizes = self._groups
        places = find_sorted(names, relations.skipped_groups(anchors))
        anchors = anchors[places >= 0]
        places = places[places >= 0]
        counts = sizes[places] - (not relations.two_views)  # a row is no candidate of its own
        examples = self.candidate_set.rows[firsts[places]]
        unknown = (counts > CROWD) & (examples != anchors) & (relations.between(anchors, examples) == UNKNOWN)
        return {"positive": counts[~unknown].sum(), "unknown": counts[unknown].sum()}

    @cached_property
    def _groups(self) -> tuple[np.ndarray, ...]:
        """The candidates' groups, the first column of each, and their sizes."""
        groups = self.candidate_set.relations.reference_groups[self.candidate_set.rows]
        return np.unique(groups, return_index=True, return_counts=True)

    def bounds(self, positive_scores: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each anchor's floor and ceiling, with the filters that set them."""
        bounds = []
        for sign, filters in zip((-1, 1), self.selection.bounds(positive_scores, self.metric), strict=True):
            values = np.array([np.full(len(positive_scores), sign * np.inf), *filters.values()]) * sign
            bounds.append((values.min(axis=0) * sign, np.array(["", *filters], object)[values.argmin(axis=0)]))
        if self.selection.method == "semi-hard":
            bounds[1][0][np.isnan(positive_scores)] = -np.inf
        return bounds

    def _drawn(self, columns: np.ndarray, scores: np.ndarray, first_row: int) -> ScoredLists:
        draws = np.random.default_rng([self.selection.seed, first_row]).random(columns.shape)
        draws[:, : (self.selection.negatives + 1) // 2] = -1
        order = np.argsort(np.where(columns < 0, 2, draws), axis=1, kind="stable")
        order = order if self.selection.per_identity else order[:, : self.selection.negatives]
        return np.take_along_axis(columns, order, axis=1), np.take_along_axis(scores, order, axis=1)
