"""Point clouds as inputs, with MinkLoc3D's augmentation (arXiv:2011.04530)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from hardneg.experiments.data.images import picture
from hardneg.experiments.data.inputs import Inputs, Preview, Seeds, Side
from hardneg.experiments.io import limits


@dataclass(frozen=True)
class Clouds(Inputs):
    """`.npy` arrays of shape [N, 3], or PointNetVLAD's `.bin`: x, y, z as float64, with no header.

    Clouds may differ in size. The augmentation's lengths suit clouds that are centred and scaled to ±1.
    """

    augmentation: bool = True

    modality = "clouds"

    def read(self, cell: str, side: Side) -> np.ndarray:
        suffix = Path(cell).suffix.lower()
        if suffix not in (".npy", ".bin") or (suffix == ".bin" and Path(cell).stat().st_size % 24):
            raise ValueError("a cloud is a .npy of shape [N, 3], or a .bin of float64 triples")
        if Path(cell).stat().st_size > limits.CLOUD_BYTES:
            raise ValueError(f"a cloud may take up to {limits.CLOUD_BYTES >> 30} GB")
        points = np.load(cell, allow_pickle=False) if suffix == ".npy" else np.fromfile(cell, "<f8").reshape(-1, 3)
        if suffix == ".bin" and points.size > 30 and all(1e-6 < abs(x) < 1e4 for x in points.view("<f4").flat[:60:2]):
            raise ValueError("it seems to hold float32, but a .bin holds float64; save it as .npy")
        if points.ndim != 2 or points.shape[1] != 3 or not len(points):
            raise ValueError(f"a cloud has the shape [N, 3], not {list(points.shape)}")
        if not (np.abs(points) < 1e9).all():
            raise ValueError("it holds NaN or huge coordinates")
        return points.astype(np.float32)

    def augment(self, queries: Any, references: Any, seeds: Seeds) -> tuple[Any, Any]:
        if not self.augmentation:
            return queries, references
        turn = _turn(np.random.default_rng(seeds.batch))  # one for the batch: a cloud mirrored alone is another place

        def augmented(clouds: Any, view: int) -> list[np.ndarray]:
            rngs = (np.random.default_rng([seed, view]) for seed in seeds.rows)
            return [(_disturbed(cloud, rng) @ turn).astype(np.float32) for cloud, rng in zip(clouds, rngs, strict=True)]

        return augmented(queries, 0), None if references is None else augmented(references, 1)

    def collate(self, items: Any, side: Side) -> list[torch.Tensor]:
        return [torch.tensor(cloud) for cloud in items]

    def preview(self, item: np.ndarray, side: Side) -> Preview:
        """From above."""
        reach = max(1, np.abs(item[:, :2]).max())
        counts = np.histogram2d(-item[:, 1], item[:, 0], 64, [[-reach, reach]] * 2)[0]
        return picture(Image.fromarray(np.where(counts, 20, 240).astype(np.uint8)))


def _turn(rng: np.random.Generator) -> np.ndarray:
    """Up to 5° about z, then a mirror in x, in y, or in neither."""
    angle, mirror = np.radians(rng.uniform(-5, 5)), [[-1, 1, 1], [1, -1, 1], [1, 1, 1], [1, 1, 1]][rng.integers(4)]
    return np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]]) * mirror


def _disturbed(cloud: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Jitter, thin, shift, and sometimes cut out an upright block. Removed points are gone, not at the origin."""
    cloud = cloud + rng.normal(0, 0.001, cloud.shape).clip(-0.002, 0.002)
    cloud = cloud[rng.permutation(len(cloud))[int(len(cloud) * rng.uniform(0, 0.1)) :]] + rng.normal(0, 0.01, 3)
    if rng.random() >= 0.4:
        return cloud
    low, span = cloud[:, :2].min(axis=0), np.ptp(cloud[:, :2], axis=0)
    area, aspect = rng.uniform(0.02, 0.33) * span.prod(), rng.uniform(0.3, 3.3)
    sides = np.sqrt([area / aspect, area * aspect])
    corner = low + rng.random(2) * (span - sides)
    outside = ((cloud[:, :2] <= corner) | (cloud[:, :2] >= corner + sides)).any(axis=1)
    return cloud[outside] if outside.any() else cloud
