"""A loss that finds hard negatives within one video frame (Localizing Visual Sounds the Hard Way, arXiv:2104.02691)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from hardneg.miners import NEGATIVE, InputError
from hardneg.miners.in_batch import full_precision, relation_block
from hardneg.models.losses.objective import Loss, Objective, at_least_float32, mean_where


def soft_pool(scores: Tensor, margins: Tensor) -> Tensor:
    """Return the mean of `scores` over their last axis, weighted by the sigmoid of `margins`, of the same shape.

    The weights are computed as a softmax, so that the mean is still defined where every sigmoid underflows to 0.
    """
    return (logsigmoid(margins).softmax(dim=-1) * scores).sum(dim=-1)


class SoftThresholds(Objective):
    """The tri-map loss, which teaches a model where in a frame a sound comes from.

    Each location of a frame is scored by its cosine with the frame's own sound. The locations above the threshold
    `positive` together form the positive. Those below the threshold `negative` form the hard negative, and those
    between count for neither. The other clips' sounds are the easy negatives, where the relations call them negatives.

    Args:
        positive: The cosine above which a location is positive.
        negative: The cosine below which a location is negative.
        softness: The width of the sigmoid that stands in for each threshold. Smaller is sharper.
        temperature: The temperature of the final softmax over the positive and the negatives.
        band: Whether to ignore the locations between the thresholds. If False, all that is not positive is negative.
        hard_negative: Whether to use the hard negative. If False, only the easy negatives remain.

    Raises:
        InputError: If the thresholds are in the wrong order, or `softness` or `temperature` is not above 0.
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
        self.positive = positive
        self.negative = negative if band else positive
        self.softness = softness
        self.temperature = temperature
        self.hard_negative = hard_negative

    def forward(self, queries: Tensor, references: Tensor | None, relations: Any) -> Loss:
        """Return the loss of one batch, as `of_scores` describes it.

        Args:
            queries: [B, H, W, D] feature maps of the frames.
            references: [R, D] embeddings of the sounds, of which the first B are the frames' own.
            relations: The [B, R] block from `Relations.among`.

        Raises:
            InputError: If there are no references, or `relations` has the wrong shape.
        """
        if references is None:
            raise InputError("Soft thresholds need two views: a frame as the query, and a sound as the reference.")
        with full_precision(queries):
            locations = at_least_float32(queries).reshape(len(queries), -1, queries.shape[-1])
            locations = normalize(locations, dim=-1)
            sounds = normalize(at_least_float32(references))
            scores = torch.einsum("iud,jd->iju", locations, sounds)
        return self.of_scores(scores, relation_block(relations, queries, references))

    def of_scores(self, scores: Tensor, block: Tensor) -> Loss:
        """Return the loss from cosines that are already computed.

        Args:
            scores: [B, R, H·W] cosines, indexed by frame, sound and location.
            block: [B, R] relations of the frames to the sounds.

        Returns:
            The loss, whose anchors are the frames that have a negative. The statistics are `hardness` (the hard
            negative's score), `positive_score`, and `positive_area` (the share of a frame above the upper threshold).
        """
        pair_scores = soft_pool(scores, (scores - self.positive) / self.softness)  # [B, R]
        own_sound_scores = scores.diagonal().T  # [B, H·W]
        hard_scores = soft_pool(own_sound_scores, (self.negative - own_sound_scores) / self.softness)  # [B]
        is_easy_negative = (block == NEGATIVE).fill_diagonal_(False)

        # The positive is column 0.
        columns = [pair_scores.diagonal()[:, None], pair_scores.where(is_easy_negative, -torch.inf)]
        if self.hard_negative:
            columns.append(hard_scores[:, None])
        logits = torch.cat(columns, dim=1) / self.temperature
        losses = -logits.log_softmax(dim=1)[:, 0]

        is_anchor = is_easy_negative.any(dim=1) | self.hard_negative
        statistics = {
            "hardness": mean_where(hard_scores.detach(), is_anchor),
            "positive_score": mean_where(pair_scores.diagonal().detach(), is_anchor),
            "positive_area": mean_where((own_sound_scores > self.positive).float().mean(dim=1), is_anchor),
        }
        return Loss(losses.mean(), is_anchor.sum(), statistics)
