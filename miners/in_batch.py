"""In-batch miners. Each returns `(anchors, positives, negatives)`: int64 indices, chosen without gradients.

`relations` is the batch's block from `Relations.among`, or a label for each row. With `references`, of which
there may be more than rows, anchors index `embeddings` and the other two index `references`.
Distances are Euclidean, and nothing is normalised unasked. NaN and infinity are refused.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hardneg.miners.errors import InputError
from hardneg.miners.relations.relation import NEGATIVE, POSITIVE, UNKNOWN

Triplets = tuple[Tensor, Tensor, Tensor]

CACHED = 1 << 21  # distances that a CPU works on at once


@torch.no_grad()
def batch_hard(embeddings: Tensor, relations: Any, references: Tensor | None = None) -> Triplets:
    """For each anchor that has both, its farthest positive and its nearest negative (arXiv:1703.07737).

    >>> from hardneg.miners import Relations
    >>> block = Relations(3, labels=list("BAA")).among(range(3))
    >>> [part.tolist() for part in batch_hard(torch.tensor([[5.0], [0.0], [0.0]]), block)]
    [[1, 2], [2, 1], [0, 0]]
    """
    _refuse_bad_batch(embeddings, references)
    return _of_anchors(*hardest_for_each(embeddings, relation_block(relations, embeddings, references), references))


@torch.no_grad()
def hardest_for_each(embeddings: Tensor, block: Tensor, references: Tensor | None) -> Triplets:
    """Which rows are anchors, and a positive and a negative for every row. It never waits for a GPU.

    A squared distance times its relation, read as an integer, is largest at the farthest positive and smallest
    at the nearest negative.
    """
    found = []
    for squares, signs in _squared_distances(embeddings, references, block):
        keys = squares.mul_(signs).view(torch.int64 if squares.dtype == torch.float64 else torch.int32)
        if keys.is_cpu:  # numpy does this several times faster
            found.append(torch.from_numpy(np.stack([keys.numpy().argmax(1), keys.numpy().argmin(1)], axis=1)))
        else:
            found.append(torch.stack([keys.argmax(1), keys.argmin(1)], dim=1))
    chosen = torch.cat(found)
    kinds = block.gather(1, chosen)
    return kinds[:, 0] - kinds[:, 1] == POSITIVE - NEGATIVE, chosen[:, 0], chosen[:, 1]


@torch.no_grad()
def semi_hard(
    embeddings: Tensor,
    relations: Any,
    references: Tensor | None = None,
    margin: float = 0.2,
    per_pair: int = 1,
    generator: torch.Generator | None = None,
) -> Triplets:
    """For each positive pair, up to `per_pair` random negatives that are `in_band` (arXiv:1503.03832).

    A pair whose band is empty gets none: there is no fall-back to a harder one. Memory is quadratic at most.
    """
    refuse_empty_band(margin)
    if per_pair < 1:
        raise InputError(f"per_pair must be at least 1, not {per_pair}.")
    _refuse_bad_batch(embeddings, references)
    block, found, start = relation_block(relations, embeddings, references), [], 0
    for squares, part in _squared_distances(embeddings, references, block):
        anchors, positives, negatives = _draw_in_band(squares.sqrt_(), part, margin, per_pair, generator)
        found.append(torch.stack([anchors + start, positives, negatives]))
        start += len(part)
    anchors, positives, negatives = torch.cat(found, dim=1)
    return anchors, positives, negatives


def _draw_in_band(
    distances: Tensor, block: Tensor, margin: float, per_pair: int, generator: torch.Generator | None
) -> Triplets:
    ranked, order = distances.masked_fill(block != NEGATIVE, torch.inf).sort(dim=1, stable=True)
    anchors, positives = (block == POSITIVE).nonzero(as_tuple=True)
    # Each anchor's positives, packed to the left, are looked up in its ranked negatives.
    slot = torch.arange(len(anchors), device=block.device) - torch.searchsorted(
        anchors.contiguous(), anchors.contiguous()
    )
    inner = distances.new_zeros(len(block), int(slot.max()) + 1 if len(slot) else 0)
    inner[anchors, slot] = distances[anchors, positives]
    first = torch.searchsorted(ranked, inner, right=True)[anchors, slot]
    count = (torch.searchsorted(ranked, inner + margin)[anchors, slot] - first).clamp(min=0)

    taken = count.clamp(max=per_pair)
    start = (_uniform(len(anchors), generator, block) * count).long()
    pair = torch.repeat_interleave(taken)
    step = torch.arange(len(pair), device=block.device) - (taken.cumsum(0) - taken)[pair]
    place = first[pair] + (start[pair] + step * count[pair] // taken[pair]) % count[pair]
    return anchors[pair], positives[pair], order[anchors[pair], place]


@torch.no_grad()
def random_triplets(embeddings: Tensor, relations: Any, generator: torch.Generator | None = None) -> Triplets:
    """For each anchor that has both, a random positive and a random negative: the baseline of the other two."""
    return _of_anchors(*random_for_each(relation_block(relations, embeddings), generator))


def random_for_each(block: Tensor, generator: torch.Generator | None) -> Triplets:
    """As `hardest_for_each`."""
    draws = _uniform(block.numel(), generator, block).view(block.shape)
    positives, negatives = (draws.where(block == kind, -1).max(dim=1) for kind in (POSITIVE, NEGATIVE))
    return (positives.values >= 0) & (negatives.values >= 0), positives.indices, negatives.indices


def in_band(positive_distance: Any, distances: Any, margin: float, relations: Any = NEGATIVE) -> Tensor:
    """Which candidates are negatives beyond the positive by less than `margin`. Both ends are strict.

    >>> from hardneg.miners import UNKNOWN
    >>> in_band(0.30, [0.46, 0.12, 1.38], 0.40, [NEGATIVE, UNKNOWN, NEGATIVE]).tolist()
    [True, False, False]
    """
    refuse_empty_band(margin)
    distances = torch.as_tensor(distances)
    band = (distances > positive_distance) & (distances < positive_distance + margin)
    return band if relations is NEGATIVE else band & (torch.as_tensor(relations, device=band.device) == NEGATIVE)


def relation_block(relations: Any, embeddings: Tensor, references: Tensor | None = None) -> Tensor:
    """`relations` as a [queries, references] tensor on the batch's device."""
    block = torch.as_tensor(relations, device=embeddings.device)
    shape = len(embeddings), len(embeddings if references is None else references)
    if block.shape == (len(embeddings),):
        labels = block
        block = (labels[:, None] == labels).view(torch.int8).mul_(POSITIVE - NEGATIVE).add_(NEGATIVE)
        if labels.is_floating_point():  # NaN is no label, so nothing is known of its row
            block.masked_fill_(labels.isnan()[:, None] | labels.isnan(), UNKNOWN)
        block.fill_diagonal_(UNKNOWN if references is None else POSITIVE)
    if block.shape != shape:
        wanted = "square relations or a label for each" if shape[0] == shape[1] else f"relations of shape {shape}"
        raise InputError(f"A batch of {len(embeddings)} rows needs {wanted}, not {tuple(block.shape)}.")
    return block


