"""Pictures as inputs."""

import io
from copy import copy
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from pydantic import Field

from hardneg.experiments.data.augment import augment_pair
from hardneg.experiments.data.inputs import Inputs, Preview, Seeds, Side
from hardneg.experiments.data.pixels import Bits, open_rgb
from hardneg.experiments.io import limits
from hardneg.models.extras import require

Pixels = Annotated[int, Field(ge=1, le=limits.PICTURE_SIDE)]
Size = Pixels | tuple[Pixels, Pixels]


@dataclass(frozen=True)
class Images(Inputs):
    """Picture files, in RGB at one size.

    Args:
        size: what the encoder sees: a side, or [height, width]. By default, the size that it was published for.
        query_size: another size for the queries, such as panoramas.
        shift: pictures are read this many pixels larger on every side. Training crops both views of a row
            at one random place, and evaluation crops the middle.
        augmentation: Sample4Geo's, for ground `panorama` or `drone` queries against satellite references,
            or `photo` for its part that suits any picture.
        resize: `auto` resizes and crops as the encoder was published to. `squash`, and any encoder that publishes
            nothing, stretches the whole picture to the size.
        bits: how many bits of a 16-bit picture hold data. `auto` takes the fewest of 8, 10, 12 and 16 that fit it.
        fallback_size: the size for an encoder that publishes none.
    """

    size: Size | None = None
    query_size: Size | None = None
    shift: Annotated[int, Field(ge=0, le=limits.PICTURE_SIDE // 8)] = 0
    augmentation: Literal["none", "photo", "panorama", "drone"] = "none"
    resize: Literal["auto", "squash"] = "auto"
    bits: Bits = "auto"
    fallback_size: Size = 32
    published: dict[str, Any] = field(default_factory=dict, init=False, hash=False)  # timm's data config

    modality = "images"

    def fitted_to(self, encoder: type, settings: dict[str, Any]) -> Images:
        if not hasattr(encoder, "published_preprocessing") or (self.size and self.resize == "squash"):
            return self
        fitted = copy(self)
        object.__setattr__(fitted, "published", encoder.published_preprocessing(settings))
        return fitted

    def shape(self, side: Side, margin: int = 0) -> tuple[int, int]:
        size = (self.query_size if side == "query" else None) or self.size
        size = size or self.published.get("input_size", ())[1:] or self.fallback_size
        height, width = (size, size) if isinstance(size, int) else size
        return height + 2 * margin, width + 2 * margin

    def read(self, cell: str | np.ndarray, side: Side) -> np.ndarray:
        height, width = self.shape(side, self.shift)
        if isinstance(cell, np.ndarray):  # built-in data, which comes with its margin
            if cell.shape == (height, width, 3):
                return cell
            image = Image.fromarray(cell)
        elif self.published and self.resize == "auto":
            return self._as_published(open_rgb(cell, self.bits), side)
        else:
            image = open_rgb(cell, self.bits, at_least=max(height, width))
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))

    def augment(self, queries: Any, references: Any, seeds: Seeds) -> tuple[Any, Any]:
        places = np.divmod(seeds.rows % (2 * self.shift + 1) ** 2, 2 * self.shift + 1)
        queries = self._crop(queries, "query", *places)
        references = None if references is None else self._crop(references, "reference", *places)
        if self.augmentation != "none":
            for at, seed in enumerate(seeds.rows):
                pair = [queries[at]] if references is None else [queries[at], references[at]]
                queries[at], *rest = augment_pair(pair, self.augmentation, np.random.default_rng(seed))
                if rest:
                    references[at] = rest[0]
        return queries, references

    def collate(self, items: Any, side: Side) -> torch.Tensor:
        if items[0].shape[:2] != self.shape(side):
            items = self._crop(items, side, self.shift, self.shift)
        return torch.from_numpy(np.ascontiguousarray(items)).permute(0, 3, 1, 2)

    def preview(self, item: np.ndarray, side: Side) -> Preview:
        return picture(Image.fromarray(self._crop([item], side, self.shift, self.shift)[0]))

    def _as_published(self, image: Image.Image, side: Side) -> np.ndarray:
        """timm's own transform. The margin for `shift` mirrors the edges, so that the middle stays exactly timm's."""
        config = self.published | {"input_size": (3, *self.shape(side))}
        transform = require("timm", "images").data.create_transform(**config, normalize=False)
        pixels = transform(image).permute(1, 2, 0).numpy()
        return np.pad(pixels, [(self.shift, self.shift), (self.shift, self.shift), (0, 0)], "reflect")

    def _crop(self, items: Any, side: Side, top: Any, left: Any) -> np.ndarray:
        windows = sliding_window_view(np.asarray(items), (*self.shape(side), 3), axis=(1, 2, 3))
        return windows[np.arange(len(items)), top, left, 0]


def picture(image: Image.Image, within: tuple[int, int] = (384, 192)) -> Preview:
    file, kind = io.BytesIO(), "png" if max(image.size) <= 64 else "jpeg"
    image.thumbnail(within)
    image.save(file, kind)
    return Preview(file.getvalue(), f"image/{kind}")
