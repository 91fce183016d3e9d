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
    """One epoch's batches of rows, in shuffled order.

    Anchors come in random order. Each brings its first k/2 `neighbours` and k/2 more, drawn from the rest
    of its list, less those already used this epoch. By default k is the whole list. Without `neighbours`,
    batches are random.

    With two views, a row is used at most once, and rows that share a reference go to different batches.
    With one view, a batch is a run of pairs: an item, then one of its positives, unused if there is one.
    Items with no positive are left out, and pairs of one label go to different batches. A reference or
    label too frequent for that is spread evenly.

    The rows that cannot fill a last batch are dropped, unless they number `smallest` or are all there is.
    """
    packing = BatchPacker(relations, batch_size, rng)
    return packing.batches(None if neighbours is None else packing.checked(neighbours), k, smallest)


class BatchPacker:
    """A `queue` of anchors, their `partners`, and the `groups` of rows of which a batch may hold only `caps`."""

    def __init__(self, relations: Relations, batch_size: int, rng: np.random.Generator) -> None:
        size, self.relations, self.batch_size, self.rng = len(relations), relations, batch_size, rng
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}.")
        if relations.two_views:
            self.partners, self.groups, self.width = np.empty((size, 0), np.int32), relations.references.contents, 1
            self.queue = rng.permutation(size)
        else:
            self.partners, self.width = sample_positives(relations, PARTNERS, rng), 2
            labels = np.full(size, -1) if relations.references.labels is None else relations.references.labels
            self.groups = np.where(labels < 0, size + np.arange(size), labels)
            self.queue = rng.permutation(np.flatnonzero(self.partners[:, 0] >= 0))
            if not len(self.queue):
                raise InputError("No row has a positive: give a reference, a shared label, or a positive radius.")
        self.places = -(-batch_size // self.width)
        counts = np.bincount(self.groups[self.queue], minlength=self.groups.max() + 1)
        shares = counts * self.places / len(self.queue)  # of one batch
        self.caps = np.where(shares > 1, np.ceil(shares + np.sqrt(shares)), 1).clip(max=max(1, self.places - 1))
        self.caps = self.caps.astype(np.int64)

    def checked(self, neighbours: np.ndarray) -> np.ndarray:
        lists, size = np.require(neighbours, np.int32, ["C", "W"]), len(self.relations)
        if lists.ndim != 2 or len(lists) != size or lists.max(initial=-1) >= size:
            raise InputError(f"neighbours must hold a list of rows for each of the {size} rows.")
        return lists

    def fix_partners(self) -> np.ndarray:
        """Choose the partners now, and leave only anchors in the queue. Returns each row's anchor, or -1."""
        heads = np.full(len(self.relations), -1)
        if self.width == 1:
            return np.arange(len(heads))
        rows = self._filled(np.empty((len(heads), 0), np.int32), 0, np.full(len(self.caps), len(heads)))
        self.queue, self.partners = rows[::2].copy(), np.full((len(heads), 1), -1, np.int32)
        self.partners[self.queue, 0] = rows[1::2]
        heads[rows[1::2]] = self.queue
        heads[self.queue] = self.queue
        return heads

    def batches(
        self, lists: np.ndarray | None = None, k: int | None = None, smallest: int | None = None
    ) -> list[np.ndarray]:
        lists = np.empty((len(self.relations), 0), np.int32) if lists is None else lists
        if self.relations.otherwise != NEGATIVE:  # negatives are then too rare to meet by chance
            k = k or max(1, self.batch_size // 4)
            lists = _with_reviewed(lists, self.relations, k, self.rng)
            self.queue = self.queue[np.argsort(lists[self.queue, 0] < 0, kind="stable")]
        rows, size = self._filled(lists, lists.shape[1] if k is None else k, self.caps), self.places * self.width
        batches = np.split(rows, range(size, len(rows), size))
        if len(batches) > 1 and len(batches[-1]) < min(smallest or self.batch_size, self.batch_size):
            batches.pop()
        return [batches[at] for at in self.rng.permutation(len(batches))]  # else hardness would fade through the epoch

    def _filled(self, lists: np.ndarray, k: int, caps: np.ndarray) -> np.ndarray:
        fill = _compiler.choose(_fill, len(lists) * (4 + k / 4 + self.partners.shape[1] / 4))
        return fill(self.queue.copy(), lists, k, self.partners, self.groups, caps, self.places * self.width, self.rng)


def _with_reviewed(lists: np.ndarray, relations: Relations, k: int, rng: np.random.Generator) -> np.ndarray:
    """`lists`, where each empty one is replaced by up to `k` of the row's reviewed negatives."""
    lists = np.pad(lists, [(0, 0), (0, max(0, k - lists.shape[1]))], constant_values=-1)
    pairs = rng.permutation(relations.verdicts.pairs[relations.verdicts.answers == NEGATIVE])
    rows, others = pairs[np.argsort(pairs[:, 0], kind="stable")].T
    place = np.arange(len(rows)) - np.searchsorted(rows, rows)
    keep = (lists[rows, 0] < 0) & (place < k)
    lists[rows[keep], place[keep]] = others[keep]
    return lists


def _fill(
    queue: np.ndarray,
    lists: np.ndarray,
    k: int,
    partners: np.ndarray,
    groups: np.ndarray,
    caps: np.ndarray,
    batch_size: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """The batches' rows, end to end. A row whose group is at its cap goes to the back of the queue."""
    rows, count = np.empty(2 * len(queue), np.int64), 0
    used, taken = np.zeros(len(groups), np.bool_), np.zeros(len(caps), np.int64)
    offer = np.empty(1 + lists.shape[1], np.int64)
    head, waiting, refused = 0, len(queue), 0
    while waiting > refused:
        anchor = queue[head]
        head, waiting = (head + 1) % len(queue), waiting - 1
        if used[anchor]:
            continue
        if taken[groups[anchor]] >= caps[groups[anchor]]:
            queue[(head + waiting) % len(queue)] = anchor
            waiting, refused = waiting + 1, refused + 1
            continue
        offer[0], offered, refused = anchor, 1, 0
        for neighbour in lists[anchor]:
            if neighbour >= 0:
                offer[offered], offered = neighbour, offered + 1
        for at in range(min(1 + k, offered)):
            if at > (k + 1) // 2:
                drawn = at + int(rng.random() * (offered - at))
                offer[at], offer[drawn] = offer[drawn], offer[at]
            row = offer[at]
            if used[row] or taken[groups[row]] >= caps[groups[row]]:
                continue
            if partners.shape[1]:
                partner = partners[row, 0]
                if partner < 0:
                    continue
                for other in partners[row]:
                    if other >= 0 and not used[other]:
                        partner = other
                        break
                rows[count + 1] = partner
                used[partner] |= partners.shape[1] > 1  # a fixed partner may be an anchor too
            rows[count], used[row] = row, True
            taken[groups[row]] += 1
            count += 2 if partners.shape[1] else 1
            if count % batch_size == 0:
                for packed in rows[count - batch_size : count]:
                    taken[groups[packed]] = 0
                break
    return rows[:count]
