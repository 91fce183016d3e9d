"""Sample4Geo's augmentation (arXiv:2303.11851), on [H, W, 3] bytes."""

import io

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

JITTER = 0.15


def augment_pair(views: list[np.ndarray], kind: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Augment a query and, if there is one, its reference, so that they still show the same place."""
    ratios = (0.5 if kind == "panorama" else 0.4, 0.4)
    return [_degrade(view, ratio, rng) for view, ratio in zip(turn_pair(views, kind, rng), ratios, strict=False)]


def turn_pair(views: list[np.ndarray], kind: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Mirror both views. Turn the satellite's by quarters, and roll a panorama to keep north in step."""
    if rng.random() < 0.5:
        views = [view[:, ::-1] for view in views]
    if kind == "photo" or len(views) == 1:
        return views
    (query, satellite), quarters = views, int(rng.integers(4))
    if satellite.shape[0] != satellite.shape[1]:
        quarters &= 2  # only a half turn keeps an oblong's shape
    if kind == "panorama":
        query = np.roll(query, -(quarters * query.shape[1] // 4), axis=1)
    return [query, np.rot90(satellite, quarters)]


def _degrade(view: np.ndarray, grid_ratio: float, rng: np.random.Generator) -> np.ndarray:
    image = Image.fromarray(view)
    if rng.random() < 0.5:
        image.save(file := io.BytesIO(), "jpeg", quality=int(rng.integers(90, 101)))
        image = Image.open(file)
    if rng.random() < 0.5:
        image = _jitter_colour(image, rng)
    if rng.random() < 0.3:
        blur = rng.random() < 0.5
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.2, 1)) if blur else ImageFilter.SHARPEN)
    view = np.array(image)
    if rng.random() < 0.3:
        _drop_out(view, grid_ratio, rng)
    return view


def _jitter_colour(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    for enhance in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhance(image).enhance(rng.uniform(1 - JITTER, 1 + JITTER))
    hue, *rest = image.convert("HSV").split()
    turn = int(256 * rng.uniform(-JITTER, JITTER))
    return Image.merge("HSV", [hue.point(lambda value: (value + turn) % 256), *rest]).convert("RGB")


def _drop_out(view: np.ndarray, grid_ratio: float, rng: np.random.Generator) -> None:
    """Blacken a corner of each cell of a 10×10 grid, or 10 to 25 holes of 10–20% of the sides."""
    sides = np.array(view.shape[:2])
    if rng.random() < 0.5:
        view[np.ix_(*(np.arange(side) * 10 / side % 1 < grid_ratio for side in sides))] = 0
        return
    for _ in range(rng.integers(10, 26)):
        hole = (sides * rng.uniform(0.1, 0.2, 2)).astype(int)
        top, left = rng.integers(sides - hole + 1)
        view[top : top + hole[0], left : left + hole[1]] = 0
