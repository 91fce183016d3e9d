"""Batches from groups of the neighbour graph, in which most rows meet their own hardest negative."""

from dataclasses import dataclass

import numpy as np

from hardneg.miners.compilation import CompileThreshold
from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError
from hardneg.miners.negatives.caps import take_within_cap
from hardneg.miners.negatives.neighbours import hardest_negatives
from hardneg.miners.planners.base import Epoch, RefreshingPlanner, refuse_below_one
from hardneg.miners.planners.packing import BatchPacker
from hardneg.miners.relations.relation import NEGATIVE
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import IndexKind

UINT16_MAX = 65_535

_compiler = CompileThreshold(worth=3e5)


@dataclass(frozen=True)
class Graph(RefreshingPlanner):
    """Gathers rows that are hard negatives of each other into small groups, and fills batches with whole groups.

    Each row starts as a group of its own. The planner goes through the mined pairs, every row's hardest first, and
    joins the groups of a pair's two rows if the result is small enough. The groups then go into batches in random
    order. Each row is used once per epoch.

    Args:
        group: The most rows in a group.
        pool: How many negatives are mined for each row.
        jitter: The mean of a random, exponential delay that is added to each pair's rank, so that epochs differ.
        memory: The weight of the old mean in a running mean of training's own embeddings, which a refresh then uses.
            With None, each refresh embeds every row anew.
        patience: Mining ends once validation has fallen in this many mined epochs in a row, while the model got most
            of its batches right: it is then learning them by heart. A leap in that share, which validation does not
            follow, counts as two falls. A run's last quarter, where validation has levelled off, does not count. With
            None, mining never ends.
        per_identity: The most mined pairs that one identity may be in, as the anchor or as the negative. A row's
            identity is its label or, if it has none, its content.
        switch_epoch: The first epoch with mined batches. Batches are random before it.
        refresh_every: How many epochs the lists of one refresh serve.
        index: `exact`, or faiss's `ivf` or `hnsw`.

    Raises:
        InputError: If a count is below 1, `jitter` is below 0, `memory` is outside [0, 1), or the index is unknown.

    >>> points = np.repeat(np.eye(4), 2, axis=0)
    >>> planner = Graph(switch_epoch=1, pool=1)
    >>> epoch = Epoch(1, batch_size=2, relations=Relations(8, two_views=True))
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
        refuse_below_one(self, "group", "pool", "patience", "per_identity")
        if self.memory is not None and not 0 <= self.memory < 1:
            raise InputError(f"memory must be at least 0 and below 1, not {self.memory}.")
        if self.jitter < 0:
            raise InputError(f"jitter must be at least 0, not {self.jitter}.")

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        """Return the `pool` hardest negatives of each of `rows`, hardest first, with each content listed once."""
        queries = table.queries_of(rows)
        return hardest_negatives(
            queries, table.references, self.pool, epoch.relations, table.metric, rows, self.index, distinct=True
        )

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        """Return random batches or, from `switch_epoch` on, batches of groups that are made from `neighbours`."""
        relations = epoch.relations
        rng = epoch.rng()
        packer = BatchPacker(relations, epoch.batch_size, rng)
        neighbours = self.lists_for(epoch, neighbours)
        if neighbours is None:
            return packer.batches()
        lists = _spread_over_copies(packer.checked_lists(neighbours), relations, rng)
        if relations.otherwise != NEGATIVE:  # only verdicts make negatives, and those few matter more than the groups
            return packer.batches(lists)
        if self.per_identity:
            lists = _capped(lists, relations, self.per_identity, rng)
        packer.queue = self._grouped_anchors(packer, lists, rng)
        return packer.batches()

    def _grouped_anchors(self, packer: BatchPacker, lists: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The packer's anchors, in an order that keeps each group together."""
        # With one view, the things that are grouped are pairs of positives, each known by its anchor.
        anchor_of = packer.fix_partners()
        pair_order = self._pair_order(lists, rng)
        max_size = max(1, min(self.group // packer.rows_per_slot, packer.slots))
        work = lists.size / 2
        join_groups = _compiler.choose(_join_groups, work)
        arrange_groups = _compiler.choose(_arrange_groups, work)

        roots, sizes, next_member = join_groups(pair_order, lists, anchor_of, packer.groups, packer.caps, max_size)
        queued_roots = packer.queue[roots[packer.queue] == packer.queue]
        return arrange_groups(rng.permutation(queued_roots), sizes, next_member, packer.slots, max_size)

    def _pair_order(self, lists: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Indices into the flattened `lists`, by rank plus jitter, and in random order within a rank."""
        ranks = rng.random(lists.shape, np.float32) + np.arange(lists.shape[1], dtype=np.float32)
        ranks += self.jitter * rng.standard_exponential(lists.shape, np.float32)
        keys = (ranks.ravel() * (UINT16_MAX / ranks.max())).astype(np.uint16)  # numpy sorts these in linear time
        return np.argsort(keys, kind="stable")


def _spread_over_copies(lists: np.ndarray, relations: Relations, rng: np.random.Generator) -> np.ndarray:
    """`lists`, with a random copy in place of each listed row that has copies.

    The search names a content by its first row. Any row with that content would do, so this spreads the load.
    """
    contents = relations.references.contents
    copy_counts = np.bincount(contents)
    has_copies = copy_counts[contents] > 1
    rows, ranks = np.nonzero(has_copies[lists] & (lists >= 0))
    if not len(rows):
        return lists
    listed = lists[rows, ranks]
    listed_contents = contents[listed]
    rows_by_content = np.argsort(contents, kind="stable")
    content_starts = copy_counts.cumsum() - copy_counts
    copies = rows_by_content[content_starts[listed_contents] + rng.integers(copy_counts[listed_contents])]
    lists = lists.copy()
    lists[rows, ranks] = np.where(relations.between(rows, copies) == NEGATIVE, copies, listed)
    return lists


def _capped(lists: np.ndarray, relations: Relations, per_identity: int, rng: np.random.Generator) -> np.ndarray:
    """`lists`, with -1 in place of the pairs that would take an identity over its cap."""
    identities = relations.reference_identities
    listed_identities = np.append(identities, -1)[lists]  # an empty place stays -1
    wanted = np.full(len(lists), lists.shape[1])
    room = np.full(identities.max() + 1, per_identity)
    taken = take_within_cap(identities, listed_identities, wanted, room, rng)
    return np.where(taken, lists, -1)


def _join_groups(
    pair_order: np.ndarray,
    lists: np.ndarray,
    anchor_of: np.ndarray,
    identities: np.ndarray,
    caps: np.ndarray,
    max_size: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join the groups at the two ends of each mined pair in turn. This runs as plain Python or under numba.

    Args:
        pair_order: Indices into the flattened `lists`.
        lists: [N, K] each row's negatives, padded with -1.
        anchor_of: [N] the anchor that stands for each row, or -1.
        identities: [N] a number that is equal for rows that should not share a batch.
        caps: The most anchors of each identity that a group may hold.
        max_size: The most anchors in a group.

    Returns:
        Three [N] arrays: each anchor's root, which is the member that names its group; the size of each root's group;
        and each anchor's next member. Those links run round a group in a ring.
    """
    roots = np.arange(len(anchor_of)).astype(np.int32)
    next_member = np.arange(len(anchor_of)).astype(np.int32)
    sizes = np.ones(len(anchor_of), np.int32)
    identity_counts = np.zeros(len(caps), np.int32)
    negatives = lists.ravel()
    identities_repeat = np.bincount(identities).max() > 1
    for pair in pair_order:
        first_anchor = anchor_of[pair // lists.shape[1]]
        second_anchor = anchor_of[negatives[pair]]
        if negatives[pair] < 0 or first_anchor < 0 or second_anchor < 0:
            continue
        first = roots[first_anchor]
        second = roots[second_anchor]
        if first == second or sizes[first] + sizes[second] > max_size:
            continue

        within_caps = True
        if identities_repeat:
            for change in (1, -1):  # the second pass sets the counts back to zero for the next pair
                for root in (first, second):
                    member = root
                    for _ in range(sizes[root]):
                        identity = identities[member]
                        identity_counts[identity] += change
                        within_caps &= identity_counts[identity] <= caps[identity]
                        member = next_member[member]
        if not within_caps:
            continue

        larger = second if sizes[first] < sizes[second] else first
        smaller = first if larger == second else second
        member = smaller
        for _ in range(sizes[smaller]):
            roots[member] = larger
            member = next_member[member]
        after_larger = next_member[larger]  # swapping one link of each ring makes one ring of the two
        next_member[larger] = next_member[smaller]
        next_member[smaller] = after_larger
        sizes[larger] += sizes[smaller]
    return roots, sizes, next_member


def _arrange_groups(
    roots: np.ndarray, sizes: np.ndarray, next_member: np.ndarray, slots: int, max_size: int
) -> np.ndarray:
    """Lay the groups end to end. This runs as plain Python or under numba.

    A group that would straddle two batches waits while smaller ones fill the gap, if there are any.

    Args:
        roots: The root of each group, in the order in which to place them.
        sizes: From `_join_groups`.
        next_member: From `_join_groups`.
        slots: How many anchors a batch holds.
        max_size: The most anchors in a group.

    Returns:
        The anchors of all the groups.
    """
    # `by_size[starts[size] : ends[size]]` are the groups of one size. Those that fill gaps are taken from its end.
    by_size = roots[np.argsort(sizes[roots], kind="mergesort")]
    starts = np.searchsorted(sizes[by_size], np.arange(max_size + 2))
    ends = starts[1:].copy()
    is_placed = np.zeros(len(sizes), np.bool_)
    anchors = np.empty(sizes[roots].sum(), np.int64)
    anchor_count = 0
    for root in roots:
        while not is_placed[root]:
            chosen = root
            gap = slots - anchor_count % slots
            if sizes[root] > gap:
                for size in range(gap, 0, -1):
                    if ends[size] > starts[size] and not is_placed[by_size[ends[size] - 1]]:
                        ends[size] -= 1
                        chosen = by_size[ends[size]]
                        break
            is_placed[chosen] = True
            member = chosen
            for _ in range(sizes[chosen]):
                anchors[anchor_count] = member
                anchor_count += 1
                member = next_member[member]
    return anchors
