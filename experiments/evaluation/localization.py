"""Where in a frame its sound comes from: cIoU and AUC, beside a guess that ignores both."""

import json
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
THRESHOLDS = np.arange(21) / 20
CENTRE = -np.hypot(*(np.indices((SIDE, SIDE)) - (SIDE - 1) / 2))


def truth(boxes: Any, consensus: int = 1) -> np.ndarray:
    """Each pixel's share, at most 1, of `consensus` boxes. A box is [left, top, right, bottom] in fractions."""
    votes = np.zeros((SIDE, SIDE))
    for left, top, right, bottom in (np.clip(np.reshape(boxes, (-1, 4)), 0, 1) * SIDE).astype(int):
        votes[top:bottom, left:right] += 1
    return np.minimum(votes / consensus, 1)


def ciou(heat: np.ndarray, wanted: np.ndarray) -> float:
    """The prediction is whatever lies above the map's median, so a constant map predicts nothing."""
    chosen = wanted[heat > np.median(heat)]
    return float(chosen.sum() / max(wanted.sum() + (chosen == 0).sum(), 1e-9))


def summary(cious: np.ndarray, prefix: str = "") -> dict[str, np.ndarray]:
    """For each clip, its part in AUC and in the reported cIoU, which is the share of clips at 0.5 or more."""
    return {
        f"{prefix}auc": np.asarray(np.trapezoid(1.0 * (cious[:, None] >= THRESHOLDS), THRESHOLDS)),
        f"{prefix}ciou": cious >= 0.5,
    }


@dataclass(frozen=True)
class Localization(Evaluator):
    """Scores each frame's heat map against its `boxes` column, a JSON list of boxes.

    `centre_auc` and `centre_ciou` are those of a fixed disc in the middle. A split without boxes is scored by
    `match_rate` instead: how often a frame responds more to its own sound than to another clip's.

    Args:
        consensus: how many boxes must cover a pixel for it to count in full: 1 for VGG-SS, 2 for Flickr.
    """

    consensus: PositiveInt = 1

    takes_maps = True

    def check(self, data: Dataset, split: str) -> None:
        rows = data.split(split)
        if rows.references is None:
            raise InputError(f"{data.manifest.source} needs a reference column, with each frame's sound.")
        if not _boxes(rows) and len(rows) < 2:
            raise InputError(f"The {split} rows of {data.manifest.source} need boxes, or more than one clip.")

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        rows = data.split(split)
        if not (boxes := _boxes(rows)):
            return _match_rates(rows, embed)
        scored, found = np.array(list(boxes)), []
        for row, heat in zip(scored, _heat_maps(rows[scored], embed), strict=True):
            wanted = truth(boxes[row], self.consensus)
            found.append((ciou(heat, wanted), ciou(CENTRE, wanted)))
        ours, centre = np.array(found).T
        return Scores(scored, summary(ours) | summary(centre, "centre_"))

    def illustrate(self, rows: Dataset, inputs: Inputs, embed: Embed) -> list[Figure]:
        shown = rows[np.random.default_rng(0).permutation(len(rows))[:12]]
        boxes, figures = _boxes(shown), []
        for row, heat in enumerate(_heat_maps(shown, embed)):
            frame = np.asarray(Image.fromarray(shown.queries.items([row], inputs)[0]).resize((SIDE, SIDE)), float)
            warmth = ((heat - heat.min()) / max(np.ptp(heat), 1e-9))[..., None]
            frame = 0.5 * frame + 0.5 * (warmth * [255, 60, 0] + (1 - warmth) * [0, 60, 255])
            wanted, caption = truth(boxes.get(row, []), self.consensus), shown.manifest.id(row)
            frame[np.hypot(*np.gradient(np.sign(wanted))) > 0] = 0, 255, 0
            caption += f", cIoU {ciou(heat, wanted):.2f}" if row in boxes else ""
            figures.append((caption, picture(Image.fromarray(frame.astype(np.uint8)))))
        return figures


def _boxes(rows: Dataset) -> dict[int, np.ndarray]:
    found = {}
    for row, cell in enumerate(rows.manifest.column("boxes") if "boxes" in rows.manifest else ()):
        try:
            if cell:
                found[row] = boxes = np.array(json.loads(cell), float, ndmin=2)
                if boxes.size and not (boxes.shape[1:] == (4,) and (boxes < 1.5).all()):
                    raise ValueError
        except (ValueError, TypeError) as error:
            problem = f"boxes must be like [[left, top, right, bottom]], in fractions of the frame, not {cell!r}."
            raise rows.manifest.error(row, problem) from error
    return found


def _embedded(rows: Dataset, embed: Embed) -> Iterator[tuple[Dataset, torch.Tensor, torch.Tensor]]:
    for block in np.array_split(np.arange(len(rows)), -(-len(rows) // CLIPS_AT_ONCE)):
        table = embed(clips := rows[block])
        yield clips, normalize(table.queries, dim=-1), normalize(table.references, dim=-1)


def _heat_maps(rows: Dataset, embed: Embed) -> Iterator[np.ndarray]:
    for _, maps, sounds in _embedded(rows, embed):
        heat = torch.einsum("ihwd,id->ihw", maps, sounds)[:, None]
        yield from interpolate(heat.double(), (SIDE, SIDE), mode="bilinear")[:, 0].round(decimals=12).cpu().numpy()


def _match_rates(rows: Dataset, embed: Embed) -> Scores:
    rates = []
    for clips, maps, sounds in _embedded(rows, embed):
        peaks = torch.einsum("ihwd,jd->ijhw", maps, sounds).amax(dim=(2, 3)).cpu().numpy()
        rivals = clips.relations(negative_beyond=0).among(range(len(clips))) == NEGATIVE
        rates.append((rivals & (peaks < peaks.diagonal()[:, None])).sum(axis=1) / np.maximum(rivals.sum(axis=1), 1))
    return Scores(np.arange(len(rows)), {"match_rate": np.concatenate(rates)})
