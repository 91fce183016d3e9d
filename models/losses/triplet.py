"""The triplet loss, on batch-hard, semi-hard or random triplets."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hardneg.miners import NEGATIVE, POSITIVE, InputError, semi_hard
from hardneg.miners.in_batch import hardest_for_each, random_for_each, relation_block
from hardneg.models.losses.objective import Loss, Objective, at_least_float32

COLLAPSE_CHECK_EVERY = 100  # steps. Reading a statistic waits for the GPU

# Embeddings have collapsed if their mean distance from their centre is below the margin divided by this.
COLLAPSE_RATIO = 5
BATCH_COLLAPSE_RATIO = 20  # for a single batch. It is stricter, because a fresh network's embeddings start close


class CollapseWarning(UserWarning):
    """The embeddings of a batch are nearly one point."""


class _Triplets(NamedTuple):
    """The T triplets that were mined from a batch.

    Attributes:
        is_valid: [T] whether each triplet counts. The others are masked, as removing them would wait for the GPU.
        anchors: [T] indices of queries, or None if there is one triplet for each query, in order.
        positives: [T] indices of references.
        negatives: [T] indices of references.
    """

    is_valid: Tensor
    anchors: Tensor | None
    positives: Tensor
    negatives: Tensor


class Triplet(Objective):
    """The triplet loss, averaged over the triplets where it is above 0 (MinkLoc3D, arXiv:2011.04530).

    For an anchor a, a positive p and a negative n, it is max(0, d(a, p) − d(a, n) + margin), with Euclidean distances.

    Args:
        margin: How much further than the positive a negative should be. It is also the width of the semi-hard band.
        mining: How a batch's triplets are chosen. `batch-hard` takes each anchor's farthest positive and nearest
            negative. `semi-hard` takes, for each positive pair, negatives that are beyond the positive but within the
            margin. `random` takes any positive and any negative of each anchor.
        swap: Whether to use d(p, n) where it is smaller than d(a, n) and (p, n) is itself a negative pair.
        normalize: Whether to scale the embeddings to length 1 first.
        per_pair: The most semi-hard negatives for one positive pair.

    Raises:
        InputError: If `margin` is not above 0, `per_pair` is below 1, or `mining` is unknown.

    >>> from hardneg.miners import Relations
    >>> points = torch.tensor([0, 1, 1.5, 2.5, 9, 9.1])[:, None]
    >>> loss = Triplet()(points, None, Relations(6, labels=list("aabbcc")).among(range(6)))
    >>> round(float(loss.value), 3), round(float(loss.statistics["active"]), 3)
    (0.7, 0.667)
    """

    counts_active = True

    def __init__(
        self,
        margin: float = 0.2,
        mining: Literal["batch-hard", "semi-hard", "random"] = "batch-hard",
        swap: bool = True,
        normalize: bool = False,
        per_pair: int = 1,
    ) -> None:
        super().__init__()
        if not margin > 0 or per_pair < 1:
            raise InputError(f"margin ({margin}) must be above 0, and per_pair ({per_pair}) at least 1.")
        if mining not in ("batch-hard", "semi-hard", "random"):
            raise InputError(f"mining must be batch-hard, semi-hard or random, not {mining!r}.")
        self.margin = margin
        self.mining = mining
        self.swap = swap
        self.per_pair = per_pair
        self.metric = "cosine" if normalize else "euclidean"
        self.calls = 0

    def forward(self, queries: Tensor, references: Tensor | None, relations: Any) -> Loss:
        """Mine a batch's triplets and return their loss. The arguments are those of `Objective.forward`.

        Returns:
            The loss, whose anchors are the valid triplets. The statistics are `active` (the share of triplets with a
            loss above 0), `hardness` and `positive_score` (the distances to the negative and to the positive, negated
            so that higher is closer) and `spread` (the queries' mean distance from their centre). With semi-hard
            mining, the anchors are the positive pairs whose query has a negative, and `empty_band` is the share of
            them that got no triplet.

        Raises:
            InputError: If `relations` has the wrong shape.

        Warns:
            CollapseWarning: If the embeddings are nearly one point.
        """
        block = relation_block(relations, queries, references)
        queries = self._prepare(queries)
        if references is not None:
            references = self._prepare(references)
        triplets = self._mine(queries, references, block)
        to_positive, to_negative = self._distances(queries, references, block, triplets)
        is_valid = triplets.is_valid
        losses = (to_positive - to_negative + self.margin).relu() * is_valid

        with torch.no_grad():
            anchor_count = is_valid.sum()
            active_count = (losses > 0).sum()
            sums = torch.stack([active_count, -(to_negative * is_valid).sum(), -(to_positive * is_valid).sum()])
            means = sums / anchor_count.clamp(min=1)
            statistics = dict(zip(("active", "hardness", "positive_score"), means, strict=True))
            statistics["spread"] = (queries - queries.mean(dim=0)).norm(dim=1).mean()
        if triplets.anchors is not None:
            anchor_count = ((block == POSITIVE).sum(dim=1) * (block == NEGATIVE).any(dim=1)).sum()
            pairs_with_triplet = (triplets.anchors * block.shape[1] + triplets.positives).unique()
            statistics["empty_band"] = 1 - len(pairs_with_triplet) / anchor_count.clamp(min=1)

        if self.checks_input and self.calls % COLLAPSE_CHECK_EVERY == 0:
            self._warn_of_collapse(statistics["spread"])
        self.calls += 1
        return Loss(losses.sum() / active_count.clamp(min=1), anchor_count, statistics)

    def diagnose(self, statistics: Mapping[str, float]) -> str | None:
        """Return a warning if the `spread` among these `statistics` shows a collapse, and otherwise None."""
        if statistics["spread"] >= self.margin / COLLAPSE_RATIO:
            return None
        return (
            f"The embeddings have collapsed: they lie {statistics['spread']:.2g} from their mean, and the margin is "
            f"{self.margin:g}. Try smaller batches, semi-hard mining, or a lower learning rate."
        )

    def _warn_of_collapse(self, spread: Tensor) -> None:
        if spread < self.margin / BATCH_COLLAPSE_RATIO:
            message = str(self.diagnose({"spread": float(spread)}))
            warnings.warn(message, CollapseWarning, stacklevel=5)  # past `forward` and torch's two wrappers

    def _prepare(self, embeddings: Tensor) -> Tensor:
        embeddings = at_least_float32(embeddings)
        return torch.nn.functional.normalize(embeddings) if self.metric == "cosine" else embeddings

    def _mine(self, queries: Tensor, references: Tensor | None, block: Tensor) -> _Triplets:
        if self.mining == "semi-hard":
            # `semi_hard` refuses NaN. As with the other kinds of mining, that is left to the training loop, which
            # skips the step or names the row.
            queries = queries.detach().nan_to_num()
            if references is not None:
                references = references.detach().nan_to_num()
            anchors, positives, negatives = semi_hard(
                queries, block, references, self.margin, self.per_pair, self.generator
            )
            return _Triplets(torch.ones_like(anchors, dtype=torch.bool), anchors, positives, negatives)
        if self.mining == "batch-hard":
            is_valid, positives, negatives = hardest_for_each(queries, block, references)
        else:
            is_valid, positives, negatives = random_for_each(block, self.generator)
        return _Triplets(is_valid, None, positives, negatives)

    def _distances(
        self, queries: Tensor, references: Tensor | None, block: Tensor, triplets: _Triplets
    ) -> tuple[Tensor, Tensor]:
        """Return each triplet's [T] distances to its positive and to its negative, after any swap."""
        if references is None:
            references = queries
        positives = triplets.positives
        negatives = triplets.negatives
        anchors = queries if triplets.anchors is None else queries.index_select(0, triplets.anchors)
        to_positive, to_negative = _Distances.apply(anchors, references, torch.stack([positives, negatives]))
        if not self.swap:
            return to_positive, to_negative

        positive_to_negative = _Distances.apply(references.index_select(0, positives), references, negatives[None])[0]
        # An extra reference has no query of its own, so its relation to the negative is not known. Row 0 stands in.
        has_query = positives < len(block)
        is_negative_pair = has_query & (block[positives * has_query, negatives] == NEGATIVE)
        is_swapped = (positive_to_negative < to_negative) & is_negative_pair
        return to_positive, torch.where(is_swapped, positive_to_negative, to_negative)


class _Distances(torch.autograd.Function):
    """Euclidean distances to chosen rows. Autograd's own gradient takes three times as many passes over the data."""

    @staticmethod
    def forward(context: Any, anchors: Tensor, references: Tensor, chosen: Tensor) -> Tensor:
        """Return the [C, T] distances from each anchor to its C chosen references.

        Args:
            context: Autograd's store for what `backward` needs.
            anchors: [T, D] embeddings.
            references: [R, D] embeddings.
            chosen: [C, T] indices of references.
        """
        differences = references.index_select(0, chosen.flatten()).view(*chosen.shape, anchors.shape[1]).sub_(anchors)
        distances = differences.norm(dim=2)
        context.save_for_backward(differences, distances, chosen)
        context.references_shape = references.shape
        return distances

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        """Return the gradients of the anchors and of the references. A distance of 0 contributes none."""
        differences, distances, chosen = context.saved_tensors
        pair_gradients = differences * (gradient / distances).where(distances > 0, 0)[..., None]
        anchor_gradients = -sum(pair_gradients[1:], pair_gradients[0])
        reference_gradients = pair_gradients.new_zeros(context.references_shape)
        reference_gradients.index_add_(0, chosen.flatten(), pair_gradients.flatten(0, 1))
        return anchor_gradients, reference_gradients, None