def full_precision(beside: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off."""
    kind = beside.device.type
    active = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if active else nullcontext()


def _refuse_bad_batch(embeddings: Tensor, references: Tensor | None) -> None:
    if embeddings.ndim != 2 or not len(embeddings):
        raise InputError(f"embeddings must be a matrix with one vector per row, not {tuple(embeddings.shape)}.")
    if references is not None and references.shape[1:] != embeddings.shape[1:]:
        raise InputError(f"references are {tuple(references.shape)}, but embeddings are {tuple(embeddings.shape)}.")
    for name, side in ("embeddings", embeddings), ("references", references):
        if side is not None and len(bad := (side * 0).sum(1).nonzero()):  # several times faster than isfinite
            raise InputError(f"Row {int(bad[0])} of {name} holds NaN or infinity.")


def _of_anchors(anchors: Tensor, positives: Tensor, negatives: Tensor) -> Triplets:
    rows = anchors.nonzero()[:, 0]
    return rows, positives[rows], negatives[rows]


def _squared_distances(embeddings: Tensor, references: Tensor | None, block: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Some rows at a time, beside their part of `block`.

    They are never quite 0, and are taken from centred points, so that far-off ones keep their precision.
    """
    kind = torch.promote_types(embeddings.dtype, torch.float32)
    left = embeddings.to(kind) - embeddings[:1]
    right = left if references is None else references.to(kind) - embeddings[:1]
    squares, ones = left.square().sum(1, keepdim=True), left.new_ones(len(left), 1)
    others = squares if references is None else right.square().sum(1, keepdim=True)
    right = torch.cat([right, torch.ones_like(others), others], dim=1)  # so that the product adds the squares too
    step = min(max(1, CACHED // len(right)), len(block)) if block.is_cpu else len(block)
    left = torch.cat([left.mul_(-2), squares, ones], dim=1)
    for start in range(0, len(block), step):
        yield _products(left[start : start + step], right).clamp_(min=1e-30), block[start : start + step]


def _products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. On a CPU, a 1×1 convolution is the same sum by a library that is twice as fast on AMD's."""
    with full_precision(left):
        if not left.is_cpu or left.dtype != torch.float32:
            return left @ right.T
        return torch.conv2d(left[None, None].permute(0, 3, 1, 2), right[..., None, None])[0, :, 0].T.contiguous()


def _uniform(count: int, generator: torch.Generator | None, beside: Tensor) -> Tensor:
    return torch.rand(count, generator=generator, device=generator.device if generator else None).to(
        beside.device, non_blocking=beside.is_cuda
    )


def refuse_empty_band(margin: float) -> None:
    if not margin > 0:
        raise InputError(f"The margin must be above 0, not {margin}.")
