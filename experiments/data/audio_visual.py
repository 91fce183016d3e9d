"""Reads video frames and their sounds (Localizing Visual Sounds the Hard Way, arXiv:2104.02691)."""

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

MARGIN_SHARE = 0.05  # of a frame's side, at every edge
MIRROR_BIT = 32  # the bit of a row's seed that decides whether its frame is mirrored
POWER_FLOOR = 1e-7  # keeps the logarithm of silence finite
LOG_POWER_SCALE = 12  # divides the log spectrogram, to bring its values near 1
SPECTROGRAM_PREVIEW_SIZE = (128, 96)  # width and height


@dataclass(frozen=True)
class AudioVisual(Inputs):
    """Inputs whose queries are pictures, and whose references are sound files of any rate and number of channels.

    Args:
        size: The side of a frame, in pixels. Evaluation sees the whole frame, so that its boxes stay in place. Training
            sees a random crop of a frame that is a tenth larger.
        mirror: Whether training mirrors half of the frames.
        rate: Sound is mixed to mono and resampled to this many samples a second.
        seconds: The length of a clip. Shorter clips are repeated, and longer ones are cut.
        window: The length of the spectrogram's window, in samples.
        hop: The step from one window to the next, in samples.
        bits: How many bits of a 16-bit picture hold data, as for `Images`.

    Raises:
        InputError: If `hop` exceeds `window`, or `window` exceeds the clip.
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
        """The inputs that read the frames, with a margin for training's random crop."""
        return Images(self.size, shift=round(self.size * MARGIN_SHARE), bits=self.bits)

    def read(self, cell: str, side: Side) -> np.ndarray:
        """Return a query's frame as [H, W, 3] bytes, or a reference's [frequencies, times] log spectrogram.

        Raises:
            ValueError: If the file `cell` holds no picture, or no sound.
        """
        if side == "query":
            return self.frames.read(cell, side)
        samples = self._read_sound(cell)
        _, _, power = signal.spectrogram(samples, self.rate, nperseg=self.window, noverlap=self.window - self.hop)
        return (np.log(power + POWER_FLOOR) / LOG_POWER_SCALE).astype(np.float32)

    def augment(self, queries: Any, references: Any, seeds: Seeds) -> tuple[Any, Any]:
        """Return the frames, cropped and mirrored as each row's seed decides, and the sounds as they are."""
        frames, _ = self.frames.augment(queries, None, seeds)
        if self.mirror:
            is_mirrored = (seeds.rows >> MIRROR_BIT) % 2 == 1
            frames[is_mirrored] = frames[is_mirrored, :, ::-1]
        return frames, references

    def collate(self, items: Any, side: Side) -> torch.Tensor:
        """Return frames as [B, 3, size, size] bytes, or spectrograms as [B, 1, frequencies, times] floats."""
        if side == "reference":
            return torch.tensor(np.asarray(items))[:, None]
        # A frame that still has its margin is shrunk and not cropped, so that evaluation sees all of it.
        without_margin = Images(self.size)
        return self.frames.collate([without_margin.read(frame, side) for frame in items], side)

    def preview(self, item: np.ndarray, side: Side) -> Preview:
        """Return a thumbnail of a frame, or of a spectrogram, with loud parts dark and high frequencies at the top."""
        if side == "query":
            return picture(Image.fromarray(item))
        value_range = max(np.ptp(item), 1e-6)  # silence has none
        shades = 255 - 255 * (item[::-1] - item.min()) / value_range
        return picture(Image.fromarray(shades.astype(np.uint8)).resize(SPECTROGRAM_PREVIEW_SIZE))

    def _read_sound(self, path: str) -> np.ndarray:
        """Return `seconds` of mono samples at `rate`, between -1 and 1."""
        with require("soundfile", "audio").SoundFile(path) as file:
            file_rate = file.samplerate
            channels = file.read(int(self.seconds * file_rate) + 1, always_2d=True)
        if not len(channels) or not np.isfinite(channels).all():
            raise ValueError("it holds no sound")
        samples = signal.resample_poly(channels.mean(axis=1), self.rate, file_rate)
        samples = np.resize(samples, int(self.seconds * self.rate))  # repeats a short clip
        return samples.clip(-1, 1)
