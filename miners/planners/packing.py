"""Packs rows into batches, each anchor beside its neighbours (Sample4Geo, arXiv:2303.11851)."""

import numpy as np

from hardneg.miners.compilation import CompileThreshold
from hardneg.miners.errors import InputError
from hardneg.miners.relations.positives import sample_positives
from hardneg.miners.relations.relation import NEGATIVE
from hardneg.miners.relations.rule import Relations

PARTNERS = 32  # an item's partner is drawn from a fresh sample of this many of its positives

_compiler = CompileThreshold(worth=3e6)


def pack(
    relations: Relations,
    batch_size: int,
    rng: np.random.Generator,
    neighbours: np.ndarray | None = None,
    k: int | None = None,
    smallest: int | None = None,
) -> list[np.ndarray]:
    """Return one epoch's batches, in which rows stand beside their mined negatives.

    Rows take turns as the anchor, in random order. Each brings the first k/2 of its `neighbours`, and k/2 more that
    are drawn from the rest of its list. Those that this epoch has used already are left out.

    With two views, a row is used at most once, and rows that share a reference go to different batches.
    With one view, a batch is a run of pairs: an item, then one of its positives, unused if there is one.
    Items with no positive are left out, and pairs of one label go to different batches. A reference or
    label too frequent for that is spread evenly.

    Args:
        relations: Among N rows.
        batch_size: How many rows a batch holds. With one view, it is rounded up to an even number.
        rng: Makes every random choice.
        neighbours: [N, K] each row's negatives, hardest first, with -1 in empty places. With None, batches are random.
        k: How many neighbours an anchor brings. By default, its whole list.
        smallest: A last, short batch is kept if it holds at least this many rows. By default it is dropped, unless
            it is the only batch.

    Returns:
        An array of rows for each batch. The batches are in random order.

    Raises:
        InputError: If `batch_size` is below 1, `neighbours` does not fit the rows, or no row has a positive.
    """
    packer = BatchPacker(relations, batch_size, rng)
    lists = None if neighbours is None else packer.checked_lists(neighbours)
    return packer.batches(lists, k, smallest)


