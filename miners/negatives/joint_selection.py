"""What is decided over all anchors' lists together."""

from collections.abc import Sequence

import numpy as np
import torch

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.negatives.auction import ScoredLists, auction
from hardneg.miners.negatives.caps import packed_left, within_cap
from hardneg.miners.negatives.miner import REASONS, Anchors, MinedNegatives, NegativeMiner
from hardneg.miners.negatives.neighbours import NegativeSearch
from hardneg.miners.negatives.priced_search import PairScorer, best_negatives


def select_jointly(miner: NegativeMiner, anchors: Anchors, blocks: Sequence[MinedNegatives]) -> MinedNegatives:
    """Decide what concerns all anchors together: the assignment, and the cap."""
    columns, scores, reasons = (np.concatenate(parts) for parts in list(zip(*blocks, strict=True))[:3])
    removed, wanted = sum(block.removed for block in blocks), miner.selection.negatives
    lists = MinedNegatives(columns, scores, reasons, np.array(removed))
    if miner.selection.method == "assignment" and (columns >= 0).any():
        lists = _assigned(miner, anchors, lists)
    if miner.selection.per_identity:
        lists = _capped(miner, anchors, lists)
    order = np.lexsort([lists.negatives[:, :wanted], -lists.scores[:, :wanted]])
    if miner.selection.method in ("top", "semi-hard") and not miner.selection.per_identity:
        order = np.sort(order)  # float64 has ordered them
    columns, scores = (np.take_along_axis(part, order, axis=1) for part in lists[:2])
    return MinedNegatives(
        miner.candidate_set.rows_of(columns), scores, lists.reasons * (columns[:, -1] < 0), lists.removed
    )


def _further(miner: NegativeMiner, anchors: Anchors, lists: MinedNegatives) -> tuple[np.ndarray, np.ndarray]:
    """Bounds for looking beyond the first lists. The ceiling keeps out what the rank window skipped."""
    (floors, _), (ceilings, _) = miner.bounds(anchors.positive_scores)
    if miner.selection.min_rank > 1:
        ceilings = np.minimum(ceilings, np.nextafter(lists.scores.max(axis=1), np.float32(np.inf)))
    return floors, ceilings


def _capped(miner: NegativeMiner, anchors: Anchors, lists: MinedNegatives) -> MinedNegatives:
    """Anchors that the cap leaves short search again, among the identities that still have room."""
    selection = miner.selection
    relations = miner.candidate_set.relations
    rng = np.random.default_rng(selection.seed)
    own = relations.query_identities[anchors.rows]
    identities = np.append(relations.reference_identities[miner.candidate_set.rows], -1)
    room = np.full(max(own.max(), identities.max()) + 2, selection.per_identity)
    wanted = np.full(len(own), selection.negatives)
    kept, values = np.full((len(own), wanted[0]), -1, np.int32), np.full((len(own), wanted[0]), -np.inf, "f4")
    (floors, ceilings), (columns, scores, reasons, removed) = _further(miner, anchors, lists), lists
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
        block = anchors.block(at)
        others = NegativeSearch(
            miner.candidate_set[free], miner.references[free], miner.metric, miner.index, miner.device
        )
        found = others.search(
            *block[:2], selection.depth, floors[at], ceilings[at], miner.candidate_set.rows_of(kept[at])
        )
        columns, scores = np.append(free, -1)[found[0].columns], found[0].scores
    return MinedNegatives(kept, values, reasons, removed)


def _assigned(miner: NegativeMiner, anchors: Anchors, lists: MinedNegatives) -> MinedNegatives:
    """Round by round. An anchor never gets one content twice."""
    scorer = PairScorer.of(Embeddings(anchors.queries[anchors.rows], miner.references, miner.metric))
    floors, ceilings = (torch.tensor(bound[:, None]).float() for bound in _further(miner, anchors, lists))
    contents = np.append(miner.candidate_set.relations.references.contents[miner.candidate_set.rows], -1)
    columns, values = lists.negatives, lists.scores.copy()
    beyond = np.where(lists.reasons == 0, values[:, -1], -np.inf)
    span, matches = float(np.ptp(values[columns >= 0])) or 1.0, np.empty((len(columns), 0), np.int64)
    words = torch.from_numpy(np.random.default_rng(0).integers(2**31, size=len(columns) + len(contents), dtype="i4"))

    def search(at: np.ndarray, prices: np.ndarray, blur: float) -> ScoredLists:
        def score(block: np.ndarray) -> torch.Tensor:
            scores = scorer.block(block)
            slack = scores.abs().amax(dim=1, keepdim=True) * 1e-5  # float32 must not let in what a bound bars
            barred = (scores > ceilings[block] - slack) | (scores < floors[block] + slack)
            for used in contents[matches[block]].T:
                barred |= torch.from_numpy(used[:, None] == contents[:-1])
            scores.add_(words[block, None] * (words[-len(prices) :] | 1), alpha=blur / 2**32)
            return scores.sub_(torch.from_numpy(prices).float()).masked_fill_(barred, -torch.inf)

        return best_negatives(score, at, columns.shape[1], miner.candidate_set, anchors.rows)

    for _ in range(miner.selection.negatives):
        match = auction((columns, values), beyond, search, len(miner.candidate_set), span)
        matches = np.column_stack([matches, match])
        values[contents[columns] == contents[match, None]] = -np.inf
    blocks = np.array_split(np.arange(len(matches)), 1 + matches.size // 4096)
    scores = np.concatenate([scorer.pairs(at, matches[at]).numpy() for at in blocks])
    enough = (columns[:, miner.selection.negatives - 1] >= 0) | (lists.reasons == 0)
    reasons = np.where(enough, REASONS.index("one_to_one"), lists.reasons).astype(np.int8)
    return MinedNegatives(
        packed_left(matches, matches >= 0, -1), packed_left(scores, matches >= 0, -np.inf), reasons, lists[3]
    )
