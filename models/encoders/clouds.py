"""The point-cloud encoder of MinkLoc3D (arXiv:2011.04530)."""

import torch
from torch import Tensor, nn

from hardneg.miners import InputError
from hardneg.models.encoders.sparse_convolution import KernelMap, SparseConvolution, Voxels

STEM_CHANNELS = 32
STEM_KERNEL_SIZE = 5
STAGE_CHANNELS = ((32, 32), (32, 64), (64, 64))  # each stage's input and output
PYRAMID_CHANNELS = 64  # what the last two stages give
INITIAL_POOLING_POWER = 3.0
POOLING_FLOOR = 1e-6  # a fractional power needs a base above 0


class MinkLoc3D(nn.Module):
    """A feature pyramid of sparse 3-D convolutions, followed by generalised-mean (GeM) pooling.

    Args:
        voxel: The side of a voxel, in the clouds' own units. The default suits clouds that are scaled to ±1.
        dimensions: The size of the embedding.

    Raises:
        InputError: If either is not above 0.
    """

    modality = "clouds"

    def __init__(self, voxel: float = 0.01, dimensions: int = 256) -> None:
        super().__init__()
        if not voxel > 0 or dimensions < 1:
            raise InputError("voxel and dimensions must be above 0.")
        self.voxel = voxel
        self.stem = _Normalised(1, STEM_CHANNELS, STEM_KERNEL_SIZE)
        self.stages = nn.ModuleList(_Stage(in_channels, out_channels) for in_channels, out_channels in STAGE_CHANNELS)
        self.top = SparseConvolution(PYRAMID_CHANNELS, dimensions, kernel_size=1)
        self.lateral = SparseConvolution(PYRAMID_CHANNELS, dimensions, kernel_size=1)
        self.up = SparseConvolution(dimensions, dimensions, kernel_size=2)
        self.power = nn.Parameter(torch.tensor(INITIAL_POOLING_POWER))

    def forward(self, clouds: list[Tensor]) -> Tensor:
        """Return [B, dimensions] embeddings of B `clouds`. Each is [N, 3], and N may differ between them.

        Raises:
            InputError: If a point lies too many voxels from the origin.
        """
        voxels = Voxels.from_clouds(clouds, self.voxel)
        occupancy = self.power.new_ones(len(voxels), 1)
        features = self.stem(occupancy, voxels.neighbours(STEM_KERNEL_SIZE)).relu()
        levels = []
        for stage in self.stages:
            voxels, features = stage(voxels, features)
            levels.append((voxels, features))

        # The pyramid's top-down step: the coarsest level is upsampled and added to the one before it.
        middle_voxels, middle_features = levels[-2]
        upsampled = self.up(self.top(features), middle_voxels.halved.up)
        features = upsampled + self.lateral(middle_features)
        return self._generalised_mean(features, middle_voxels.coordinates.cloud, len(clouds))

    def _generalised_mean(self, features: Tensor, cloud_of_voxel: Tensor, cloud_count: int) -> Tensor:
        """Pool the voxels' features into one vector for each cloud."""
        powers = features.to(self.power.dtype).clamp(min=POOLING_FLOOR) ** self.power
        sums = powers.new_zeros(cloud_count, powers.shape[1]).index_add(0, cloud_of_voxel, powers)
        means = sums / cloud_of_voxel.bincount(minlength=cloud_count)[:, None]
        return means ** (1 / self.power)


class _Normalised(nn.Module):
    """A sparse convolution followed by batch normalisation."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.convolution = SparseConvolution(in_channels, out_channels, kernel_size)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, features: Tensor, kernel_map: KernelMap | None = None) -> Tensor:
        return self.norm(self.convolution(features, kernel_map))


class _Stage(nn.Module):
    """Halves the resolution, then applies a residual block."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.down = _Normalised(in_channels, in_channels, kernel_size=2)
        self.first = _Normalised(in_channels, out_channels, kernel_size=3)
        self.second = _Normalised(out_channels, out_channels, kernel_size=3)
        self.shortcut: nn.Module
        if in_channels == out_channels:
            self.shortcut = nn.Identity()
        else:
            self.shortcut = _Normalised(in_channels, out_channels, kernel_size=1)

    def forward(self, voxels: Voxels, features: Tensor) -> tuple[Voxels, Tensor]:
        halved = voxels.halved
        features = self.down(features, halved.down).relu()
        neighbours = halved.voxels.neighbours(kernel_size=3)
        residual = self.first(features, neighbours).relu()
        residual = self.second(residual, neighbours)
        return halved.voxels, (residual + self.shortcut(features)).relu()
