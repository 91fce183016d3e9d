"""Pictures as inputs."""

import io
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from pydantic import Field

from hardneg.experiments import limits
from hardneg.experiments.data.augment import augment_pair
from hardneg.experiments.data.inputs import Inputs, Preview, Seeds, Side

Pixels = Annotated[int, Field(ge=1, le=limits.PICTURE_SIDE)]
Size = Pixels | tuple[Pixels, Pixels]


@dataclass(frozen=True)
class Images(Inputs):
    """Picture files, in RGB at one size.

    Args:
        size: what the encoder sees: a side, or [height, width].
        query_size: another size for the queries, such as panoramas.
        shift: pictures are read this many pixels larger on every side. Training crops both views of a row
            at one random place, and evaluation crops the middle.
        augmentation: Sample4Geo's, for ground `panorama` or `drone` queries against satellite references,
            or `photo` for its part that suits any picture.
    """

    size: Size = 32
    query_size: Size | None = None
    shift: Annotated[int, Field(ge=0, le=limits.PICTURE_SIDE // 8)] = 0
    augmentation: Literal["none", "photo", "panorama", "drone"] = "none"

    modality = "images"

    def shape(self, side: Side, margin: int = 0) -> tuple[int, int]:
        size = (self.query_size if side == "query" else None) or self.size
        height, width = (size, size) if isinstance(size, int) else size
        return height + 2 * margin, width + 2 * margin

    def read(self, cell: str | np.ndarray, side: Side) -> np.ndarray:
        height, width = self.shape(side, self.shift)
        if isinstance(cell, np.ndarray) and cell.shape == (height, width, 3):
            return cell
        with Image.open(cell) if isinstance(cell, str) else Image.fromarray(cell) as image:
            image.draft("RGB", (max(height, width),) * 2)
            rgb = as_rgb(ImageOps.exif_transpose(image))
            return np.asarray(rgb.resize((width, height), Image.Resampling.BILINEAR))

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

    def _crop(self, items: Any, side: Side, top: Any, left: Any) -> np.ndarray:
        windows = sliding_window_view(np.asarray(items), (*self.shape(side), 3), axis=(1, 2, 3))
        return windows[np.arange(len(items)), top, left, 0]


def picture(image: Image.Image, within: tuple[int, int] = (384, 192)) -> Preview:
    file, kind = io.BytesIO(), "png" if max(image.size) <= 64 else "jpeg"
    image.thumbnail(within)
    image.save(file, kind)
    return Preview(file.getvalue(), f"image/{kind}")


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
