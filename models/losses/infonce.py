"""The symmetric InfoNCE loss."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hardneg.miners import NEGATIVE, POSITIVE, InputError
from hardneg.miners.in_batch import full_precision, relation_block
from hardneg.models.losses.objective import Loss, Objective, at_least_float32, mean_where


class InfoNCE(Objective):
    """Cross-entropy on cosine similarities, from queries to references and back (Sample4Geo, arXiv:2303.11851).

    A row's own pair competes with that row's negatives only. Other positives and unknown pairs are masked, and label
    smoothing is spread over the columns that remain. A row with no negative adds 0 to the loss.

    With one view, rows 0, 2, 4, … act as the queries and rows 1, 3, 5, … as their references, which is how the
    planners pack them.

    Args:
        temperature: The softmax's temperature at the start of training.
        learn_temperature: Whether the temperature is trained.
        smoothing: Label smoothing: the share of the target that is spread evenly over the columns.

    Raises:
        InputError: If `temperature` is not above 0, or `smoothing` is outside [0, 1).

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
        """Return the loss of one batch. The arguments are those of `Objective.forward`.

        Returns:
            The loss, whose anchors are the queries that have both their own positive and a negative. The statistics
            are `hardness` (the hardest negative's cosine), `positive_score` (the positive's cosine), `accuracy` (how
            often the positive beats every negative) and `temperature`.

        Raises:
            InputError: If `relations` has the wrong shape or, with two views, a query's own reference is no positive.
        """
        block = relation_block(relations, queries, references)
        if references is None:
            queries, references, block = _split_into_two_views(queries, block)
        elif self.checks_input and (block.diagonal() != POSITIVE).any():
            raise InputError("Each query's own reference must be a positive: make the Relations with two_views=True.")
        has_positive = block.diagonal() == POSITIVE
        is_negative = block == NEGATIVE
        is_negative.fill_diagonal_(False)

        with full_precision(queries):
            scores = normalize(at_least_float32(queries)) @ normalize(at_least_float32(references)).T
            logits = scores * self.log_scale.exp()
            query_losses = self._cross_entropy(logits, is_negative)
            if len(references) > len(queries):  # an extra reference has no query of its own to find
                logits = logits[:, : len(queries)]
            reference_losses = self._cross_entropy(logits.T, is_negative.T[: len(queries)])
            losses = query_losses + reference_losses

        is_anchor = has_positive & is_negative.any(dim=1)
        statistics = self._statistics(scores.detach(), is_negative, is_anchor)
        return Loss(mean_where(losses / 2, has_positive), is_anchor.sum(), statistics)

    def _cross_entropy(self, logits: Tensor, is_negative: Tensor) -> Tensor:
        """Return each row's smoothed cross-entropy, over its negatives and its target, which is on the diagonal."""
        in_softmax = is_negative.clone().fill_diagonal_(True)
        mean_logit = logits.where(in_softmax, 0).sum(dim=1) / in_softmax.sum(dim=1)
        target_logit = logits.diagonal() + self.smoothing * (mean_logit - logits.diagonal())
        return logits.where(in_softmax, -torch.inf).logsumexp(dim=1) - target_logit

    def _statistics(self, scores: Tensor, is_negative: Tensor, is_anchor: Tensor) -> dict[str, Tensor]:
        hardest = scores.where(is_negative, -1).amax(dim=1)
        return {
            "hardness": mean_where(hardest, is_anchor),
            "positive_score": mean_where(scores.diagonal(), is_anchor),
            "accuracy": mean_where((scores.diagonal() > hardest).float(), is_anchor),
            "temperature": (-self.log_scale.detach()).exp(),
        }


def _split_into_two_views(embeddings: Tensor, block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the even rows, the odd rows, and the relations between them. A last row without a partner is dropped."""
    end = len(embeddings) // 2 * 2
    return embeddings[:end:2], embeddings[1::2], block[:end:2, 1::2]
