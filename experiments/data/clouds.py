"""Reads and batches point clouds, with MinkLoc3D's augmentation (arXiv:2011.04530)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from hardneg.experiments.data.images import picture
from hardneg.experiments.data.inputs import Inputs, Preview, Seeds, Side
from hardneg.experiments.io import limits

BYTES_PER_POINT = 24  # of a .bin file: three float64
MAX_COORDINATE = 1e9
FLOAT32_SAMPLE = 30  # how many values of a .bin file are checked for being float32
PLAUSIBLE_MAGNITUDES = (1e-6, 1e4)  # of a coordinate

MAX_ROTATION = 5  # degrees
MIRRORS = ((-1, 1, 1), (1, -1, 1), (1, 1, 1), (1, 1, 1))  # in x, in y or, half of the time, in neither
JITTER_STD = 0.001
MAX_JITTER = 0.002
MAX_DROPPED_SHARE = 0.1
TRANSLATION_STD = 0.01
CUT_OUT_PROBABILITY = 0.4
CUT_OUT_AREAS = (0.02, 0.33)  # as shares of the cloud's bounding box, seen from above
CUT_OUT_ASPECTS = (0.3, 3.3)

PREVIEW_SIDE = 64  # pixels
OCCUPIED_SHADE = 20
EMPTY_SHADE = 240


@dataclass(frozen=True)
class Clouds(Inputs):
    """Inputs whose cells are point-cloud files. The clouds may differ in size.

    A file is a `.npy` array of shape [N, 3], or PointNetVLAD's `.bin`, which holds x, y and z as float64 with no
    header.

    Args:
        augmentation: Whether training augments the clouds. Its lengths suit clouds that are centred and scaled to ±1.
    """

    augmentation: bool = True

    modality = "clouds"

    def read(self, cell: str, side: Side) -> np.ndarray:
        """Return the [N, 3] points in the file `cell`, as float32.

        Raises:
            OSError: If the file cannot be read.
            ValueError: If it is too large, is in another format, or has no valid points.
        """
        points = _load_points(Path(cell))
        if points.ndim != 2 or points.shape[1] != 3 or not len(points):
            raise ValueError(f"a cloud has the shape [N, 3], not {list(points.shape)}")
        if not (np.abs(points) < MAX_COORDINATE).all():
            raise ValueError("it holds NaN or huge coordinates")
        return points.astype(np.float32)

    def augment(self, queries: Any, references: Any, seeds: Seeds) -> tuple[Any, Any]:
        """Perturb each cloud on its own, then rotate and mirror all of them alike.

        Args:
            queries: B clouds from `read`.
            references: Their B references, or None with one view.
            seeds: A row's seed decides its perturbation, and the batch's seed decides the rotation.

        Returns:
            The augmented queries and references, which may have fewer points.
        """
        if not self.augmentation:
            return queries, references
        # The whole batch shares one, because a cloud that is mirrored alone looks like another place.
        rotation = _random_rotation(np.random.default_rng(seeds.batch))

        def augment_view(clouds: Any, view_number: int) -> list[np.ndarray]:
            augmented = []
            for cloud, seed in zip(clouds, seeds.rows, strict=True):
                perturbed = _perturb(cloud, np.random.default_rng([seed, view_number]))
                augmented.append((perturbed @ rotation).astype(np.float32))
            return augmented

        queries = augment_view(queries, 0)
        if references is not None:
            references = augment_view(references, 1)
        return queries, references

    def collate(self, items: Any, side: Side) -> list[torch.Tensor]:
        """Return the clouds as a list of [N, 3] tensors."""
        return [torch.tensor(cloud) for cloud in items]

    def preview(self, item: np.ndarray, side: Side) -> Preview:
        """Return a picture of a cloud, seen from above."""
        extent = max(1, np.abs(item[:, :2]).max())
        limits_of_axis = [-extent, extent]
        counts = np.histogram2d(-item[:, 1], item[:, 0], PREVIEW_SIDE, [limits_of_axis, limits_of_axis])[0]
        shades = np.where(counts, OCCUPIED_SHADE, EMPTY_SHADE).astype(np.uint8)
        return picture(Image.fromarray(shades))


def _load_points(path: Path) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".bin") or (suffix == ".bin" and path.stat().st_size % BYTES_PER_POINT):
        raise ValueError("a cloud is a .npy of shape [N, 3], or a .bin of float64 triples")
    if path.stat().st_size > limits.CLOUD_BYTES:
        raise ValueError(f"a cloud may take up to {limits.CLOUD_BYTES >> 30} GB")
    if suffix == ".npy":
        return np.load(path, allow_pickle=False)
    points = np.fromfile(path, "<f8").reshape(-1, 3)
    if _seems_float32(points):
        raise ValueError("it seems to hold float32, but a .bin holds float64; save it as .npy")
    return points


def _seems_float32(points: np.ndarray) -> bool:
    """Return whether values that were read as float64 seem to have been written as float32.

    The low half of a real float64 is noise or zeros, so it seldom reads as a plausible float32 coordinate.
    """
    if points.size <= FLOAT32_SAMPLE:
        return False
    smallest, largest = PLAUSIBLE_MAGNITUDES
    low_halves = points.view("<f4").flat[: 2 * FLOAT32_SAMPLE : 2]
    return all(smallest < abs(value) < largest for value in low_halves)


def _random_rotation(rng: np.random.Generator) -> np.ndarray:
    """Return a [3, 3] matrix that rotates a little about z, and then may mirror."""
    angle = np.radians(rng.uniform(-MAX_ROTATION, MAX_ROTATION))
    mirror = MIRRORS[rng.integers(len(MIRRORS))]
    rotation = np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
    return rotation * mirror


def _perturb(cloud: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Jitter, thin and translate a cloud, and sometimes cut out a block. Removed points are gone, not at the origin."""
    cloud = cloud + rng.normal(0, JITTER_STD, cloud.shape).clip(-MAX_JITTER, MAX_JITTER)
    shuffled = rng.permutation(len(cloud))
    dropped_count = int(len(cloud) * rng.uniform(0, MAX_DROPPED_SHARE))
    cloud = cloud[shuffled[dropped_count:]] + rng.normal(0, TRANSLATION_STD, 3)
    if rng.random() < CUT_OUT_PROBABILITY:
        return _cut_out_block(cloud, rng)
    return cloud


def _cut_out_block(cloud: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Remove the points over a random rectangle of ground, unless that would leave none."""
    ground = cloud[:, :2]
    extent = np.ptp(ground, axis=0)
    area = rng.uniform(*CUT_OUT_AREAS) * extent.prod()
    aspect = rng.uniform(*CUT_OUT_ASPECTS)
    sides = np.sqrt([area / aspect, area * aspect])
    corner = ground.min(axis=0) + rng.random(2) * (extent - sides)
    is_outside = ((ground <= corner) | (ground >= corner + sides)).any(axis=1)
    return cloud[is_outside] if is_outside.any() else cloud
