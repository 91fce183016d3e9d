"""In-batch miners. Each returns `(anchors, positives, negatives)`: int64 indices, chosen without gradients.

`relations` is the batch's block from `Relations.among`, or a label for each row. With `references`, anchors index
`embeddings` and the other two index `references`. Distances are Euclidean, and nothing is normalised unasked.
"""

from typing import Any

import torch
from torch import Tensor

from hardneg.miners.errors import InputError
from hardneg.miners.relations import NEGATIVE, POSITIVE, UNKNOWN

Triplets = tuple[Tensor, Tensor, Tensor]


@torch.no_grad()
def batch_hard(embeddings: Tensor, relations: Any, references: Tensor | None = None) -> Triplets:
    """For each anchor that has both, its farthest positive and its nearest negative (arXiv:1703.07737).

    >>> from hardneg.miners import Relations
    >>> block = Relations(3, labels=list("BAA")).among(range(3))
    >>> [part.tolist() for part in batch_hard(torch.tensor([[5.0], [0.0], [0.0]]), block)]
    [[1, 2], [2, 1], [0, 0]]
    """
    block, squares = relation_block(relations, embeddings, references), _squared_distances(embeddings, references)
    farthest = squares.masked_fill(block != POSITIVE, -torch.inf).max(dim=1)
    nearest = squares.masked_fill_(block != NEGATIVE, torch.inf).min(dim=1)
    anchors = ((farthest.values != -torch.inf) & (nearest.values != torch.inf)).nonzero()[:, 0]
    return anchors, farthest.indices[anchors], nearest.indices[anchors]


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

    A pair whose band is empty gets none: there is no fall-back to a harder one. Memory is quadratic in the batch.
    """
    refuse_empty_band(margin)
    if per_pair < 1:
        raise InputError(f"per_pair must be at least 1, not {per_pair}.")
    block, distances = (
        relation_block(relations, embeddings, references),
        _squared_distances(embeddings, references).sqrt_(),
    )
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
    block = relation_block(relations, embeddings)
    draws = _uniform(block.numel(), generator, block).view(block.shape)
    positives, negatives = (draws.where(block == kind, -1).max(dim=1) for kind in (POSITIVE, NEGATIVE))
    anchors = ((positives.values >= 0) & (negatives.values >= 0)).nonzero()[:, 0]
    return anchors, positives.indices[anchors], negatives.indices[anchors]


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
    """`relations` as a square tensor on the batch's device."""
    block = torch.as_tensor(relations, device=embeddings.device)
    if block.shape == (len(embeddings),):
        block = (block[:, None] == block).view(torch.int8).mul_(POSITIVE - NEGATIVE).add_(NEGATIVE)
        block.fill_diagonal_(UNKNOWN if references is None else POSITIVE)
    if block.shape != (len(embeddings), len(embeddings)):
        raise InputError(
            f"A batch of {len(embeddings)} rows needs square relations or a label for each, not {tuple(block.shape)}."
        )
    return block


def _squared_distances(embeddings: Tensor, references: Tensor | None) -> Tensor:
    """By one product, about a row of the batch, so that points far from the origin keep their precision."""
    kind = torch.promote_types(embeddings.dtype, torch.float32)
    left = embeddings.to(kind) - embeddings[:1]
    right = left if references is None else references.to(kind) - embeddings[:1]
    with torch.autocast(left.device.type, enabled=False):
        squares = torch.addmm(right.square().sum(1), left, right.T, alpha=-2)
    return squares.add_(left.square().sum(1, keepdim=True)).clamp_(min=0)


def _uniform(count: int, generator: torch.Generator | None, beside: Tensor) -> Tensor:
    return torch.rand(count, generator=generator, device=generator.device if generator else None).to(beside.device)


def refuse_empty_band(margin: float) -> None:
    if not margin > 0:
        raise InputError(f"The margin must be above 0, not {margin}.")
