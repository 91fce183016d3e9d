"""In-batch miners, which choose triplets among the embeddings of one batch.

Each returns `(anchors, positives, negatives)`: three int64 tensors of indices, chosen without gradients. Distances are
Euclidean, and the embeddings are not normalised.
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

CPU_BLOCK = 1 << 21  # distances that a CPU works on at once, so that they stay in its cache
MIN_SQUARED_DISTANCE = 1e-30  # above 0, so that a distance times a relation keeps the relation's sign


@torch.no_grad()
def batch_hard(embeddings: Tensor, relations: Any, references: Tensor | None = None) -> Triplets:
    """Choose the farthest positive and the nearest negative of each anchor that has both (arXiv:1703.07737).

    Args:
        embeddings: [B, D] anchors.
        relations: The batch's [B, R] relations from `Relations.among`, or [B] labels.
        references: [R, D] vectors to choose from, where R may exceed B. By default, the embeddings themselves.

    Returns:
        [T] anchors, which index `embeddings`, and [T] positives and [T] negatives, which index `references`.

    Raises:
        InputError: For NaN or infinity, an empty batch, or shapes that do not fit together.

    >>> from hardneg.miners import Relations
    >>> block = Relations(3, labels=list("BAA")).among(range(3))
    >>> [part.tolist() for part in batch_hard(torch.tensor([[5.0], [0.0], [0.0]]), block)]
    [[1, 2], [2, 1], [0, 0]]
    """
    _refuse_bad_batch(embeddings, references)
    block = relation_block(relations, embeddings, references)
    is_anchor, positives, negatives = hardest_for_each(embeddings, block, references)
    return _keep_anchors(is_anchor, positives, negatives)


@torch.no_grad()
def hardest_for_each(embeddings: Tensor, block: Tensor, references: Tensor | None) -> Triplets:
    """Choose as `batch_hard` does, but without checks, and with a result of fixed size. So it never waits for a GPU.

    Args:
        embeddings: [B, D] anchors.
        block: [B, R] relations, from `relation_block`.
        references: [R, D] vectors to choose from, or None for the embeddings themselves.

    Returns:
        A [B] mask of the rows that have both a positive and a negative, then [B] positives and [B] negatives. Outside
        the mask these mean nothing.
    """
    parts = []
    for squared_distances, relations in _squared_distances(embeddings, references, block):
        # A squared distance times its relation, with its bits read as an integer, is largest at the farthest positive
        # and smallest at the nearest negative.
        integer_dtype = torch.int64 if squared_distances.dtype == torch.float64 else torch.int32
        keys = squared_distances.mul_(relations).view(integer_dtype)
        if keys.is_cpu:  # numpy does this several times faster
            array = keys.numpy()
            parts.append(torch.from_numpy(np.stack([array.argmax(1), array.argmin(1)], axis=1)))
        else:
            parts.append(torch.stack([keys.argmax(1), keys.argmin(1)], dim=1))
    chosen = torch.cat(parts)
    chosen_relations = block.gather(1, chosen)
    is_anchor = chosen_relations[:, 0] - chosen_relations[:, 1] == POSITIVE - NEGATIVE
    return is_anchor, chosen[:, 0], chosen[:, 1]


@torch.no_grad()
def semi_hard(
    embeddings: Tensor,
    relations: Any,
    references: Tensor | None = None,
    margin: float = 0.2,
    per_pair: int = 1,
    generator: torch.Generator | None = None,
) -> Triplets:
    """Choose random semi-hard negatives for each positive pair (arXiv:1503.03832).

    A negative is semi-hard if it lies in the pair's *band*: farther from the anchor than the positive is, by less than
    the margin. A pair whose band is empty gets none: there is no fall-back to a harder one. Memory is quadratic at
    most.

    Args:
        embeddings: [B, D] anchors.
        relations: The batch's [B, R] relations from `Relations.among`, or [B] labels.
        references: [R, D] vectors to choose from, where R may exceed B. By default, the embeddings themselves.
        margin: The width of the band.
        per_pair: The most negatives to choose for one pair.
        generator: The source of random numbers. By default, torch's global one.

    Returns:
        [T] anchors, which index `embeddings`, and [T] positives and [T] negatives, which index `references`.

    Raises:
        InputError: For what `batch_hard` refuses, a margin that is not above 0, or `per_pair` below 1.
    """
    refuse_empty_band(margin)
    if per_pair < 1:
        raise InputError(f"per_pair must be at least 1, not {per_pair}.")
    _refuse_bad_batch(embeddings, references)
    block = relation_block(relations, embeddings, references)
    triplets = []
    first_row = 0
    for squared_distances, part in _squared_distances(embeddings, references, block):
        anchors, positives, negatives = _draw_in_band(squared_distances.sqrt_(), part, margin, per_pair, generator)
        triplets.append(torch.stack([anchors + first_row, positives, negatives]))
        first_row += len(part)
    anchors, positives, negatives = torch.cat(triplets, dim=1)
    return anchors, positives, negatives


def _draw_in_band(
    distances: Tensor, block: Tensor, margin: float, per_pair: int, generator: torch.Generator | None
) -> Triplets:
    """Draw the semi-hard triplets of some anchors, given their distances and relations."""
    negative_distances, nearest_first = distances.masked_fill(block != NEGATIVE, torch.inf).sort(dim=1, stable=True)
    anchors, positives = (block == POSITIVE).nonzero(as_tuple=True)

    # Each anchor's positives are packed to the left of a matrix, so that one call looks them all up among its
    # sorted negatives. A pair's band is then a range of ranks.
    first_pairs = torch.searchsorted(anchors.contiguous(), anchors.contiguous())
    slots = torch.arange(len(anchors), device=block.device) - first_pairs
    most_positives = int(slots.max()) + 1 if len(slots) else 0
    positive_distances = distances.new_zeros(len(block), most_positives)
    positive_distances[anchors, slots] = distances[anchors, positives]
    band_starts = torch.searchsorted(negative_distances, positive_distances, right=True)[anchors, slots]
    band_ends = torch.searchsorted(negative_distances, positive_distances + margin)[anchors, slots]
    band_sizes = (band_ends - band_starts).clamp(min=0)

    # A pair's draws are spaced evenly around its band, from a random offset, so that none comes twice.
    draw_counts = band_sizes.clamp(max=per_pair)
    offsets = (_uniform(len(anchors), generator, block) * band_sizes).long()
    pairs = torch.repeat_interleave(draw_counts)
    first_draws = draw_counts.cumsum(0) - draw_counts
    draw_numbers = torch.arange(len(pairs), device=block.device) - first_draws[pairs]
    spacings = draw_numbers * band_sizes[pairs] // draw_counts[pairs]
    ranks = band_starts[pairs] + (offsets[pairs] + spacings) % band_sizes[pairs]
    return anchors[pairs], positives[pairs], nearest_first[anchors[pairs], ranks]


@torch.no_grad()
def random_triplets(embeddings: Tensor, relations: Any, generator: torch.Generator | None = None) -> Triplets:
    """Choose a random positive and a random negative for each anchor that has both: the baseline of the other miners.

    Args:
        embeddings: [B, D] vectors. Only their number and their device matter.
        relations: The batch's [B, B] relations from `Relations.among`, or [B] labels.
        generator: The source of random numbers. By default, torch's global one.

    Returns:
        [T] anchors, [T] positives and [T] negatives, which all index `embeddings`.

    Raises:
        InputError: If the relations have the wrong shape.
    """
    is_anchor, positives, negatives = random_for_each(relation_block(relations, embeddings), generator)
    return _keep_anchors(is_anchor, positives, negatives)


def random_for_each(block: Tensor, generator: torch.Generator | None) -> Triplets:
    """Choose as `random_triplets` does, but with a result of fixed size.

    Args:
        block: [B, R] relations, from `relation_block`.
        generator: The source of random numbers, or None for torch's global one.

    Returns:
        A mask, positives and negatives, as from `hardest_for_each`.
    """
    draws = _uniform(block.numel(), generator, block).view(block.shape)
    positives = draws.where(block == POSITIVE, -1).max(dim=1)
    negatives = draws.where(block == NEGATIVE, -1).max(dim=1)
    is_anchor = (positives.values >= 0) & (negatives.values >= 0)
    return is_anchor, positives.indices, negatives.indices


def in_band(positive_distance: Any, distances: Any, margin: float, relations: Any = NEGATIVE) -> Tensor:
    """Return a mask of the candidates that are semi-hard: negatives beyond the positive, by less than the margin.

    Both ends of the band are excluded. The arguments are broadcast against each other.

    Args:
        positive_distance: The distance from the anchor to its positive.
        distances: The distances from the anchor to the candidates.
        margin: The width of the band.
        relations: The relation of each candidate to the anchor. By default, all are negatives.

    Raises:
        InputError: If the margin is not above 0.

    >>> from hardneg.miners import UNKNOWN
    >>> in_band(0.30, [0.46, 0.12, 1.38], 0.40, [NEGATIVE, UNKNOWN, NEGATIVE]).tolist()
    [True, False, False]
    """
    refuse_empty_band(margin)
    distances = torch.as_tensor(distances)
    is_in_band = (distances > positive_distance) & (distances < positive_distance + margin)
    if relations is NEGATIVE:
        return is_in_band
    return is_in_band & (torch.as_tensor(relations, device=is_in_band.device) == NEGATIVE)


def refuse_empty_band(margin: float) -> None:
    """Raise `InputError` unless `margin` is above 0, since no negative could be semi-hard otherwise."""
    if not margin > 0:
        raise InputError(f"The margin must be above 0, not {margin}.")


def relation_block(relations: Any, embeddings: Tensor, references: Tensor | None = None) -> Tensor:
    """Return a batch's relations as a [B, R] tensor on its device.

    Args:
        relations: [B, R] relations, or [B] labels. Rows with equal labels are positives, and the others negatives. A
            label of NaN makes a row's relations unknown. A row is a positive of its own reference, but is unknown to
            itself if there are no `references`.
        embeddings: [B, D] queries.
        references: [R, D] references. By default, the embeddings themselves.

    Raises:
        InputError: If the relations have the wrong shape.
    """
    block = torch.as_tensor(relations, device=embeddings.device)
    query_count = len(embeddings)
    reference_count = query_count if references is None else len(references)
    if block.shape == (query_count,):
        labels = block
        same_label = labels[:, None] == labels
        block = same_label.view(torch.int8).mul_(POSITIVE - NEGATIVE).add_(NEGATIVE)  # faster than torch.where
        if labels.is_floating_point():
            block.masked_fill_(labels.isnan()[:, None] | labels.isnan(), UNKNOWN)
        block.fill_diagonal_(UNKNOWN if references is None else POSITIVE)
    shape = (query_count, reference_count)
    if block.shape != shape:
        is_square = query_count == reference_count
        wanted = "square relations or a label for each" if is_square else f"relations of shape {shape}"
        raise InputError(f"A batch of {query_count} rows needs {wanted}, not {tuple(block.shape)}.")
    return block


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which autocast is off on the device of `tensor`."""
    device_type = tensor.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def _refuse_bad_batch(embeddings: Tensor, references: Tensor | None) -> None:
    if embeddings.ndim != 2 or not len(embeddings):
        raise InputError(f"embeddings must be a matrix with one vector per row, not {tuple(embeddings.shape)}.")
    if references is not None and references.shape[1:] != embeddings.shape[1:]:
        raise InputError(f"references are {tuple(references.shape)}, but embeddings are {tuple(embeddings.shape)}.")
    _refuse_non_finite(embeddings, "embeddings")
    if references is not None:
        _refuse_non_finite(references, "references")


