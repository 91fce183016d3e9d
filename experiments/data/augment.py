"""Sample4Geo's augmentation of pictures (arXiv:2303.11851)."""

import io

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

MIRROR_PROBABILITY = 0.5
JPEG_PROBABILITY = 0.5
JITTER_PROBABILITY = 0.5
FILTER_PROBABILITY = 0.3  # of blurring or sharpening, which are equally likely
DROPOUT_PROBABILITY = 0.3  # of a grid or of random holes, which are equally likely

JPEG_QUALITIES = (90, 100)
COLOUR_JITTER = 0.15  # the most by which brightness, contrast, saturation and hue change, as a share
BLUR_RADII = (0.2, 1)  # pixels
GRID_CELLS = 10  # along each side
GRID_RATIO = 0.4  # the share of a grid cell's side that is blackened
PANORAMA_GRID_RATIO = 0.5
HOLE_COUNTS = (10, 25)
HOLE_SIDES = (0.1, 0.2)  # as shares of the picture's sides


def augment_pair(views: list[np.ndarray], kind: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Return augmented copies of a query and its reference, which still show the same place.

    Args:
        views: The query and, if there is one, its reference, each as [H, W, 3] bytes.
        kind: What the query is: a `panorama` or a `drone` picture against a satellite's, or any `photo`.
        rng: The source of all random choices.
    """
    turned = turn_pair(views, kind, rng)
    query_grid_ratio = PANORAMA_GRID_RATIO if kind == "panorama" else GRID_RATIO
    grid_ratios = (query_grid_ratio, GRID_RATIO)
    return [_degrade(view, ratio, rng) for view, ratio in zip(turned, grid_ratios, strict=False)]


def turn_pair(views: list[np.ndarray], kind: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the views after the geometric part of `augment_pair`, which has the same arguments.

    Both views are mirrored, or neither is. A satellite picture is then rotated by a random number of quarter turns,
    and a panorama is rolled sideways by as much, so that north still agrees between them.
    """
    if rng.random() < MIRROR_PROBABILITY:
        views = [view[:, ::-1] for view in views]
    if kind == "photo" or len(views) == 1:
        return views
    query, satellite = views
    quarter_turns = int(rng.integers(4))
    if satellite.shape[0] != satellite.shape[1]:
        quarter_turns -= quarter_turns % 2  # only a half turn keeps the shape of a picture that is not square
    if kind == "panorama":
        query = np.roll(query, -(quarter_turns * query.shape[1] // 4), axis=1)
    return [query, np.rot90(satellite, quarter_turns)]


def _degrade(view: np.ndarray, grid_ratio: float, rng: np.random.Generator) -> np.ndarray:
    """Return a copy with some of: JPEG artefacts, colour jitter, blurring or sharpening, and black patches."""
    image = Image.fromarray(view)
    if rng.random() < JPEG_PROBABILITY:
        image = _recompress(image, rng)
    if rng.random() < JITTER_PROBABILITY:
        image = _jitter_colour(image, rng)
    if rng.random() < FILTER_PROBABILITY:
        image = _blur_or_sharpen(image, rng)
    view = np.array(image)
    if rng.random() < DROPOUT_PROBABILITY:
        if rng.random() < 0.5:
            _blacken_grid(view, grid_ratio)
        else:
            _blacken_holes(view, rng)
    return view


def _recompress(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "jpeg", quality=int(rng.integers(*JPEG_QUALITIES, endpoint=True)))
    return Image.open(file)


def _jitter_colour(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(1 - COLOUR_JITTER, 1 + COLOUR_JITTER))
    hue, saturation, value = image.convert("HSV").split()
    hue_shift = int(256 * rng.uniform(-COLOUR_JITTER, COLOUR_JITTER))
    hue = hue.point(lambda level: (level + hue_shift) % 256)
    return Image.merge("HSV", [hue, saturation, value]).convert("RGB")


def _blur_or_sharpen(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    if rng.random() < 0.5:
        return image.filter(ImageFilter.GaussianBlur(rng.uniform(*BLUR_RADII)))
    return image.filter(ImageFilter.SHARPEN)


def _blacken_grid(view: np.ndarray, ratio: float) -> None:
    """Blacken the top left corner of each cell of a grid, in place."""
    height, width = view.shape[:2]
    rows = (np.arange(height) * GRID_CELLS / height) % 1 < ratio
    columns = (np.arange(width) * GRID_CELLS / width) % 1 < ratio
    view[np.ix_(rows, columns)] = 0


def _blacken_holes(view: np.ndarray, rng: np.random.Generator) -> None:
    """Blacken some random rectangles, in place."""
    shape = np.array(view.shape[:2])
    for _ in range(rng.integers(*HOLE_COUNTS, endpoint=True)):
        hole_shape = (shape * rng.uniform(*HOLE_SIDES, size=2)).astype(int)
        top, left = rng.integers(shape - hole_shape + 1)
        view[top : top + hole_shape[0], left : left + hole_shape[1]] = 0
