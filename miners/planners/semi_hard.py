"""Batches from a pool of semi-hard negatives, mined from the whole training set."""

from dataclasses import dataclass

import numpy as np

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.in_batch import refuse_empty_band
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.negatives.caps import packed_left, take_within_cap
from hardneg.miners.negatives.miner import AnchorBlock, NegativeMiner
from hardneg.miners.negatives.positive_scores import nearest_positives
from hardneg.miners.negatives.selection import Selection
from hardneg.miners.planners.base import Epoch, RefreshingPlanner, check_k_and_pool, refuse_below_one
from hardneg.miners.planners.packing import pack


@dataclass(frozen=True)
class SemiHard(RefreshingPlanner):
    """Packs each anchor with the closest negatives that are further from it than its positive, by less than `margin`.

    The positive is the row's own reference or, with one view, its nearest positive. A row with no negative in that
    band gets none from the pool, and is counted in the metric `rows_without_negatives`. With the cosine metric,
    distances are between unit vectors.

    Args:
        margin: The band's width.
        pool: How many negatives are kept for each row.
        k: How many of them an anchor brings into its batch.
        per_identity: The most mined pairs that one identity may be in, as the anchor or as the negative. By default,
            as many as it would be in if every list were full and all rows were used equally often.
        switch_epoch: The first epoch with a pool. Batches are random before it.
        refresh_every: How many epochs a pool serves.

    Raises:
        InputError: If `margin` leaves no band, another number is below 1, or `k` exceeds `pool`.
    """

    margin: float = 0.2
    pool: int = 16
    k: int = 8
    per_identity: int | None = None
    switch_epoch: int = 3
    refresh_every: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_below_one(self, "per_identity")
        check_k_and_pool(self)
        refuse_empty_band(self.margin)

    def stage(self, epoch: int) -> str:
        """Return `random` before `switch_epoch`, and `pool` from then on."""
        return "random" if epoch < self.switch_epoch else "pool"

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        """Return up to `pool` semi-hard negatives for each of `rows`, hardest first."""
        all_rows = np.arange(len(epoch.relations))
        selection = Selection(self.pool, "semi-hard", band=self.margin, band_in="distance")
        miner = NegativeMiner(selection, CandidateSet(epoch.relations, all_rows), table.references, table.metric)
        _, positive_scores = nearest_positives(table, epoch.relations, rows, all_rows)
        return miner.search(AnchorBlock(rows, table.queries_of(rows), positive_scores)).negatives

    def settle(self, epoch: Epoch, table: Embeddings, lists: np.ndarray) -> np.ndarray:
        """Return `lists` without the pairs that would take an identity over `per_identity`."""
        identities = epoch.relations.reference_identities
        identity_sizes = np.bincount(identities)
        if self.per_identity is None:
            room = 2 * self.pool * identity_sizes  # a row is in `pool` pairs as the anchor, and as many as the negative
        else:
            room = np.full(len(identity_sizes), self.per_identity)
        listed_identities = np.append(identities, -1)[lists]  # an empty place stays -1
        wanted = np.full(len(lists), self.pool)
        taken = take_within_cap(identities, listed_identities, wanted, room, epoch.rng())
        return packed_left(lists, taken, -1)

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        """Return random batches or, from `switch_epoch` on, batches of anchors and `k` of their `neighbours`."""
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), self.lists_for(epoch, neighbours), self.k)
