"""Reads, augments and batches pictures."""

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
Size = Pixels | tuple[Pixels, Pixels]  # the side of a square, or a height and a width

LARGEST_PNG_PREVIEW = 64  # pixels a side. Larger pictures are previewed as JPEG


@dataclass(frozen=True)
class Images(Inputs):
    """Inputs whose cells are picture files, which are read in RGB at one size.

    Args:
        size: The size that the encoder sees: a side, or [height, width]. By default, the size that it was published
            for.
        query_size: Another size for the queries, such as panoramas.
        shift: Pictures are read this many pixels larger on every side. Training crops both views of a row at the same
            random place, and evaluation crops the middle.
        augmentation: Sample4Geo's augmentation, for ground `panorama` or `drone` queries against satellite references.
            `photo` is the part of it that suits any picture.
        resize: `auto` resizes and crops as the encoder was published to. `squash` stretches the whole picture to the
            size, which is also what happens if the encoder publishes nothing.
        bits: How many bits of a 16-bit picture hold data. `auto` takes the fewest of 8, 10, 12, 14 and 16 that fit it.
        fallback_size: The size for an encoder that publishes none.

    Attributes:
        published: timm's data config for the encoder, which `fitted_to` fills in. It is empty for other encoders.
    """

    size: Size | None = None
    query_size: Size | None = None
    shift: Annotated[int, Field(ge=0, le=limits.PICTURE_SIDE // 8)] = 0
    augmentation: Literal["none", "photo", "panorama", "drone"] = "none"
    resize: Literal["auto", "squash"] = "auto"
    bits: Bits = "auto"
    fallback_size: Size = 32
    published: dict[str, Any] = field(default_factory=dict, init=False, hash=False)

    modality = "images"

    def fitted_to(self, encoder: type, settings: dict[str, Any]) -> Images:
        """Return these inputs with the preprocessing that an `encoder` class publishes for its `settings`, if any."""
        is_fully_specified = self.size and self.resize == "squash"
        if is_fully_specified or not hasattr(encoder, "published_preprocessing"):
            return self
        fitted = copy(self)
        object.__setattr__(fitted, "published", encoder.published_preprocessing(settings))  # the class is frozen
        return fitted

    def shape(self, side: Side, margin: int = 0) -> tuple[int, int]:
        """Return the height and width that the encoder sees for this `side`, plus `margin` pixels at every edge."""
        if side == "query" and self.query_size:
            size = self.query_size
        else:
            published_size = self.published.get("input_size", ())[1:]  # timm puts the channels first
            size = self.size or published_size or self.fallback_size
        if isinstance(size, int):
            size = (size, size)
        height, width = size
        return height + 2 * margin, width + 2 * margin

    def read(self, cell: str | np.ndarray, side: Side) -> np.ndarray:
        """Return one picture as [H, W, 3] bytes, with a margin of `shift` pixels at every edge.

        Args:
            cell: The path of a file, or the pixels of a built-in data set, which already include a margin.
            side: Whether it is a query or a reference.

        Raises:
            OSError: If the file cannot be read, or its pixels are damaged.
            ValueError: If it is no picture that `open_rgb` can decode.
        """
        height, width = self.shape(side, self.shift)
        if isinstance(cell, np.ndarray):
            if cell.shape == (height, width, 3):
                return cell
            image = Image.fromarray(cell)
        elif self.published and self.resize == "auto":
            return self._as_published(open_rgb(cell, self.bits), side)
        else:
            image = open_rgb(cell, self.bits, at_least=max(height, width))
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))

    def augment(self, queries: Any, references: Any, seeds: Seeds) -> tuple[Any, Any]:
        """Crop each row's pictures at a random place within their margin, then apply `augmentation`.

        Args:
            queries: B pictures from `read`.
            references: Their B references, or None with one view.
            seeds: Each row's seed decides all that happens to it.

        Returns:
            New [B, H, W, 3] arrays of the queries and of the references, which stay None with one view.
        """
        offsets_per_axis = 2 * self.shift + 1
        tops, lefts = np.divmod(seeds.rows % offsets_per_axis**2, offsets_per_axis)
        queries = self._crop(queries, "query", tops, lefts)
        views = [queries]
        if references is not None:
            references = self._crop(references, "reference", tops, lefts)
            views.append(references)
        if self.augmentation != "none":
            for row, seed in enumerate(seeds.rows):
                augmented = augment_pair([view[row] for view in views], self.augmentation, np.random.default_rng(seed))
                for view, pixels in zip(views, augmented, strict=True):
                    view[row] = pixels
        return queries, references

    def collate(self, items: Any, side: Side) -> torch.Tensor:
        """Return B pictures as [B, 3, H, W] bytes. Those that still have their margin are cropped in the middle."""
        if items[0].shape[:2] != self.shape(side):
            items = self._crop(items, side, self.shift, self.shift)
        return torch.from_numpy(np.ascontiguousarray(items)).permute(0, 3, 1, 2)

    def preview(self, item: np.ndarray, side: Side) -> Preview:
        """Return a thumbnail of a picture from `read`, without its margin."""
        middle = self._crop([item], side, self.shift, self.shift)[0]
        return picture(Image.fromarray(middle))

    def _as_published(self, image: Image.Image, side: Side) -> np.ndarray:
        """Apply timm's own transform. The margin mirrors the edges, so that the middle stays exactly timm's."""
        config = self.published | {"input_size": (3, *self.shape(side))}
        transform = require("timm", "images").data.create_transform(**config, normalize=False)
        pixels = transform(image).permute(1, 2, 0).numpy()
        return np.pad(pixels, [(self.shift, self.shift), (self.shift, self.shift), (0, 0)], "reflect")

    def _crop(self, items: Any, side: Side, top: Any, left: Any) -> np.ndarray:
        """Return copies at the encoder's size. `top` and `left` are one offset for all pictures, or one for each."""
        windows = sliding_window_view(np.asarray(items), (*self.shape(side), 3), axis=(1, 2, 3))
        return windows[np.arange(len(items)), top, left, 0]


def picture(image: Image.Image, within: tuple[int, int] = (384, 192)) -> Preview:
    """Return an `image` as a preview for a report. It is shrunk, in place, to fit `within` a width and a height."""
    file_format = "png" if max(image.size) <= LARGEST_PNG_PREVIEW else "jpeg"
    image.thumbnail(within)
    file = io.BytesIO()
    image.save(file, file_format)
    return Preview(file.getvalue(), f"image/{file_format}")
