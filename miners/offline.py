"""Mines negatives for a whole table, in blocks of anchors that can be searched anywhere and in any order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from hardneg.miners.adjusted import Scorer, best_negatives
from hardneg.miners.auction import Lists, auction
from hardneg.miners.caps import packed_left, within_cap
from hardneg.miners.errors import InputError
from hardneg.miners.gallery import Gallery
from hardneg.miners.neighbours import Neighbours
from hardneg.miners.planners import Embeddings
from hardneg.miners.positives import nearest_positives
from hardneg.miners.relations import Relations
from hardneg.miners.search import Method, Metric
from hardneg.miners.search.vectors import as_matrix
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


def mine(table: Embeddings, relations: Relations, selection: Selection, index: Method = "exact") -> Mined:
    """Negatives for every row. If enough eligible ones exist anywhere in the table, a row gets them.

    >>> points = np.array([[0.0], [1.0], [1.5], [4.0]])
    >>> mined = mine(Embeddings(points, points, "euclidean"), Relations(4, labels=list("aabc")), Selection(2))
    >>> mined.negatives[1].tolist(), REASONS[mined.reasons[1]]
    ([3, -1], 'margin')
    """
    table.check(relations)
    sides = as_matrix(table.queries, "queries"), as_matrix(table.references, "references")
    if sides[0].shape[1] != sides[1].shape[1]:
        raise InputError(f"Queries have {sides[0].shape[1]} dimensions, but references have {sides[1].shape[1]}.")
    queries, references = ((s.float() if s.itemsize < 4 else s).cpu().numpy() for s in sides)
    table, rows = Embeddings(queries, references, table.metric), np.arange(len(relations))
    gallery = gallery_for(relations, rows, selection)
    miner = Miner(selection, gallery, table.references[gallery.rows], table.metric, index)
    anchors = Anchors(rows, table.queries, nearest_positives(table, relations, rows, rows)[1])
    return miner.settle(anchors, [miner.search(block) for block in anchors.blocks()])


def gallery_for(relations: Relations, candidates: np.ndarray, selection: Selection) -> Gallery:
    """An assignment may use a content once for each row that has it."""
    return Gallery.of(relations, candidates, distinct=selection.method != "assignment")


@dataclass(frozen=True)
class Anchors:
    """Rows to mine for. `queries` has a vector for every row of the table, and is read a block at a time."""

    rows: np.ndarray
    queries: Any
    positive_scores: np.ndarray

    def block(self, at: Any) -> "Block":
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
        return [bound for bound, _ in self._bounds(block.positive_scores)]

    def search(self, block: Block) -> Mined:
        """Each anchor's eligible columns in the order of preference, and what ends its list if that is short."""
        selection, skip = self.selection, self.selection.min_rank - 1
        (floors, floor_names), (ceilings, ceiling_names) = self._bounds(block.positive_scores)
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

    def settle(self, anchors: Anchors, blocks: Sequence[Mined]) -> Mined:
        """Decide what concerns all anchors together: the assignment, and the cap."""
        columns, scores, reasons = (np.concatenate(parts) for parts in list(zip(*blocks, strict=True))[:3])
        removed, wanted = sum(block.removed for block in blocks), self.selection.negatives
        lists = Mined(columns, scores, reasons, np.array(removed))
        if self.selection.method == "assignment" and (columns >= 0).any():
            lists = self._assigned(anchors, lists)
        if self.selection.per_identity:
            lists = self._capped(anchors, lists)
        order = np.lexsort([lists.negatives[:, :wanted], -lists.scores[:, :wanted]])
        if self.selection.method in ("top", "semi-hard") and not self.selection.per_identity:
            order = np.sort(order)  # float64 has ordered them
        columns, scores = (np.take_along_axis(part, order, axis=1) for part in lists[:2])
        return Mined(self.gallery.rows_of(columns), scores, lists.reasons * (columns[:, -1] < 0), lists.removed)

    def _bounds(self, positive_scores: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each anchor's floor and ceiling, with the filters that set them."""
        bounds = []
        for sign, filters in zip((-1, 1), self.selection.bounds(positive_scores), strict=True):
            values = np.array([np.full(len(positive_scores), sign * np.inf), *filters.values()]) * sign
            bounds.append((values.min(axis=0) * sign, np.array(["", *filters], object)[values.argmin(axis=0)]))
        if self.selection.method == "semi-hard":
            bounds[1][0][np.isnan(positive_scores)] = -np.inf
        return bounds

    def _further(self, anchors: Anchors, lists: Mined) -> tuple[np.ndarray, np.ndarray]:
        """Bounds for looking beyond the first lists. The ceiling keeps out what the rank window skipped."""
        (floors, _), (ceilings, _) = self._bounds(anchors.positive_scores)
        if self.selection.min_rank > 1:
            ceilings = np.minimum(ceilings, np.nextafter(lists.scores.max(axis=1), np.float32(np.inf)))
        return floors, ceilings

    def _drawn(self, columns: np.ndarray, scores: np.ndarray, first_row: int) -> Lists:
        draws = np.random.default_rng([self.selection.seed, first_row]).random(columns.shape)
        draws[:, : (self.selection.negatives + 1) // 2] = -1
        order = np.argsort(np.where(columns < 0, 2, draws), axis=1, kind="stable")
        order = order if self.selection.per_identity else order[:, : self.selection.negatives]
        return np.take_along_axis(columns, order, axis=1), np.take_along_axis(scores, order, axis=1)

    def _capped(self, anchors: Anchors, lists: Mined) -> Mined:
        """Anchors that the cap leaves short search again, among the identities that still have room."""
        selection, own, rng = self.selection, self.identities[anchors.rows], np.random.default_rng(self.selection.seed)
        identities = np.append(self.identities[self.gallery.rows], -1)
        room, wanted = np.full(len(self.sizes), selection.per_identity), np.full(len(own), selection.negatives)
        kept, values = np.full((len(own), wanted[0]), -1, np.int32), np.full((len(own), wanted[0]), -np.inf, "f4")
        (floors, ceilings), (columns, scores, reasons, removed) = self._further(anchors, lists), lists
        at, more = np.arange(len(own)), (reasons == 0) & (selection.method in ("top", "semi-hard"))
        while len(at):
            left = wanted[at]
            taken = within_cap(own[at], identities[columns], left, room, rng)
            place = selection.negatives - wanted[at, None] + taken.cumsum(axis=1)
            refused = ~taken & (columns >= 0) & (place < selection.negatives)
            to = at[taken.nonzero()[0]], place[taken] - 1
            kept[to], values[to], wanted[at] = columns[taken], scores[taken], left
            removed[-1] += refused.sum()
            reasons[at[refused.any(axis=1)]] = REASONS.index("per_identity")
            at = at[more[at] & (left > 0) & (room[own[at]] > 0) & (columns[:, -1] >= 0)]
            if not len(at) or not len(free := np.flatnonzero(room[identities[:-1]] > 0)):
                break
            block, others = anchors.block(at), Neighbours(self.gallery[free], self.references[free], self.metric)
            found = others.search(*block[:2], selection.depth, floors[at], ceilings[at], self.gallery.rows_of(kept[at]))
            columns, scores = np.append(free, -1)[found[0].columns], found[0].scores
        return Mined(kept, values, reasons, removed)

    def _assigned(self, anchors: Anchors, lists: Mined) -> Mined:
        """Round by round. An anchor never gets one content twice."""
        scorer = Scorer.of(Embeddings(anchors.queries[anchors.rows], self.references, self.metric))
        floors, ceilings = (torch.tensor(bound[:, None]).float() for bound in self._further(anchors, lists))
        contents = np.append(self.gallery.relations.candidate_contents[self.gallery.rows], -1)
        columns, values = lists.negatives, lists.scores.copy()
        beyond = np.where(lists.reasons == 0, values[:, -1], -np.inf)
        span, matches = float(np.ptp(values[columns >= 0])) or 1.0, np.empty((len(columns), 0), np.int64)
        words = torch.from_numpy(
            np.random.default_rng(0).integers(2**31, size=len(columns) + len(contents), dtype="i4")
        )

        def search(at: np.ndarray, prices: np.ndarray, blur: float) -> Lists:
            def score(block: np.ndarray) -> torch.Tensor:
                scores = scorer.block(block)
                slack = scores.abs().amax(dim=1, keepdim=True) * 1e-5  # float32 must not let in what a bound bars
                barred = (scores > ceilings[block] - slack) | (scores < floors[block] + slack)
                for used in contents[matches[block]].T:
                    barred |= torch.from_numpy(used[:, None] == contents[:-1])
                scores.add_(words[block, None] * (words[-len(prices) :] | 1), alpha=blur / 2**32)
                return scores.sub_(torch.from_numpy(prices).float()).masked_fill_(barred, -torch.inf)

            return best_negatives(score, at, columns.shape[1], self.gallery, anchors.rows)

        for _ in range(self.selection.negatives):
            match = auction((columns, values), beyond, search, len(self.gallery), span)
            matches = np.column_stack([matches, match])
            values[contents[columns] == contents[match, None]] = -np.inf
        blocks = np.array_split(np.arange(len(matches)), 1 + matches.size // 4096)
        scores = np.concatenate([scorer.pairs(at, matches[at]).numpy() for at in blocks])
        enough = (columns[:, self.selection.negatives - 1] >= 0) | (lists.reasons == 0)
        reasons = np.where(enough, REASONS.index("one_to_one"), lists.reasons).astype(np.int8)
        return Mined(
            packed_left(matches, matches >= 0, -1), packed_left(scores, matches >= 0, -np.inf), reasons, lists[3]
        )
