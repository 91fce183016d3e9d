"""The pair loss that assignment mining trains with."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from hardneg.miners import NEGATIVE, POSITIVE, InputError
from hardneg.miners.in_batch import full_precision, relation_block
from hardneg.models.losses.objective import Loss, Objective, at_least_float32, mean_where


class PairLoss(Objective):
    """Binary cross-entropy on pairs, with the logit scale · (cosine − threshold).

    The scale and the threshold are both learned. All positives together weigh the same as all negatives together.

    The pairs are rows (0, 1), (2, 3), …, as the `Assignment` planner lays them out. With two views, the positives are
    the even rows' queries with their own references. Other planners lay out no negative pairs, and then every negative
    pair in the batch is used.

    Args:
        scale: The scale at the start of training.
        threshold: The cosine that separates positives from negatives at the start of training.

    Raises:
        InputError: If `scale` is not above 0.
    """

    def __init__(self, scale: float = 10.0, threshold: float = 0.5) -> None:
        super().__init__()
        if not scale > 0:
            raise InputError(f"scale must be above 0, not {scale}.")
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))
        self.threshold = nn.Parameter(torch.tensor(float(threshold)))

    def forward(self, queries: Tensor, references: Tensor | None, relations: Any) -> Loss:
        """Return the loss of one batch. The arguments are those of `Objective.forward`.

        Returns:
            The loss, whose anchors are the positive pairs. It is 0 unless the batch has pairs of both kinds. The
            statistics are `hardness` (the negatives' cosine), `positive_score` (the positives' cosine) and `accuracy`
            (the balanced share of pairs on the right side of the threshold).

        Raises:
            InputError: If `relations` has the wrong shape.
        """
        block = relation_block(relations, queries, references)
        is_positive, is_negative = _choose_pairs(block, two_views=references is not None)
        with full_precision(queries):
            unit_queries = normalize(at_least_float32(queries))
            unit_references = unit_queries if references is None else normalize(at_least_float32(references))
            scores = unit_queries @ unit_references.T
        logits = self.log_scale.exp() * (scores - self.threshold)
        positive_loss = mean_where(softplus(-logits), is_positive)
        negative_loss = mean_where(softplus(logits), is_negative)
        value = (positive_loss + negative_loss) / 2

        scores = scores.detach()
        above_threshold = (logits > 0).float()
        statistics = {
            "hardness": mean_where(scores, is_negative),
            "positive_score": mean_where(scores, is_positive),
            "accuracy": (mean_where(above_threshold, is_positive) + mean_where(1 - above_threshold, is_negative)) / 2,
        }
        has_both_kinds = is_positive.any() & is_negative.any()  # a factor, as an `if` would wait for the GPU
        return Loss(value * has_both_kinds, is_positive.sum() * has_both_kinds, statistics)


def _choose_pairs(block: Tensor, two_views: bool) -> tuple[Tensor, Tensor]:
    """Return [B, R] masks of the positive pairs and of the negative pairs that the loss uses."""
    is_planned = torch.zeros_like(block, dtype=torch.bool)
    even_rows = slice(0, len(block) - 1, 2)
    is_planned.diagonal(1)[even_rows].fill_(True)
    if two_views:
        is_planned.diagonal(0)[even_rows].fill_(True)
    is_negative = block == NEGATIVE
    is_planned_negative = is_planned & is_negative
    return is_planned & (block == POSITIVE), torch.where(is_planned_negative.any(), is_planned_negative, is_negative)
