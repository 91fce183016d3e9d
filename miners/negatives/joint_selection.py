"""The step of mining that needs all anchors' lists at once: the one-to-one assignment, and the cap per identity."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.negatives.auction import ScoredLists, auction
from hardneg.miners.negatives.caps import packed_left, take_within_cap
from hardneg.miners.negatives.miner import FILTERS, REASONS, Anchors, MinedNegatives, NegativeMiner
from hardneg.miners.negatives.neighbours import NegativeSearch
from hardneg.miners.negatives.priced_search import INT32_RANGE, PairScorer, best_negatives

logger = logging.getLogger(__name__)

NO_REASON = REASONS.index("")  # the list is full, and more candidates may lie beyond its end
HARDEST_FIRST_METHODS = ("top", "semi-hard")  # these take the hardest candidates that the filters leave
FLOAT32_SLACK = 1e-5  # more than a float32 score's error, as a share of the anchor's largest score
PAIRS_AT_ONCE = 4096  # when the assigned pairs are scored


def select_jointly(miner: NegativeMiner, anchors: Anchors, blocks: Sequence[MinedNegatives]) -> MinedNegatives:
    """Choose each anchor's final negatives from the lists of all anchors.

    Args:
        miner: The miner that made the lists. It searches again for anchors whose lists run out.
        anchors: All A anchors.
        blocks: What `miner.search` returned for each of `anchors.blocks()`, in order.

    Returns:
        The anchors' [A, selection.negatives] negatives, hardest first. They are now references, and not columns.
    """
    selection = miner.selection
    lists = MinedNegatives(
        negatives=np.concatenate([block.negatives for block in blocks]),
        scores=np.concatenate([block.scores for block in blocks]),
        reasons=np.concatenate([block.reasons for block in blocks]),
        removed=np.array(sum(block.removed for block in blocks)),
    )
    if selection.method == "assignment" and (lists.negatives >= 0).any():
        logger.info("Assigning negatives one to one, in %d rounds.", selection.negatives)
        lists = _OneToOneRounds(miner, anchors, lists).run()
    if selection.per_identity:
        logger.info("Limiting each identity to %d pairs.", selection.per_identity)
        lists = _apply_cap(miner, anchors, lists)

    columns = lists.negatives[:, : selection.negatives]
    scores = lists.scores[:, : selection.negatives]
    # Lists that come straight from the search keep its order, which float64 scores decided.
    if selection.method not in HARDEST_FIRST_METHODS or selection.per_identity:
        order = np.lexsort([columns, -scores])
        columns = np.take_along_axis(columns, order, axis=1)
        scores = np.take_along_axis(scores, order, axis=1)
    is_short = columns[:, -1] < 0
    reasons = np.where(is_short, lists.reasons, NO_REASON)
    return MinedNegatives(miner.candidate_set.rows_of(columns), scores, reasons, lists.removed)


def _limits_for_more(miner: NegativeMiner, anchors: Anchors, lists: MinedNegatives) -> tuple[np.ndarray, np.ndarray]:
    """The floors and ceilings of a search beyond the first lists. They keep out what the rank window skipped."""
    floors, ceilings = miner.bounds(anchors.positive_scores)
    if miner.selection.min_rank == 1:
        return floors.scores, ceilings.scores
    just_above_best = np.nextafter(lists.scores.max(axis=1), np.float32(np.inf))
    return floors.scores, np.minimum(ceilings.scores, just_above_best)


def _apply_cap(miner: NegativeMiner, anchors: Anchors, lists: MinedNegatives) -> MinedNegatives:
    """Keep the pairs that fit the cap. Anchors that it leaves short search again, among identities that have room."""
    selection = miner.selection
    candidate_set = miner.candidate_set
    rng = np.random.default_rng(selection.seed)
    anchor_identities = candidate_set.relations.query_identities[anchors.rows]
    column_identities = candidate_set.relations.reference_identities[candidate_set.rows]
    padded_identities = np.append(column_identities, -1)  # so that column -1 has identity -1
    room = np.full(max(anchor_identities.max(), padded_identities.max()) + 1, selection.per_identity)
    floors, ceilings = _limits_for_more(miner, anchors, lists)

    anchor_count = len(anchors.rows)
    wanted = np.full(anchor_count, selection.negatives)
    kept_columns = np.full((anchor_count, selection.negatives), -1, np.int32)
    kept_scores = np.full((anchor_count, selection.negatives), -np.inf, np.float32)
    columns, scores, reasons, removed = lists
    may_search_again = (reasons == NO_REASON) & (selection.method in HARDEST_FIRST_METHODS)

    pending = np.arange(anchor_count)  # `columns` and `scores` have a list for each of these anchors
    while len(pending):
        still_wanted = wanted[pending]
        taken = take_within_cap(anchor_identities[pending], padded_identities[columns], still_wanted, room, rng)
        kept_so_far = selection.negatives - wanted[pending, None] + taken.cumsum(axis=1)
        destinations = pending[taken.nonzero()[0]], kept_so_far[taken] - 1
        kept_columns[destinations] = columns[taken]
        kept_scores[destinations] = scores[taken]
        wanted[pending] = still_wanted

        refused = ~taken & (columns >= 0) & (kept_so_far < selection.negatives)
        removed[FILTERS.index("per_identity")] += refused.sum()
        reasons[pending[refused.any(axis=1)]] = REASONS.index("per_identity")

        has_room = room[anchor_identities[pending]] > 0
        list_was_full = columns[:, -1] >= 0
        pending = pending[may_search_again[pending] & (still_wanted > 0) & has_room & list_was_full]
        if not len(pending):
            break
        free = np.flatnonzero(room[column_identities] > 0)
        if not len(free):
            break
        block = anchors.block(pending)
        among_free = NegativeSearch(
            candidate_set[free], miner.references[free], miner.metric, miner.index, miner.device
        )
        kept_rows = candidate_set.rows_of(kept_columns[pending])
        found = among_free.search(
            block.rows, block.queries, selection.depth, floors[pending], ceilings[pending], taken=kept_rows
        ).found
        columns = np.append(free, -1)[found.columns]
        scores = found.scores
    return MinedNegatives(kept_columns, kept_scores, reasons, removed)


class _OneToOneRounds:
    """Holds one auction for each negative that an anchor gets. An anchor never gets one content twice."""

    def __init__(self, miner: NegativeMiner, anchors: Anchors, lists: MinedNegatives) -> None:
        self.miner = miner
        self.anchors = anchors
        self.lists = lists
        self.scorer = PairScorer.of(Embeddings(anchors.queries[anchors.rows], miner.references, miner.metric))
        floors, ceilings = _limits_for_more(miner, anchors, lists)
        self.floors = torch.tensor(floors[:, None]).float()
        self.ceilings = torch.tensor(ceilings[:, None]).float()
        candidate_set = miner.candidate_set
        self.column_contents = candidate_set.relations.references.contents[candidate_set.rows]
        self.padded_contents = np.append(self.column_contents, -1)  # so that column -1 has content -1
        self.matches = np.empty((len(anchors.rows), 0), np.int64)  # each finished round adds a column

        # A pair's blur is the int32 product of a random key for its anchor and an odd one for its column.
        key_count = len(anchors.rows) + len(self.padded_contents)
        keys = torch.from_numpy(np.random.default_rng(0).integers(INT32_RANGE // 2, size=key_count, dtype=np.int32))
        self.anchor_keys = keys[: len(anchors.rows)]
        self.column_keys = keys[-len(candidate_set) :] | 1

    def run(self) -> MinedNegatives:
        """Return the assigned columns, in the order of the rounds."""
        rounds = self.miner.selection.negatives
        columns = self.lists.negatives
        values = self.lists.scores.copy()
        has_more = self.lists.reasons == NO_REASON
        beyond = np.where(has_more, values[:, -1], -np.inf)
        span = float(np.ptp(values[columns >= 0])) or 1.0
        for _ in range(rounds):
            won = auction((columns, values), beyond, self._search, len(self.miner.candidate_set), span)
            self.matches = np.column_stack([self.matches, won])
            values[self.padded_contents[columns] == self.padded_contents[won, None]] = -np.inf

        had_enough_candidates = (columns[:, rounds - 1] >= 0) | has_more
        reasons = np.where(had_enough_candidates, REASONS.index("one_to_one"), self.lists.reasons).astype(np.int8)
        is_matched = self.matches >= 0
        return MinedNegatives(
            negatives=packed_left(self.matches, is_matched, -1),
            scores=packed_left(self._match_scores(), is_matched, -np.inf),
            reasons=reasons,
            removed=self.lists.removed,
        )

    def _search(self, bidders: np.ndarray, prices: np.ndarray, blur: float) -> ScoredLists:
        """The search that `auction` asks for. It keeps to the filters, and passes over what earlier rounds gave."""

        def net_values(block: np.ndarray) -> torch.Tensor:
            scores = self.scorer.against_all(block)
            slack = scores.abs().amax(dim=1, keepdim=True) * FLOAT32_SLACK  # rounding must not let in what a bound bars
            barred = (scores > self.ceilings[block] - slack) | (scores < self.floors[block] + slack)
            for won_contents in self.padded_contents[self.matches[block]].T:
                barred |= torch.from_numpy(won_contents[:, None] == self.column_contents)
            scores.add_(self.anchor_keys[block, None] * self.column_keys, alpha=blur / INT32_RANGE)
            return scores.sub_(torch.from_numpy(prices).float()).masked_fill_(barred, -torch.inf)

        depth = self.lists.negatives.shape[1]
        return best_negatives(net_values, bidders, depth, self.miner.candidate_set, self.anchors.rows)

    def _match_scores(self) -> np.ndarray:
        blocks = np.array_split(np.arange(len(self.matches)), 1 + self.matches.size // PAIRS_AT_ONCE)
        return np.concatenate([self.scorer.against_lists(block, self.matches[block]).numpy() for block in blocks])
