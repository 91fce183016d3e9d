"""Symmetric InfoNCE."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hardneg.miners import NEGATIVE, POSITIVE, InputError
from hardneg.miners.in_batch import full_precision, relation_block
from hardneg.models.losses.objective import Loss, Objective, at_least_float32, mean_where


class InfoNCE(Objective):
    """Cross-entropy from queries to references and back, on cosines (Sample4Geo, arXiv:2303.11851).

    A row competes with its negatives only: other positives and unknown pairs are masked, and the smoothing
    is spread over the columns that remain. A row with no negative adds 0. With one view, rows 0, 2, 4, …
    act as the queries and rows 1, 3, 5, … as their references, which is how the planners pack them.

    Args:
        temperature: its first value.
        learn_temperature: whether it is trained.
        smoothing: the share of the target that is spread evenly.

    >>> from hardneg.miners import Relations
    >>> relations = Relations(4, two_views=True).among(range(4))
    >>> float(InfoNCE()(torch.eye(4), torch.eye(4), relations).statistics["accuracy"])
    1.0
    """

    def __init__(self, temperature: float = 0.07, learn_temperature: bool = True, smoothing: float = 0.1) -> None:
        super().__init__()
        if not temperature > 0:
            raise InputError(f"temperature must be above 0, not {temperature}.")
        if not 0 <= smoothing < 1:
            raise InputError(f"smoothing must be at least 0 and below 1, not {smoothing}.")
        self.smoothing = smoothing
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature)), requires_grad=learn_temperature)

    def forward(self, queries: Tensor, references: Tensor | None, relations: Any) -> Loss:
        block = relation_block(relations, queries, references)
        if references is None:
            end = len(queries) // 2 * 2
            queries, references, block = queries[:end:2], queries[1::2], block[:end:2, 1::2]
        elif self.checks_input and (block.diagonal() != POSITIVE).any():
            raise InputError("Each query's own reference must be a positive: make the Relations with two_views=True.")
        paired = block.diagonal() == POSITIVE
        negative = block == NEGATIVE
        negative.fill_diagonal_(False)
        with full_precision(queries):
            scores = normalize(at_least_float32(queries)) @ normalize(at_least_float32(references)).T
            logits = scores * self.log_scale.exp()
            losses = self._cross_entropy(logits, negative)
            if len(references) > len(queries):  # a further reference has no query to find
                logits = logits[:, : len(queries)]
            losses = losses + self._cross_entropy(logits.T, negative.T[: len(queries)])

        scores, anchors = scores.detach(), paired & negative.any(dim=1)
        hardest = scores.where(negative, -1).amax(dim=1)
        statistics = {
            "hardness": mean_where(hardest, anchors),
            "positive_score": mean_where(scores.diagonal(), anchors),
            "accuracy": mean_where((scores.diagonal() > hardest).float(), anchors),
            "temperature": (-self.log_scale.detach()).exp(),
        }
        return Loss(mean_where(losses / 2, paired), anchors.sum(), statistics)

    def _cross_entropy(self, logits: Tensor, negative: Tensor) -> Tensor:
        rivals = negative.clone().fill_diagonal_(True)
        spread = logits.where(rivals, 0).sum(dim=1) / rivals.sum(dim=1)
        target = logits.diagonal() + self.smoothing * (spread - logits.diagonal())
        return logits.where(rivals, -torch.inf).logsumexp(dim=1) - target
