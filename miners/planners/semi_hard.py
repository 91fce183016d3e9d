"""A pool of semi-hard negatives from the whole training set."""

from dataclasses import dataclass

import numpy as np

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.in_batch import refuse_empty_band
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.negatives.caps import packed_left, within_cap
from hardneg.miners.negatives.miner import AnchorBlock, NegativeMiner
from hardneg.miners.negatives.positive_scores import nearest_positives
from hardneg.miners.negatives.selection import Selection
from hardneg.miners.planners.base import Epoch, RefreshingPlanner, at_least_one, k_within_pool
from hardneg.miners.planners.packing import pack


@dataclass(frozen=True)
class SemiHard(RefreshingPlanner):
    """Packs each anchor with the closest negatives that lie strictly beyond its positive, within `margin`.

    The positive is the row's own reference or, with one view, its nearest positive. A row whose band is empty
    gets no negatives from the pool, and is counted. With the cosine metric, distances are between unit vectors.

    Args:
        margin: the band's width.
        pool: how many negatives are kept for each row.
        k: how many of them an anchor brings into its batch.
        per_identity: the most pairs of a pool that one identity may be in, at either end. By default, what it
            would be in if full pools were spread evenly.
        switch_epoch: the first epoch with a pool. Batches are random before it.
        refresh_every: how many epochs a pool serves.
    """

    margin: float = 0.2
    pool: int = 16
    k: int = 8
    per_identity: int | None = None
    switch_epoch: int = 3
    refresh_every: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least_one(self, "per_identity")
        k_within_pool(self)
        refuse_empty_band(self.margin)

    def stage(self, epoch: int) -> str:
        return "random" if epoch < self.switch_epoch else "pool"

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        every = np.arange(len(epoch.relations))
        selection = Selection(self.pool, "semi-hard", band=self.margin, band_in="distance")
        miner = NegativeMiner(selection, CandidateSet(epoch.relations, every), table.references, table.metric)
        positive_scores = nearest_positives(table, epoch.relations, rows, every)[1]
        return miner.search(AnchorBlock(rows, table.queries_of(rows), positive_scores)).negatives

    def settle(self, epoch: Epoch, table: Embeddings, lists: np.ndarray) -> np.ndarray:
        identities = np.append(epoch.relations.reference_identities, -1)
        sizes = np.bincount(identities[:-1])
        room = 2 * self.pool * sizes if self.per_identity is None else np.full(len(sizes), self.per_identity)
        taken = within_cap(identities[:-1], identities[lists], np.full(len(lists), self.pool), room, epoch.rng())
        return packed_left(lists, taken, -1)

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), self.lists_for(epoch, neighbours), self.k)
