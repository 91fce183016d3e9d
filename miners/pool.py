"""A pool of semi-hard negatives from the whole training set."""

from dataclasses import dataclass

import numpy as np
import torch

from hardneg.miners.adjusted import Scorer, best_negatives
from hardneg.miners.errors import InputError
from hardneg.miners.packing import pack
from hardneg.miners.planners import Embeddings, Epoch, Planner, at_least_one
from hardneg.miners.positives import sample_positives
from hardneg.miners.relations import Relations
from hardneg.miners.triplets import in_band, refuse_empty_band
from hardneg.miners.warmth import Warmth

POSITIVES = 32  # with one view, the band starts at the nearest of this many of a row's positives

_warmth = Warmth(worth=1e6)


@dataclass(frozen=True)
class SemiHard(Planner):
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
        at_least_one(self, "pool", "k", "per_identity", "switch_epoch", "refresh_every")
        refuse_empty_band(self.margin)
        if self.k > self.pool:
            raise InputError(f"k ({self.k}) cannot exceed pool ({self.pool}), the list that it is drawn from.")

    def stage(self, epoch: int) -> str:
        return "random" if epoch < self.switch_epoch else "pool"

    def refreshes(self, epoch: int) -> bool:
        return epoch >= self.switch_epoch and (epoch - self.switch_epoch) % self.refresh_every == 0

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        scorer, relations = Scorer.of(table), epoch.relations
        own = np.arange(len(relations))[:, None]
        positives = own if relations.two_views else sample_positives(relations, POSITIVES, epoch.rng())

        def score(block: np.ndarray) -> torch.Tensor:
            scores = scorer.block(block)
            distances = scores.mul_(-2).add_(2).clamp_(min=0).sqrt_() if table.metric == "cosine" else scores.neg_()
            columns = torch.as_tensor(positives[block], device=scores.device).long()
            inner = distances.gather(1, columns.clamp(min=0)).where(columns >= 0, torch.inf).amin(1, keepdim=True)
            return (-distances).masked_fill_(~in_band(inner, distances, self.margin), -torch.inf)

        return best_negatives(score, rows, self.pool, relations)[0]

    def settle(self, epoch: Epoch, table: Embeddings, lists: np.ndarray) -> np.ndarray:
        identities = _identities(epoch.relations)
        sizes = np.bincount(identities)
        room = 2 * self.pool * sizes if self.per_identity is None else np.full(len(sizes), self.per_identity)
        order = epoch.rng().permutation(len(lists))
        return _warmth.choose(_capped, lists.size)(np.array(lists), order, identities, room)

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), neighbours, self.k)


def _identities(relations: Relations) -> np.ndarray:
    """A row's label or, without one, its content."""
    contents = relations.contents.references if relations.two_views else relations.contents.queries
    if relations.labels is None:
        return contents
    return np.where(relations.labels < 0, len(relations) + contents, relations.labels)


def _capped(lists: np.ndarray, order: np.ndarray, identities: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Take pairs, hardest rank first, while both of their identities have room."""
    kept, counts = np.full(lists.shape, -1, np.int32), np.zeros(len(lists), np.int64)
    for rank in range(lists.shape[1]):
        for row in order:
            other = lists[row, rank]
            if other >= 0 and room[identities[row]] > 0 and room[identities[other]] > 0:
                room[identities[row]] -= 1
                room[identities[other]] -= 1
                kept[row, counts[row]] = other
                counts[row] += 1
    return kept
