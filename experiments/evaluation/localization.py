"""Scores where in a frame a model places its sound, by consensus intersection over union (cIoU) and its AUC."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import PositiveInt
from torch.nn.functional import interpolate, normalize

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.images import picture
from hardneg.experiments.data.inputs import Inputs
from hardneg.experiments.evaluation import Embed, Evaluator, Figure, Scores
from hardneg.miners import NEGATIVE, InputError

SIDE = 224  # maps and boxes are compared at this size, whatever the frames' own
CLIPS_AT_ONCE = 128
THRESHOLDS = np.arange(21) / 20  # the cIoU thresholds over which the AUC is taken
SUCCESS_CIOU = 0.5  # a clip with at least this cIoU counts as localised
MAX_COORDINATE = 1.5  # a box may overhang its frame, but larger numbers must be pixels and not fractions
HEAT_DECIMALS = 12  # rounding keeps a constant map constant after interpolation
EPSILON = 1e-9  # guards divisions by zero

# The heat map of a guess that ignores the frame and the sound. Its hotter half is a disc in the middle.
CENTRE = -np.hypot(*(np.indices((SIDE, SIDE)) - (SIDE - 1) / 2))

FIGURE_COUNT = 12
HOT_COLOUR = (255, 60, 0)
COLD_COLOUR = (0, 60, 255)
OUTLINE_COLOUR = (0, 255, 0)


def truth(boxes: Any, consensus: int = 1) -> np.ndarray:
    """Return the [SIDE, SIDE] ground truth of a frame: how fully each pixel belongs to the sound's source.

    Args:
        boxes: The frame's boxes, each as [left, top, right, bottom] in fractions of the frame.
        consensus: How many boxes must cover a pixel for it to get the full weight of 1.
    """
    votes = np.zeros((SIDE, SIDE))
    fractions = np.clip(np.reshape(boxes, (-1, 4)), 0, 1)
    for left, top, right, bottom in (fractions * SIDE).astype(int):
        votes[top:bottom, left:right] += 1
    return np.minimum(votes / consensus, 1)


def ciou(heat_map: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the cIoU of a `heat_map` with the `ground_truth` that `truth` gives. Both are [SIDE, SIDE].

    The prediction is whatever lies above the map's median, so a constant map predicts nothing.
    """
    predicted_weights = ground_truth[heat_map > np.median(heat_map)]
    union = ground_truth.sum() + (predicted_weights == 0).sum()
    return float(predicted_weights.sum() / max(union, EPSILON))


def summary(cious: np.ndarray, prefix: str = "") -> dict[str, np.ndarray]:
    """Turn N clips' cIoUs into the [N] values whose means are the reported metrics.

    Args:
        cious: Each clip's cIoU.
        prefix: Goes before the metrics' names.

    Returns:
        `ciou`, whose mean is the share of clips with a cIoU of 0.5 or more, and `auc`, whose mean is the area under
        that share as the threshold goes from 0 to 1.
    """
    passes = (cious[:, None] >= THRESHOLDS).astype(float)
    return {
        f"{prefix}auc": np.asarray(np.trapezoid(passes, THRESHOLDS)),
        f"{prefix}ciou": cious >= SUCCESS_CIOU,
    }


@dataclass(frozen=True)
class Localization(Evaluator):
    """Scores each frame's heat map against its `boxes` column, a JSON list of boxes.

    The heat map is the cosine of the sound's vector with each position of the frame's map. The metrics are `auc` and
    `ciou`. Beside them stand `centre_auc` and `centre_ciou`, which are those of a fixed disc in the middle.

    A split without boxes is scored by `match_rate` instead: how often a frame responds more to its own sound than to
    another clip's.

    Attributes:
        consensus: How many boxes must cover a pixel for it to count in full: 1 for VGG-SS, 2 for Flickr.
    """

    consensus: PositiveInt = 1

    takes_maps = True

    def check(self, data: Dataset, split: str) -> None:
        """Raise `InputError` unless the split has sounds, and either valid boxes or several clips."""
        rows = data.split(split)
        if rows.references is None:
            raise InputError(f"{data.manifest.source} needs a reference column, with each frame's sound.")
        if not _read_boxes(rows) and len(rows) < 2:
            raise InputError(f"The {split} rows of {data.manifest.source} need boxes, or more than one clip.")

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        """Score the clips that have boxes or, if none has, every clip's match rate. See `Evaluator.score`."""
        rows = data.split(split)
        boxes = _read_boxes(rows)
        if not boxes:
            return _match_rates(rows, embed)

        annotated = np.array(list(boxes))
        model_cious = []
        centre_cious = []
        for row, heat_map in zip(annotated, _heat_maps(rows[annotated], embed), strict=True):
            ground_truth = truth(boxes[row], self.consensus)
            model_cious.append(ciou(heat_map, ground_truth))
            centre_cious.append(ciou(CENTRE, ground_truth))
        return Scores(annotated, summary(np.array(model_cious)) | summary(np.array(centre_cious), "centre_"))

    def illustrate(self, rows: Dataset, inputs: Inputs, embed: Embed) -> list[Figure]:
        """Return a few frames, each with its heat map and the outline of its boxes. See `Evaluator.illustrate`."""
        shown = rows[np.random.default_rng(0).permutation(len(rows))[:FIGURE_COUNT]]
        boxes = _read_boxes(shown)
        figures = []
        for row, heat_map in enumerate(_heat_maps(shown, embed)):
            frame = shown.queries.items([row], inputs)[0]
            ground_truth = truth(boxes.get(row, []), self.consensus)
            caption = shown.manifest.id(row)
            if row in boxes:
                caption += f", cIoU {ciou(heat_map, ground_truth):.2f}"
            figures.append((caption, picture(_overlay(frame, heat_map, ground_truth))))
        return figures


