"""The triplet loss, on batch-hard, semi-hard or random triplets."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from hardneg.miners import NEGATIVE, POSITIVE, InputError, semi_hard
from hardneg.miners.in_batch import hardest_for_each, random_for_each, relation_block
from hardneg.models.losses.objective import Loss, Objective, at_least_float32

WATCH_EVERY = 100  # steps; looking at a statistic waits for the GPU


class CollapseWarning(UserWarning):
    """The embeddings of a batch are nearly one point."""


class Triplet(Objective):
    """[d(a, p) − d(a, n) + margin]₊, averaged over the triplets where it is above 0 (MinkLoc3D, arXiv:2011.04530).

    Args:
        margin: also the width of the semi-hard band.
        mining: how each batch's triplets are chosen.
        swap: use d(p, n) if it is smaller than d(a, n), and (p, n) is itself a negative pair.
        normalize: put the embeddings on the unit sphere first.
        per_pair: the most semi-hard negatives for one positive pair.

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
        self.margin, self.mining, self.swap, self.per_pair = margin, mining, swap, per_pair
        self.metric, self.calls = "cosine" if normalize else "euclidean", 0

    def forward(self, queries: Tensor, references: Tensor | None, relations: Any) -> Loss:
        block, left = relation_block(relations, queries, references), self._prepared(queries)
        right = left if references is None else self._prepared(references)
        keep, a, p, n = self._mine(left, block, None if references is None else right)
        anchor = left if a is None else left.index_select(0, a)
        near, far = _Distances.apply(anchor, right, torch.stack([p, n]))
        if self.swap:
            across = _Distances.apply(right.index_select(0, p), right, n[None])[0]
            has_a_row = p < len(block)  # a further reference has no query, so its relation to n is not known
            is_negative = has_a_row & (block[p * has_a_row, n] == NEGATIVE)
            far = torch.where((across < far) & is_negative, across, far)
        losses = (near - far + self.margin).relu() * keep

        with torch.no_grad():
            anchors, active = keep.sum(), (losses > 0).sum()
            means = torch.stack([active, -(far * keep).sum(), -(near * keep).sum()]) / anchors.clamp(min=1)
            statistics = dict(zip(("active", "hardness", "positive_score"), means, strict=True))
            statistics["spread"] = (left - left.mean(dim=0)).norm(dim=1).mean()
        if a is not None:
            anchors = ((block == POSITIVE).sum(dim=1) * (block == NEGATIVE).any(dim=1)).sum()
            statistics["empty_band"] = 1 - len((a * block.shape[1] + p).unique()) / anchors.clamp(min=1)
        watching = self.checks_input and self.calls % WATCH_EVERY == 0
        if watching and statistics["spread"] < self.margin / 20:  # a fresh network starts narrow
            warnings.warn(str(self.diagnose({"spread": float(statistics["spread"])})), CollapseWarning, stacklevel=4)
        self.calls += 1
        return Loss(losses.sum() / active.clamp(min=1), anchors, statistics)

    def diagnose(self, statistics: Mapping[str, float]) -> str | None:
        if statistics["spread"] >= self.margin / 5:
            return None
        return (
            f"The embeddings have collapsed: they lie {statistics['spread']:.2g} from their mean, and the margin is "
            f"{self.margin:g}. Try smaller batches, semi-hard mining, or a lower learning rate."
        )

    def _prepared(self, embeddings: Tensor) -> Tensor:
        embeddings = at_least_float32(embeddings)
        return torch.nn.functional.normalize(embeddings) if self.metric == "cosine" else embeddings

    def _mine(self, left: Tensor, block: Tensor, right: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Which triplets count, and their rows. Without anchors, there is one triplet for each row."""
        if self.mining == "semi-hard":
            # As with the other kinds, the loop deals with NaN: it skips the step or names the row.
            left, right = left.detach().nan_to_num(), None if right is None else right.detach().nan_to_num()
            a, p, n = semi_hard(left, block, right, self.margin, self.per_pair, self.generator)
            return torch.ones_like(a, dtype=torch.bool), a, p, n
        hard = self.mining == "batch-hard"
        keep, p, n = hardest_for_each(left, block, right) if hard else random_for_each(block, self.generator)
        return keep, None, p, n


class _Distances(torch.autograd.Function):
    """From each of `left` to its `chosen` [C, len(left)] of `right`. Autograd's own way takes thrice the passes."""

    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, chosen: Tensor) -> Tensor:
        gaps = right.index_select(0, chosen.flatten()).view(*chosen.shape, left.shape[1]).sub_(left)
        context.save_for_backward(gaps, distances := gaps.norm(dim=2), chosen)
        context.shape = right.shape
        return distances

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gaps, distances, chosen = context.saved_tensors
        pulls = gaps * (gradient / distances).where(distances > 0, 0)[..., None]
        return (
            -sum(pulls[1:], pulls[0]),
            pulls.new_zeros(context.shape).index_add_(0, chosen.flatten(), pulls.flatten(0, 1)),
            None,
        )
