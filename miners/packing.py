"""Packs rows into batches, each anchor beside its neighbours (Sample4Geo, arXiv:2303.11851)."""

import numpy as np

from hardneg.miners.errors import InputError
from hardneg.miners.positives import sample_positives
from hardneg.miners.relations import NEGATIVE, Relations
from hardneg.miners.warmth import Warmth

PARTNERS = 32  # an item's partner is drawn from a fresh sample of this many of its positives

_warmth = Warmth(worth=3e6)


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
    size = len(relations)
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    lists = np.empty((size, 0), np.int32) if neighbours is None else np.require(neighbours, np.int32, ["C", "W"])
    if lists.ndim != 2 or len(lists) != size or lists.max(initial=-1) >= size:
        raise InputError(f"neighbours must hold a list of rows for each of the {size} rows.")
    if relations.otherwise != NEGATIVE:  # negatives are then too rare to meet by chance
        k = k or max(1, batch_size // 4)
        lists = _with_reviewed(lists, relations, k, rng)
    k = lists.shape[1] if k is None else k
    if relations.two_views:
        partners, groups, width = np.empty((size, 0), np.int32), relations.contents.references, 1
        queue = rng.permutation(size)
    else:
        partners, width = sample_positives(relations, PARTNERS, rng), 2
        labels = np.full(size, -1) if relations.labels is None else relations.labels
        groups = np.where(labels < 0, size + np.arange(size), labels)
        queue = rng.permutation(np.flatnonzero(partners[:, 0] >= 0))
        if not len(queue):
            raise InputError("No row has a positive: give a reference, a shared label, or a positive radius.")
    if relations.otherwise != NEGATIVE:
        queue = queue[np.argsort(lists[queue, 0] < 0, kind="stable")]
    places = -(-batch_size // width)
    shares = np.bincount(groups[queue], minlength=groups.max() + 1) * places / len(queue)  # of one batch
    caps = np.where(shares > 1, np.ceil(shares + np.sqrt(shares)), 1).clip(max=max(1, places - 1)).astype(np.int64)

    fill = _warmth.choose(_fill, size * (4 + k / 4 + partners.shape[1] / 4))
    rows = fill(queue, lists, k, partners, groups, caps, places * width, rng)
    batches = np.split(rows, range(places * width, len(rows), places * width))
    if len(batches) > 1 and len(batches[-1]) < min(smallest or batch_size, batch_size):
        batches.pop()
    return [batches[at] for at in rng.permutation(len(batches))]  # else hardness would fade through the epoch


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
                rows[count + 1], used[partner] = partner, True
            rows[count], used[row] = row, True
            taken[groups[row]] += 1
            count += 2 if partners.shape[1] else 1
            if count % batch_size == 0:
                for packed in rows[count - batch_size : count]:
                    taken[groups[packed]] = 0
                break
    return rows[:count]
