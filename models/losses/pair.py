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
    """Binary cross-entropy on scale·(cosine − threshold), both learned. Positives and negatives weigh the same.

    The pairs are rows (0, 1), (2, 3), … as the `Assignment` planner lays them out; with two views, the even rows'
    own references are the positives. Other planners lay out no negative pairs, and then all of the batch's serve.
    """

    def __init__(self, scale: float = 10.0, threshold: float = 0.5) -> None:
        super().__init__()
        if not scale > 0:
            raise InputError(f"scale must be above 0, not {scale}.")
        self.log_scale, self.threshold = (nn.Parameter(torch.tensor(float(x))) for x in (math.log(scale), threshold))

    def forward(self, queries: Tensor, references: Tensor | None, relations: Any) -> Loss:
        block = relation_block(relations, queries, references)
        planned = torch.zeros_like(block, dtype=torch.bool)
        for offset in (1,) if references is None else (0, 1):
            planned.diagonal(offset)[: len(queries) - 1 : 2].fill_(True)
        positive, negative = planned & (block == POSITIVE), block == NEGATIVE
        negative = torch.where((planned & negative).any(), planned & negative, negative)
        with full_precision(queries):
            left = normalize(at_least_float32(queries))
            scores = left @ (left if references is None else normalize(at_least_float32(references))).T
        logits = self.log_scale.exp() * (scores - self.threshold)
        usable = positive.any() & negative.any()
        value = (mean_where(softplus(-logits), positive) + mean_where(softplus(logits), negative)) / 2
        scores, above = scores.detach(), (logits > 0).float()
        statistics = {
            "hardness": mean_where(scores, negative),
            "positive_score": mean_where(scores, positive),
            "accuracy": (mean_where(above, positive) + mean_where(1 - above, negative)) / 2,
        }
        return Loss(value * usable, positive.sum() * usable, statistics)