class BatchPacker:
    """The steps of `pack`, for a planner that puts the anchors in an order of its own. It serves one epoch.

    A batch is made of slots. With two views a slot holds one row. With one view it holds an item and its partner,
    which is one of its positives.

    Args:
        relations: Among N rows.
        batch_size: How many rows a batch holds.
        rng: Makes every random choice.

    Attributes:
        queue: The anchors, in the order of their turns. It starts out shuffled, and a planner may replace it.
        partners: [N, P] the positives from which each row's partner is chosen, padded with -1. With two views, P is 0.
        groups: [N] a number that is equal for rows that should not share a batch: their reference's or, with one
            view, their label's.
        caps: For each of those numbers, the most slots that it may take in one batch.
        rows_per_slot: 1 with two views, and 2 with one.
        slots: How many slots a batch has.

    Raises:
        InputError: If `batch_size` is below 1, or no row has a positive.
    """

    def __init__(self, relations: Relations, batch_size: int, rng: np.random.Generator) -> None:
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}.")
        self.relations = relations
        self.batch_size = batch_size
        self.rng = rng
        if relations.two_views:
            self.rows_per_slot = 1
            self.partners = self._empty_lists()
            self.groups = relations.references.contents
            self.queue = rng.permutation(len(relations))
        else:
            self.rows_per_slot = 2
            self.partners = sample_positives(relations, PARTNERS, rng)
            self.groups = _groups_by_label(relations)
            self.queue = rng.permutation(np.flatnonzero(self.partners[:, 0] >= 0))
            if not len(self.queue):
                raise InputError("No row has a positive: give a reference, a shared label, or a positive radius.")
        self.slots = (batch_size + self.rows_per_slot - 1) // self.rows_per_slot
        self.caps = self._group_caps()

    def checked_lists(self, neighbours: np.ndarray) -> np.ndarray:
        """Return the [N, K] `neighbours` as a contiguous, writable int32 array, which the compiled loops expect.

        Raises:
            InputError: If they have another shape, or name a row that does not exist.
        """
        lists = np.require(neighbours, np.int32, ["C", "W"])
        size = len(self.relations)
        if lists.ndim != 2 or len(lists) != size or lists.max(initial=-1) >= size:
            raise InputError(f"neighbours must hold a list of rows for each of the {size} rows.")
        return lists

    def fix_partners(self) -> np.ndarray:
        """Choose each anchor's partner now, and leave only those anchors in the queue.

        Returns:
            [N] the anchor of the slot that each row is in, or -1. With two views, each row is its own anchor.
        """
        size = len(self.relations)
        if self.relations.two_views:
            return np.arange(size)
        no_caps = np.full(len(self.caps), size)
        rows = self._ordered_rows(self._empty_lists(), 0, no_caps)
        chosen_partners = rows[1::2]
        self.queue = rows[::2].copy()
        self.partners = np.full((size, 1), -1, np.int32)
        self.partners[self.queue, 0] = chosen_partners

        anchor_of = np.full(size, -1)
        anchor_of[chosen_partners] = self.queue
        anchor_of[self.queue] = self.queue
        return anchor_of

    def batches(
        self, lists: np.ndarray | None = None, k: int | None = None, smallest: int | None = None
    ) -> list[np.ndarray]:
        """Return the batches, in random order. `lists` come from `checked_lists`, and the rest is as for `pack`."""
        if lists is None:
            lists = self._empty_lists()
        if self.relations.otherwise != NEGATIVE:  # only verdicts make negatives, which are too rare to meet by chance
            k = k or max(1, self.batch_size // 4)
            lists = _with_judged_negatives(lists, self.relations, k, self.rng)
            lacks_negatives = lists[self.queue, 0] < 0
            self.queue = self.queue[np.argsort(lacks_negatives, kind="stable")]
        if k is None:
            k = lists.shape[1]

        rows = self._ordered_rows(lists, k, self.caps)
        full_size = self.slots * self.rows_per_slot
        batches = np.split(rows, range(full_size, len(rows), full_size))
        if len(batches) > 1 and len(batches[-1]) < min(smallest or self.batch_size, self.batch_size):
            batches.pop()
        # Late anchors find their neighbours used up. Without a shuffle, batches would get easier through the epoch.
        return [batches[number] for number in self.rng.permutation(len(batches))]

    def _empty_lists(self) -> np.ndarray:
        return np.empty((len(self.relations), 0), np.int32)

    def _group_caps(self) -> np.ndarray:
        """One slot for each group or, for a group too frequent for that, its fair share and a standard deviation."""
        anchor_counts = np.bincount(self.groups[self.queue], minlength=self.groups.max() + 1)
        shares = anchor_counts * self.slots / len(self.queue)
        caps = np.where(shares > 1, np.ceil(shares + np.sqrt(shares)), 1)
        return caps.clip(max=max(1, self.slots - 1)).astype(np.int64)  # one slot is left for a negative

    def _ordered_rows(self, lists: np.ndarray, k: int, caps: np.ndarray) -> np.ndarray:
        work_per_row = 4 + k / 4 + self.partners.shape[1] / 4
        fill = _compiler.choose(_fill_batches, len(lists) * work_per_row)
        full_size = self.slots * self.rows_per_slot
        return fill(self.queue.copy(), lists, k, self.partners, self.groups, caps, full_size, self.rng)


def _groups_by_label(relations: Relations) -> np.ndarray:
    """[N] each row's label or, if it has none, a number of its own."""
    own_numbers = len(relations) + np.arange(len(relations))
    labels = relations.references.labels
    if labels is None:
        return own_numbers
    return np.where(labels < 0, own_numbers, labels)


def _with_judged_negatives(lists: np.ndarray, relations: Relations, k: int, rng: np.random.Generator) -> np.ndarray:
    """A copy of `lists` in which each empty one holds up to `k` of the negatives that verdicts give its row."""
    missing_columns = max(0, k - lists.shape[1])
    lists = np.pad(lists, [(0, 0), (0, missing_columns)], constant_values=-1)
    pairs = rng.permutation(relations.verdicts.pairs[relations.verdicts.answers == NEGATIVE])
    rows, negatives = pairs[np.argsort(pairs[:, 0], kind="stable")].T
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    keep = (lists[rows, 0] < 0) & (ranks < k)
    lists[rows[keep], ranks[keep]] = negatives[keep]
    return lists


# This runs as plain Python or under numba, so it cannot call helpers. Its arguments are those of `BatchPacker`.
def _fill_batches(
    queue: np.ndarray,
    lists: np.ndarray,
    k: int,
    partners: np.ndarray,
    groups: np.ndarray,
    caps: np.ndarray,
    batch_size: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """The rows of all the batches, end to end. An anchor whose group is at its cap goes to the back of the queue."""
    rows = np.empty(2 * len(queue), np.int64)
    row_count = 0
    is_used = np.zeros(len(groups), np.bool_)
    slots_taken = np.zeros(len(caps), np.int64)  # by each group, in the current batch
    offers = np.empty(1 + lists.shape[1], np.int64)  # an anchor, then its neighbours
    front = 0  # the queue is a ring buffer
    waiting = len(queue)
    refused_in_a_row = 0
    while waiting > refused_in_a_row:
        anchor = queue[front]
        front = (front + 1) % len(queue)
        waiting -= 1
        if is_used[anchor]:
            continue
        if slots_taken[groups[anchor]] >= caps[groups[anchor]]:
            queue[(front + waiting) % len(queue)] = anchor
            waiting += 1
            refused_in_a_row += 1
            continue
        refused_in_a_row = 0

        offers[0] = anchor
        offer_count = 1
        for neighbour in lists[anchor]:
            if neighbour >= 0:
                offers[offer_count] = neighbour
                offer_count += 1

        for turn in range(min(1 + k, offer_count)):
            row = offers[turn]
            if turn > (k + 1) // 2:  # the second half is drawn from the rest of the list, without replacement
                drawn = turn + int(rng.random() * (offer_count - turn))
                row = offers[drawn]
                offers[drawn] = offers[turn]
            if is_used[row] or slots_taken[groups[row]] >= caps[groups[row]]:
                continue
            if partners.shape[1]:
                partner = partners[row, 0]
                if partner < 0:
                    continue
                for positive in partners[row]:
                    if positive >= 0 and not is_used[positive]:
                        partner = positive
                        break
                rows[row_count + 1] = partner
                if partners.shape[1] > 1:  # a partner from `fix_partners` may be an anchor too, so it stays unused
                    is_used[partner] = True
            rows[row_count] = row
            is_used[row] = True
            slots_taken[groups[row]] += 1
            row_count += 2 if partners.shape[1] else 1
            if row_count % batch_size == 0:
                for packed in rows[row_count - batch_size : row_count]:
                    slots_taken[groups[packed]] = 0
                break
    return rows[:row_count]
