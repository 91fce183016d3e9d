"""A pool of semi-hard negatives from the whole training set."""

from dataclasses import dataclass

import numpy as np

from hardneg.miners.caps import packed_left, within_cap
from hardneg.miners.gallery import Gallery
from hardneg.miners.neighbours import Neighbours
from hardneg.miners.packing import pack
from hardneg.miners.planners import Embeddings, Epoch, Refreshing, at_least_one, k_within_pool
from hardneg.miners.positives import nearest_positives
from hardneg.miners.search.vectors import TIE
from hardneg.miners.triplets import refuse_empty_band


@dataclass(frozen=True)
class SemiHard(Refreshing):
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
        scores = nearest_positives(table, epoch.relations, rows, every)[1]
        inner = np.sqrt(np.maximum(2 - 2 * scores, 0)) if table.metric == "cosine" else -scores
        outer = 1 - (inner + self.margin) ** 2 / 2 if table.metric == "cosine" else scores - self.margin
        floors, ceilings = outer + TIE * (np.abs(outer) + self.margin), scores - TIE * np.abs(scores) - 1e-300
        neighbours = Neighbours(Gallery(epoch.relations, every), table.references, table.metric)
        ceilings[np.isnan(scores)] = -np.inf
        return neighbours.search(rows, table.queries_of(rows), self.pool, floors, ceilings)[0].columns

    def settle(self, epoch: Epoch, table: Embeddings, lists: np.ndarray) -> np.ndarray:
        identities = np.append(epoch.relations.identities, -1)
        sizes = np.bincount(identities[:-1])
        room = 2 * self.pool * sizes if self.per_identity is None else np.full(len(sizes), self.per_identity)
        taken = within_cap(identities[:-1], identities[lists], np.full(len(lists), self.pool), room, epoch.rng())
        return packed_left(lists, taken, -1)

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), self.lists_for(epoch, neighbours), self.k)
