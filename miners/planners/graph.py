"""Batches from groups of the neighbour graph, in which most rows meet their own hardest negative."""

from dataclasses import dataclass

import numpy as np

from hardneg.miners.compilation import CompileThreshold
from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.negatives.caps import within_cap
from hardneg.miners.negatives.neighbours import hardest_negatives
from hardneg.miners.planners.base import Epoch, RefreshingPlanner, at_least_one
from hardneg.miners.planners.packing import BatchPacker
from hardneg.miners.relations.relation import NEGATIVE
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import IndexKind

_compiler = CompileThreshold(worth=3e5)


@dataclass(frozen=True)
class Graph(RefreshingPlanner):
    """Walks the mined pairs, hardest rank first, and joins their two groups while the result is small enough.

    Batches are then filled with whole groups, in random order. Each row is used once per epoch.

    Args:
        group: the most rows in a group.
        pool: how many negatives are mined for each row.
        jitter: the mean of an exponential delay on each pair's rank, so that epochs differ.
        memory: see `Planner`. With None, each refresh embeds every row anew.
        patience: mining ends once validation has fallen in this many mined epochs running, while the model got most
            of its batches right: it is then learning them by heart. A leap in that share, which validation does not
            follow, counts as two falls. A run's last quarter, where validation has levelled off, does not count. With
            None, mining never ends.
        per_identity: the most pairs that one label, or without one a content, may be in, at either end.
        switch_epoch: the first epoch of mined batches. They are random before it.
        refresh_every: how many epochs the lists serve.
        index: `exact`, or faiss's `ivf` or `hnsw`.

    >>> points, relations = np.repeat(np.eye(4), 2, axis=0), Relations(8, two_views=True)
    >>> planner, epoch = Graph(switch_epoch=1, pool=1), Epoch(1, batch_size=2, relations=relations)
    >>> lists = planner.search(epoch, Embeddings(points, points), np.arange(8))
    >>> sorted(sorted(batch.tolist()) for batch in planner.plan(epoch, lists))
    [[0, 1], [2, 3], [4, 5], [6, 7]]
    """

    group: int = 16
    pool: int = 8
    jitter: float = 0.5
    memory: float | None = 0.5
    patience: int | None = 2
    per_identity: int | None = None
    switch_epoch: int = 2
    refresh_every: int = 1
    index: IndexKind = "exact"

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least_one(self, "group", "pool", "patience", "per_identity")
        if not 0 <= (self.memory or 0) < 1:
            raise InputError(f"memory must be at least 0 and below 1, not {self.memory}.")
        if self.jitter < 0:
            raise InputError(f"jitter must be at least 0, not {self.jitter}.")

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        return hardest_negatives(
            table.queries_of(rows), table.references, self.pool, epoch.relations, table.metric, rows, self.index, True
        )

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        relations, rng = epoch.relations, epoch.rng()
        packing = BatchPacker(relations, epoch.batch_size, rng)
        if (neighbours := self.lists_for(epoch, neighbours)) is None:
            return packing.batches()
        lists = _any_copies(packing.checked(neighbours), relations, rng)
        if relations.otherwise != NEGATIVE:  # the few reviewed pairs matter more than the groups
            return packing.batches(lists)
        if self.per_identity:
            identities = np.append(relations.reference_identities, -1)
            room, wanted = np.full(identities.max() + 1, self.per_identity), np.full(len(lists), lists.shape[1])
            lists = np.where(within_cap(identities[:-1], identities[lists], wanted, room, rng), lists, -1)

        # With one view, the things that are grouped are pairs of positives, each known by its first item.
        heads = packing.fix_partners()
        when = rng.random(lists.shape, np.float32) + np.arange(lists.shape[1], dtype=np.float32)
        when += self.jitter * rng.standard_exponential(lists.shape, np.float32)
        ticks = (when.ravel() * (65_535 / when.max())).astype(np.uint16)  # numpy sorts these in linear time
        order, most = np.argsort(ticks, kind="stable"), max(1, min(self.group // packing.width, packing.places))
        join, arrange = (_compiler.choose(function, lists.size / 2) for function in (_join, _arrange))
        roots, sizes, following = join(order, lists, heads, packing.groups, packing.caps, most)
        leaders = packing.queue[roots[packing.queue] == packing.queue]
        packing.queue = arrange(rng.permutation(leaders), sizes, following, packing.places, most)
        return packing.batches()


def _any_copies(lists: np.ndarray, relations: Relations, rng: np.random.Generator) -> np.ndarray:
    """The lists name a content by its first row. Any row with that content would do, so spread the load."""
    contents = relations.references.contents
    counts = np.bincount(contents)
    at = np.nonzero((counts[contents] > 1)[lists] & (lists >= 0))
    if not len(at[0]):
        return lists
    content, lists = contents[lists[at]], lists.copy()
    copies = np.argsort(contents, kind="stable")[(counts.cumsum() - counts)[content] + rng.integers(counts[content])]
    lists[at] = np.where(relations.between(at[0], copies) == NEGATIVE, copies, lists[at])
    return lists


def _join(
    order: np.ndarray, lists: np.ndarray, heads: np.ndarray, kinds: np.ndarray, caps: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's root, each root's size, and links that run round each group. No kind exceeds its cap in a group."""
    roots, following = np.arange(len(heads)).astype(np.int32), np.arange(len(heads)).astype(np.int32)
    sizes, seen, others = np.ones(len(heads), np.int32), np.zeros(len(caps), np.int32), lists.ravel()
    shared = np.bincount(kinds).max() > 1
    for edge in order:
        first, second = heads[edge // lists.shape[1]], heads[others[edge]]
        if others[edge] < 0 or first < 0 or second < 0:
            continue
        first, second = roots[first], roots[second]
        if first == second or sizes[first] + sizes[second] > most:
            continue
        fits = True
        for change in (1, -1):
            for row in (first, second):
                for _ in range(sizes[row] if shared else 0):
                    seen[kinds[row]] += change
                    fits &= seen[kinds[row]] <= caps[kinds[row]]
                    row = following[row]
        if fits:
            if sizes[first] < sizes[second]:
                first, second = second, first
            for _ in range(sizes[second]):
                roots[second], second = first, following[second]
            following[first], following[second] = following[second], following[first]
            sizes[first] += sizes[second]
    return roots, sizes, following


def _arrange(leaders: np.ndarray, sizes: np.ndarray, following: np.ndarray, places: int, most: int) -> np.ndarray:
    """The groups' rows, end to end. A group that would straddle two batches waits for smaller ones to fill the gap."""
    by_size = leaders[np.argsort(sizes[leaders], kind="mergesort")]
    starts = np.searchsorted(sizes[by_size], np.arange(most + 2))
    ends, placed = starts[1:].copy(), np.zeros(len(sizes), np.bool_)
    rows, count = np.empty(sizes[leaders].sum(), np.int64), 0
    for leader in leaders:
        while not placed[leader]:
            row, gap = leader, places - count % places
            for size in range(gap if sizes[leader] > gap else 0, 0, -1):
                if ends[size] > starts[size] and not placed[by_size[ends[size] - 1]]:
                    ends[size] -= 1
                    row = by_size[ends[size]]
                    break
            placed[row] = True
            for _ in range(sizes[row]):
                rows[count], count, row = row, count + 1, following[row]
    return rows
