"""The first step of mining: a search for each block of anchors, which can run in any process and in any order."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hardneg.miners.negatives.auction import ScoredLists
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.negatives.neighbours import BoundedResult, NegativeSearch
from hardneg.miners.negatives.selection import Selection
from hardneg.miners.relations.known_pairs import find_sorted
from hardneg.miners.relations.places import CROWD
from hardneg.miners.relations.relation import UNKNOWN
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import IndexKind, Metric

BLOCK = 4096  # anchors in one search

# What can take a candidate away: its relation to the anchor, or one of the filters of a `Selection`.
SELECTION_FILTERS = ("margin", "band", "max_score", "min_score", "rank_window", "per_identity")
FILTERS = ("positive", "unknown", *SELECTION_FILTERS)

# Why an anchor got fewer negatives than were asked for. The first stands for an anchor that got them all.
REASONS = ("", "too_few_candidates", "no_positive", "one_to_one", *SELECTION_FILTERS)


class MinedNegatives(NamedTuple):
    """The negatives of A anchors.

    Attributes:
        negatives: [A, K] references, hardest first, with -1 at the end of a short list.
        scores: [A, K] their float32 scores, with minus infinity in the empty places.
        reasons: [A] why each list is short, as an index into `REASONS`. It is 0 for a full list.
        removed: For each of `FILTERS`, how many candidates it took away ahead of those that were kept. A floor
            counts once for each list that it ended.
    """

    negatives: np.ndarray
    scores: np.ndarray
    reasons: np.ndarray
    removed: np.ndarray


class Bound(NamedTuple):
    """A floor or a ceiling on the scores of each of A anchors' negatives.

    Attributes:
        scores: [A] the bounds, which are infinite where no filter sets one.
        filters: [A] the name of the filter that set each, or "".
    """

    scores: np.ndarray
    filters: np.ndarray


class AnchorBlock(NamedTuple):
    """Some anchors, with all that a search for them needs.

    Attributes:
        rows: [B] which queries they are.
        queries: [B, D] their vectors.
        positive_scores: [B] the score of each one's positive, or NaN if it has none.
    """

    rows: np.ndarray
    queries: np.ndarray
    positive_scores: np.ndarray


@dataclass(frozen=True)
class Anchors:
    """All the queries to mine for.

    Attributes:
        rows: [A] which queries they are.
        queries: [Q, D] the vectors of all queries, anchors or not. They are read a block at a time.
        positive_scores: [A] the score of each anchor's positive, or NaN if it has none.
    """

    rows: np.ndarray
    queries: Any
    positive_scores: np.ndarray

    def block(self, places: slice | np.ndarray) -> AnchorBlock:
        """Return the anchors at these places in `rows`, with their vectors."""
        rows = self.rows[places]
        return AnchorBlock(rows, self.queries[rows], self.positive_scores[places])

    def spans(self) -> list[slice]:
        """Return the slices that cut `rows` into blocks of `BLOCK` anchors."""
        return [slice(start, start + BLOCK) for start in range(0, len(self.rows), BLOCK)]

    def blocks(self) -> Iterator[AnchorBlock]:
        """Return the block of each of `spans`, one at a time."""
        return map(self.block, self.spans())


def candidates_for(relations: Relations, candidates: np.ndarray, selection: Selection) -> CandidateSet:
    """Return the set that `selection` should search, out of the references `candidates`.

    Each content has one column, except in an assignment, which may use a content once for each row that has it.
    """
    return CandidateSet.of(relations, candidates, distinct=selection.method != "assignment")


class NegativeMiner:
    """Lists the candidates that pass a selection's filters. `select_jointly` then makes the final choice.

    Args:
        selection: The method and its filters.
        candidate_set: The C references that negatives are drawn from.
        references: [C, D] their vectors, in the order of the set's columns.
        metric: How vectors are compared.
        index: `exact`, or faiss's `ivf` or `hnsw`.
        device: Where the search runs.
    """

    def __init__(
        self,
        selection: Selection,
        candidate_set: CandidateSet,
        references: np.ndarray,
        metric: Metric,
        index: IndexKind = "exact",
        device: Any = None,
    ) -> None:
        self.selection = selection
        self.candidate_set = candidate_set
        self.references = references
        self.metric = metric
        self.index = index
        self.device = device

    @cached_property
    def neighbours(self) -> NegativeSearch:
        """The search over the candidates. Its index is built on first use."""
        return NegativeSearch(self.candidate_set, self.references, self.metric, self.index, self.device)

    def search(self, block: AnchorBlock) -> MinedNegatives:
        """Return up to `selection.depth` eligible candidates for each anchor, in the order of preference.

        The result's `negatives` are columns of the candidate set, and its `reasons` say what would end each list if
        more were needed. `select_jointly` turns both into their final form.
        """
        skip = self.selection.min_rank - 1
        floors, ceilings = self.bounds(block.positive_scores)
        depth = skip + self.selection.depth
        result = self.neighbours.search(block.rows, block.queries, depth, floors.scores, ceilings.scores)
        reasons = self._reasons(block, result, floors, ceilings)
        removed = self._removed(block, result, floors, ceilings)

        columns = result.found.columns[:, skip:]
        scores = result.found.scores[:, skip:]
        if self.selection.method == "dss":
            columns, scores = self._draw_from_pool(columns, scores, int(block.rows[0]))
        return MinedNegatives(columns, scores, reasons, removed)

    def bounds(self, positive_scores: np.ndarray) -> tuple[Bound, Bound]:
        """Return the highest floor and the lowest ceiling of each anchor, given its positive's score or NaN."""
        floors_by_filter, ceilings_by_filter = self.selection.bounds(positive_scores, self.metric)
        floors = _tightest(floors_by_filter, len(positive_scores), is_floor=True)
        ceilings = _tightest(ceilings_by_filter, len(positive_scores), is_floor=False)
        if self.selection.method == "semi-hard":
            ceilings.scores[np.isnan(positive_scores)] = -np.inf  # without a positive, nothing is semi-hard
        return floors, ceilings

    def limits(self, block: AnchorBlock) -> tuple[np.ndarray, np.ndarray]:
        """Return the [B] lowest and the [B] highest score that each anchor's negatives may have."""
        floors, ceilings = self.bounds(block.positive_scores)
        return floors.scores, ceilings.scores

    def _reasons(self, block: AnchorBlock, result: BoundedResult, floors: Bound, ceilings: Bound) -> np.ndarray:
        """[B] what ends each anchor's list, as an index into `REASONS`. A later rule overrides an earlier one."""
        columns = result.found.columns
        is_short = columns[:, -1] < 0
        reasons = np.full(len(columns), "too_few_candidates", object)

        # A ceiling is only to blame if a negative lies above it, which a search without the ceiling shows.
        unsure = np.flatnonzero(is_short & ~result.hit_floor & (result.above_ceiling > 0))
        if len(unsure):
            hardest = self.neighbours.search(block.rows[unsure], block.queries[unsure], 1).found.columns[:, 0]
            reasons[unsure] = np.where(hardest == columns[unsure, 0], reasons[unsure], ceilings.filters[unsure])

        reasons[result.hit_floor] = floors.filters[result.hit_floor]
        if self.selection.min_rank > 1:
            enough_without_window = columns[:, self.selection.negatives - 1] >= 0
            reasons[enough_without_window] = "rank_window"
        reasons[ceilings.scores == -np.inf] = "no_positive"
        reasons[~is_short] = "rank_window" if self.selection.max_rank else ""
        return np.array([REASONS.index(reason) for reason in reasons], np.int8)

    def _removed(self, block: AnchorBlock, result: BoundedResult, floors: Bound, ceilings: Bound) -> np.ndarray:
        """How many candidates each of `FILTERS` took away from the block's anchors."""
        found = result.found
        positive_in_groups, unknown_in_groups = self._skipped_as_groups(block.rows)
        removed: dict[str, Any] = dict.fromkeys(FILTERS, 0)
        removed["positive"] = found.positive.sum() + positive_in_groups
        removed["unknown"] = found.unknown.sum() + unknown_in_groups
        removed["rank_window"] = (found.columns[:, : self.selection.min_rank - 1] >= 0).sum()
        ended_by_floor = result.hit_floor & (found.columns[:, -1] < 0)
        admits_any = ceilings.scores > -np.inf
        for name in FILTERS:
            removed[name] += result.above_ceiling[(ceilings.filters == name) & admits_any].sum()
            removed[name] += (ended_by_floor & (floors.filters == name)).sum()
        return np.array(list(removed.values()), np.int64)

    def _skipped_as_groups(self, anchors: np.ndarray) -> tuple[int, int]:
        """How many positive and how many unknown candidates the search passed over as whole groups."""
        relations = self.candidate_set.relations
        groups, first_columns, sizes = self._groups
        places = find_sorted(groups, relations.skipped_groups(anchors))
        anchors = anchors[places >= 0]
        places = places[places >= 0]
        counts = sizes[places]
        if not relations.two_views:
            counts = counts - 1  # a row is no candidate of its own
        examples = self.candidate_set.rows[first_columns[places]]
        is_unknown = (counts > CROWD) & (examples != anchors) & (relations.between(anchors, examples) == UNKNOWN)
        return counts[~is_unknown].sum(), counts[is_unknown].sum()

    @cached_property
    def _groups(self) -> tuple[np.ndarray, ...]:
        """The candidates' groups, the first column of each, and their sizes."""
        groups = self.candidate_set.relations.reference_groups[self.candidate_set.rows]
        return np.unique(groups, return_index=True, return_counts=True)

    def _draw_from_pool(self, columns: np.ndarray, scores: np.ndarray, first_row: int) -> ScoredLists:
        """The lists in the order of `dss`: the hardest for half of the negatives, and then the rest at random."""
        hardest_count = (self.selection.negatives + 1) // 2
        sort_keys = np.random.default_rng([self.selection.seed, first_row]).random(columns.shape)
        sort_keys[:, :hardest_count] = -np.inf
        sort_keys[columns < 0] = np.inf
        order = np.argsort(sort_keys, axis=1, kind="stable")
        if not self.selection.per_identity:  # under a cap, the rest of the pool stands in for refused pairs
            order = order[:, : self.selection.negatives]
        return np.take_along_axis(columns, order, axis=1), np.take_along_axis(scores, order, axis=1)


def _tightest(by_filter: dict[str, np.ndarray], anchor_count: int, is_floor: bool) -> Bound:
    """For each anchor, the highest of the filters' floors or the lowest of their ceilings."""
    unbounded = np.full(anchor_count, -np.inf if is_floor else np.inf)
    scores = np.array([unbounded, *by_filter.values()])
    names = np.array(["", *by_filter], object)
    tightest = scores.argmax(axis=0) if is_floor else scores.argmin(axis=0)
    return Bound(scores[tightest, np.arange(anchor_count)], names[tightest])
