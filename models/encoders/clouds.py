"""MinkLoc3D's network (arXiv:2011.04530). It takes a list of [N, 3] point clouds."""

import torch
from torch import Tensor, nn

from hardneg.miners import InputError
from hardneg.models.encoders.sparse_convolution import Links, SparseConvolution, Voxels


class MinkLoc3D(nn.Module):
    """A sparse-voxel feature pyramid with generalised-mean pooling.

    Args:
        voxel: a voxel's side, in the clouds' own units. The default suits clouds scaled to ±1.
        dimensions: of the embedding.
    """

    modality = "clouds"

    def __init__(self, voxel: float = 0.01, dimensions: int = 256) -> None:
        super().__init__()
        if not voxel > 0 or dimensions < 1:
            raise InputError("voxel and dimensions must be above 0.")
        self.voxel, self.stem = voxel, _Normalised(1, 32, side=5)
        self.stages = nn.ModuleList(_Stage(*widths) for widths in ((32, 32), (32, 64), (64, 64)))
        self.top, self.lateral = (SparseConvolution(64, dimensions, side=1) for _ in range(2))
        self.up = SparseConvolution(dimensions, dimensions, side=2)
        self.power = nn.Parameter(torch.tensor(3.0))

    def forward(self, clouds: list[Tensor]) -> Tensor:
        voxels = Voxels.of(clouds, self.voxel)
        features, levels = self.stem(self.power.new_ones(len(voxels), 1), voxels.neighbours(5)).relu(), []
        for stage in self.stages:
            voxels, features = stage(voxels, features)
            levels.append((voxels, features))
        (voxels, middle), top = levels[1], self.top(levels[2][1])
        features = self.up(top, voxels.halved[2]) + self.lateral(middle)

        powers, owners = features.to(self.power.dtype).clamp(min=1e-6) ** self.power, voxels.cells[0]
        sums = powers.new_zeros(len(clouds), powers.shape[1]).index_add(0, owners, powers)
        return (sums / owners.bincount(minlength=len(clouds))[:, None]) ** (1 / self.power)


class _Normalised(nn.Module):
    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__()
        self.convolution, self.norm = SparseConvolution(inputs, outputs, side), nn.BatchNorm1d(outputs)

    def forward(self, features: Tensor, links: Links | None = None) -> Tensor:
        return self.norm(self.convolution(features, links))


class _Stage(nn.Module):
    """Halves the resolution, then applies a residual block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = _Normalised(inputs, inputs, side=2)
        self.first, self.second = _Normalised(inputs, outputs, side=3), _Normalised(outputs, outputs, side=3)
        self.shortcut = nn.Identity() if inputs == outputs else _Normalised(inputs, outputs, side=1)

    def forward(self, voxels: Voxels, features: Tensor) -> tuple[Voxels, Tensor]:
        voxels, down, _ = voxels.halved
        features, links = self.down(features, down).relu(), voxels.neighbours(3)
        return voxels, (self.second(self.first(features, links).relu(), links) + self.shortcut(features)).relu()
