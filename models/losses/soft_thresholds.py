"""Hard negatives within one frame (Localizing Visual Sounds the Hard Way, arXiv:2104.02691)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from hardneg.miners import NEGATIVE, InputError
from hardneg.miners.in_batch import full_precision, relation_block
from hardneg.models.losses.objective import Loss, Objective, at_least_float32, mean_where


def soft_pool(scores: Tensor, margins: Tensor) -> Tensor:
    """The mean over the last axis, weighted by σ(margins). As a softmax, it holds where every weight underflows."""
    return (logsigmoid(margins).softmax(dim=-1) * scores).sum(dim=-1)


class SoftThresholds(Objective):
    """The tri-map loss. Queries are [B, H, W, D] maps of a frame, and references are [B, D] vectors of its sound.

    Locations that score above `positive` are the frame's positive, those below `negative` are its hard negative,
    and those between count for neither. The other clips' sounds are its easy negatives, where they are negatives.

    Args:
        positive, negative: the two thresholds on the cosine.
        softness: how gradual they are.
        temperature: of the final softmax.
        band: without it, all that is not positive is negative.
        hard_negative: without it, only the easy negatives remain.
    """

    takes_maps = True

    def __init__(
        self,
        positive: float = 0.65,
        negative: float = 0.4,
        softness: float = 0.03,
        temperature: float = 0.07,
        band: bool = True,
        hard_negative: bool = True,
    ) -> None:
        super().__init__()
        if band and negative > positive:
            raise InputError(f"The negative threshold ({negative}) cannot exceed the positive one ({positive}).")
        if not (softness > 0 and temperature > 0):
            raise InputError("softness and temperature must be above 0.")
        self.positive, self.negative = positive, negative if band else positive
        self.softness, self.temperature, self.hard_negative = softness, temperature, hard_negative

    def forward(self, queries: Tensor, references: Tensor | None, relations: Any) -> Loss:
        if references is None:
            raise InputError("Soft thresholds need two views: a frame as the query, and a sound as the reference.")
        with full_precision(queries):
            locations = normalize(at_least_float32(queries).reshape(len(queries), -1, queries.shape[-1]), dim=-1)
            scores = torch.einsum("iud,jd->iju", locations, normalize(at_least_float32(references)))
        return self.of_scores(scores, relation_block(relations, queries, references))

    def of_scores(self, scores: Tensor, block: Tensor) -> Loss:
        """The loss from cosines [frame, sound, location]."""
        pooled, own = soft_pool(scores, (scores - self.positive) / self.softness), scores.diagonal().T
        hard = soft_pool(own, (self.negative - own) / self.softness)
        easy = (block == NEGATIVE).fill_diagonal_(False)
        rivals = [pooled.diagonal()[:, None], pooled.where(easy, -torch.inf), *[hard[:, None]] * self.hard_negative]
        losses = -(torch.cat(rivals, dim=1) / self.temperature).log_softmax(dim=1)[:, 0]
        anchors = easy.any(dim=1) | self.hard_negative
        statistics = {
            "hardness": mean_where(hard.detach(), anchors),
            "positive_score": mean_where(pooled.diagonal().detach(), anchors),
            "positive_area": mean_where((own > self.positive).float().mean(dim=1), anchors),
        }
        return Loss(losses.mean(), anchors.sum(), statistics)