def _overlay(frame: np.ndarray, heat_map: np.ndarray, ground_truth: np.ndarray) -> Image.Image:
    """Blend a frame with its heat map, and draw the outline of the ground truth on it."""
    pixels = np.asarray(Image.fromarray(frame).resize((SIDE, SIDE)), float)
    heat = (heat_map - heat_map.min()) / max(np.ptp(heat_map), EPSILON)
    colours = heat[..., None] * HOT_COLOUR + (1 - heat[..., None]) * COLD_COLOUR
    pixels = 0.5 * pixels + 0.5 * colours
    is_outline = np.hypot(*np.gradient(np.sign(ground_truth))) > 0
    pixels[is_outline] = OUTLINE_COLOUR
    return Image.fromarray(pixels.astype(np.uint8))


def _read_boxes(rows: Dataset) -> dict[int, np.ndarray]:
    """Return the boxes of each row whose `boxes` cell is not empty."""
    if "boxes" not in rows.manifest:
        return {}
    boxes = {}
    for row, cell in enumerate(rows.manifest.column("boxes")):
        if not cell:
            continue
        try:
            boxes[row] = _parse_boxes(cell)
        except (ValueError, TypeError) as error:
            problem = f"boxes must be like [[left, top, right, bottom]], in fractions of the frame, not {cell!r}."
            raise rows.manifest.error(row, problem) from error
    return boxes


def _parse_boxes(cell: str) -> np.ndarray:
    boxes = np.array(json.loads(cell), float, ndmin=2)
    if boxes.size and not (boxes.shape[1:] == (4,) and (boxes < MAX_COORDINATE).all()):
        raise ValueError("A box is four fractions.")
    return boxes


def _embed_in_blocks(rows: Dataset, embed: Embed) -> Iterator[tuple[Dataset, torch.Tensor, torch.Tensor]]:
    """Yield blocks of clips with their [B, H, W, D] maps and [B, D] sound vectors, of unit length.

    Maps are large, so those of a whole split may not fit in memory.
    """
    block_count = math.ceil(len(rows) / CLIPS_AT_ONCE)
    for block in np.array_split(np.arange(len(rows)), block_count):
        clips = rows[block]
        embeddings = embed(clips)
        yield clips, normalize(embeddings.queries, dim=-1), normalize(embeddings.references, dim=-1)


def _heat_maps(rows: Dataset, embed: Embed) -> Iterator[np.ndarray]:
    """Yield each clip's [SIDE, SIDE] heat map."""
    for _, maps, sounds in _embed_in_blocks(rows, embed):
        cosines = torch.einsum("ihwd,id->ihw", maps, sounds)
        enlarged = interpolate(cosines[:, None].double(), (SIDE, SIDE), mode="bilinear")[:, 0]
        yield from enlarged.round(decimals=HEAT_DECIMALS).cpu().numpy()


def _match_rates(rows: Dataset, embed: Embed) -> Scores:
    """Score each frame by the share of the negative sounds in its block to which it responds less than to its own."""
    rates = []
    for clips, maps, sounds in _embed_in_blocks(rows, embed):
        # peaks[i, j] is the strongest response of frame i to sound j.
        peaks = torch.einsum("ihwd,jd->ijhw", maps, sounds).amax(dim=(2, 3)).cpu().numpy()
        is_negative = clips.relations(negative_beyond=0).among(range(len(clips))) == NEGATIVE
        is_beaten = is_negative & (peaks < peaks.diagonal()[:, None])
        rates.append(is_beaten.sum(axis=1) / np.maximum(is_negative.sum(axis=1), 1))
    return Scores(np.arange(len(rows)), {"match_rate": np.concatenate(rates)})
