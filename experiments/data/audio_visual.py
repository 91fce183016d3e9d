"""A frame and its sound as inputs (Localizing Visual Sounds the Hard Way, arXiv:2104.02691)."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveInt
from scipy import signal

from hardneg.experiments.data.images import Images, Pixels, picture
from hardneg.experiments.data.inputs import Inputs, Preview, Seeds, Side
from hardneg.experiments.data.pixels import Bits
from hardneg.miners import InputError
from hardneg.models.extras import require


@dataclass(frozen=True)
class AudioVisual(Inputs):
    """Queries are pictures, and references are sound files of any rate and any number of channels.

    Args:
        size: the frame's side. Evaluation sees the whole frame, so that boxes stay in place. Training sees a
            random crop of a frame that is a tenth larger.
        mirror: whether training mirrors half of the frames.
        rate: sound is mixed to mono and resampled to this.
        seconds: shorter clips are repeated, and longer ones cut.
        window, hop: of the spectrogram, in samples.
        bits: as for pictures.
    """

    size: Pixels = 224
    mirror: bool = True
    rate: Annotated[int, Field(ge=1, le=384_000)] = 16_000
    seconds: Annotated[float, Field(gt=0, le=3600)] = 10
    window: PositiveInt = 512
    hop: PositiveInt = 238
    bits: Bits = "auto"

    modality = "audio-visual"

    def __post_init__(self) -> None:
        if not self.hop <= self.window <= self.rate * self.seconds:
            raise InputError("hop cannot exceed window, nor window the clip's length in samples.")

    @property
    def frames(self) -> Images:
        return Images(self.size, shift=round(self.size * 0.05), bits=self.bits)

    def read(self, cell: str, side: Side) -> np.ndarray:
        if side == "query":
            return self.frames.read(cell, side)
        with require("soundfile", "audio").SoundFile(cell) as file:
            channels, rate = file.read(int(self.seconds * file.samplerate) + 1, always_2d=True), file.samplerate
        if not len(channels) or not np.isfinite(channels).all():
            raise ValueError("it holds no sound")
        samples = np.resize(signal.resample_poly(channels.mean(axis=1), self.rate, rate), int(self.seconds * self.rate))
        power = signal.spectrogram(samples.clip(-1, 1), self.rate, nperseg=self.window, noverlap=self.window - self.hop)
        return (np.log(power[2] + 1e-7) / 12).astype(np.float32)

    def augment(self, queries: Any, references: Any, seeds: Seeds) -> tuple[Any, Any]:
        frames = self.frames.augment(queries, None, seeds)[0]
        mirrored = (seeds.rows >> 32) % 2 * self.mirror == 1
        frames[mirrored] = frames[mirrored, :, ::-1]
        return frames, references

    def collate(self, items: Any, side: Side) -> torch.Tensor:
        if side == "reference":
            return torch.tensor(np.asarray(items))[:, None]
        return self.frames.collate([Images(self.size).read(frame, side) for frame in items], side)

    def preview(self, item: np.ndarray, side: Side) -> Preview:
        if side == "query":
            return picture(Image.fromarray(item))
        shades = 255 - 255 * (item[::-1] - item.min()) / max(np.ptp(item), 1e-6)
        return picture(Image.fromarray(shades.astype(np.uint8)).resize((128, 96)))