def _refuse_non_finite(vectors: Tensor, name: str) -> None:
    # Only NaN and infinity give anything but 0 when multiplied by 0. This is several times faster than isfinite.
    bad_rows = (vectors * 0).sum(1).nonzero()
    if len(bad_rows):
        raise InputError(f"Row {int(bad_rows[0])} of {name} holds NaN or infinity.")


def _keep_anchors(is_anchor: Tensor, positives: Tensor, negatives: Tensor) -> Triplets:
    anchors = is_anchor.nonzero()[:, 0]
    return anchors, positives[anchors], negatives[anchors]


def _squared_distances(embeddings: Tensor, references: Tensor | None, block: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the squared distances of some rows at a time, together with the same rows of `block`."""
    dtype = torch.promote_types(embeddings.dtype, torch.float32)
    centre = embeddings[:1]  # subtracting it keeps the precision of points that are far from the origin
    queries = embeddings.to(dtype) - centre
    query_squares = queries.square().sum(1, keepdim=True)
    if references is None:
        references = queries
        reference_squares = query_squares
    else:
        references = references.to(dtype) - centre
        reference_squares = references.square().sum(1, keepdim=True)
    # With two more columns, one matrix product gives -2 q·r + |q|² + |r|². The references come first, since they may
    # be the queries, which are then changed in place.
    references = torch.cat([references, torch.ones_like(reference_squares), reference_squares], dim=1)
    queries = torch.cat([queries.mul_(-2), query_squares, torch.ones_like(query_squares)], dim=1)
    step = len(block)
    if block.is_cpu:
        step = min(max(1, CPU_BLOCK // len(references)), step)
    for start in range(0, len(block), step):
        rows = slice(start, start + step)
        yield _products(queries[rows], references).clamp_(min=MIN_SQUARED_DISTANCE), block[rows]


def _products(queries: Tensor, references: Tensor) -> Tensor:
    """Return `queries @ references.T`, without autocast."""
    with full_precision(queries):
        if not queries.is_cpu or queries.dtype != torch.float32:
            return queries @ references.T
        # A 1×1 convolution is the same sum, by a library that is twice as fast on AMD's processors.
        image = queries[None, None].permute(0, 3, 1, 2)
        filters = references[..., None, None]
        return torch.conv2d(image, filters)[0, :, 0].T.contiguous()


def _uniform(count: int, generator: torch.Generator | None, block: Tensor) -> Tensor:
    """Draw `count` numbers in [0, 1) on the generator's device, and move them to the device of `block`."""
    draws = torch.rand(count, generator=generator, device=generator.device if generator else None)
    return draws.to(block.device, non_blocking=block.is_cuda)
