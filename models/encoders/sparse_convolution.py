"""Sparse 3-D convolution in plain torch, in which only occupied voxels have features."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hardneg.miners import InputError

AXIS_BITS = 16  # how many bits of a voxel's key each axis takes. The cloud's number takes the rest
AXIS_MASK = (1 << AXIS_BITS) - 1
ORIGIN = 1 << (AXIS_BITS - 1)  # added to each coordinate, so that none is negative
MAX_COORDINATE = 30_000  # in voxels from the origin. It leaves room for a kernel's offsets within `AXIS_BITS`


@dataclass(frozen=True)
class KernelMap:
    """Says which input voxel feeds which output voxel in a convolution. The pairs are grouped by kernel offset.

    Attributes:
        sources: [P] the input voxel of each pair.
        targets: [P] the output voxel of each pair.
        counts: How many pairs each of the kernel's offsets has.
        output_count: The number of output voxels.
    """

    sources: Tensor
    targets: Tensor
    counts: list[int]
    output_count: int


class Coordinates(NamedTuple):
    """Where each of V voxels lies: the number of its cloud in the batch, and its position in the grid. Each is [V]."""

    cloud: Tensor
    x: Tensor
    y: Tensor
    z: Tensor


class Halved(NamedTuple):
    """A grid at half the resolution, with the maps for kernels of size 2 and stride 2.

    Attributes:
        voxels: The occupied voxels of the coarse grid.
        down: The map from the fine grid to the coarse one, for a strided convolution.
        up: The map from the coarse grid back to the fine one, for a transposed convolution.
    """

    voxels: Voxels
    down: KernelMap
    up: KernelMap


@dataclass(frozen=True)
class Voxels:
    """The occupied voxels of a batch of point clouds.

    Attributes:
        keys: [V] sorted integers, each of which packs a voxel's (cloud, x, y, z).
    """

    keys: Tensor

    @classmethod
    def from_clouds(cls, clouds: list[Tensor], size: float) -> Voxels:
        """Return the voxels, of side `size`, that hold a point of any of the [N, 3] `clouds`.

        Raises:
            InputError: If a point lies `MAX_COORDINATE` voxels or more from the origin.
        """
        cells = (torch.cat(clouds) / size).floor()
        if not cells.abs().max() < MAX_COORDINATE:
            raise InputError(
                f"A point lies over {MAX_COORDINATE:,} voxels from the origin. Centre the clouds, or raise voxel."
            )
        point_counts = torch.tensor([len(cloud) for cloud in clouds])
        cloud_of_point = torch.repeat_interleave(point_counts).to(cells.device)
        x, y, z = (cells.long() + ORIGIN).T
        return cls(_pack(cloud_of_point, x, y, z).unique())

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def coordinates(self) -> Coordinates:
        """Each voxel's cloud, x, y and z, unpacked from its key."""
        return Coordinates(
            cloud=self.keys >> (3 * AXIS_BITS),
            x=(self.keys >> (2 * AXIS_BITS)) & AXIS_MASK,
            y=(self.keys >> AXIS_BITS) & AXIS_MASK,
            z=self.keys & AXIS_MASK,
        )

    def neighbours(self, kernel_size: int) -> KernelMap:
        """Return the map for a convolution of stride 1 and an odd `kernel_size`, from these voxels to themselves.

        The offsets are in the order of a dense kernel's entries.
        """
        radius = kernel_size // 2
        offsets = list(product(range(-radius, radius + 1), repeat=3))
        padded_keys = torch.cat([self.keys, self.keys.new_full((1,), -1)])  # a search may end past the last key

        # Only the offsets before the kernel's centre are searched. Those after it give the same pairs, reversed.
        before_centre = []
        for x, y, z in offsets[: len(offsets) // 2]:
            wanted = self.keys + _pack(0, x, y, z)
            if z == -radius:
                positions = torch.searchsorted(self.keys, wanted)
            is_occupied = padded_keys[positions] == wanted
            targets = is_occupied.nonzero()[:, 0]
            before_centre.append((positions[targets], targets))
            positions = positions + is_occupied  # keys are sorted, so the next voxel along z can only be here

        all_voxels = torch.arange(len(self), device=self.keys.device)
        after_centre = [(targets, sources) for sources, targets in reversed(before_centre)]
        pairs = [*before_centre, (all_voxels, all_voxels), *after_centre]
        return KernelMap(
            sources=torch.cat([sources for sources, _ in pairs]),
            targets=torch.cat([targets for _, targets in pairs]),
            counts=[len(sources) for sources, _ in pairs],
            output_count=len(self),
        )

    @cached_property
    def halved(self) -> Halved:
        """The grid at half the resolution, in which each 2×2×2 block of these voxels has one parent."""
        cloud, x, y, z = self.coordinates
        parent_keys, parents = _pack(cloud, x >> 1, y >> 1, z >> 1).unique(return_inverse=True)
        corners = (x & 1) * 4 + (y & 1) * 2 + (z & 1)  # the kernel offset: which of its parent's 8 corners a voxel is
        children = corners.argsort(stable=True)
        counts = corners.bincount(minlength=8).tolist()
        parents = parents[children]
        return Halved(
            voxels=Voxels(parent_keys),
            down=KernelMap(children, parents, counts, len(parent_keys)),
            up=KernelMap(parents, children, counts, len(self)),
        )


class SparseConvolution(nn.Module):
    """A 3-D convolution without bias. The map that `forward` gets decides whether it is plain, strided or transposed.

    Args:
        in_channels: The features of an input voxel.
        out_channels: The features of an output voxel.
        kernel_size: The side of the cubic kernel.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        offset_count = kernel_size**3
        kaiming_std = (2 / (offset_count * out_channels)) ** 0.5
        self.weight = nn.Parameter(torch.randn(offset_count, in_channels, out_channels) * kaiming_std)

    def forward(self, features: Tensor, kernel_map: KernelMap | None = None) -> Tensor:
        """Return the [output voxels, out_channels] features.

        Args:
            features: [input voxels, in_channels] features.
            kernel_map: Which input voxel feeds which output voxel. A kernel of size 1 needs none.
        """
        if kernel_map is None:
            return features @ self.weight[0]
        if features.shape[1] == 1:
            return self._convolve_one_channel(features, kernel_map)
        by_offset = features.index_select(0, kernel_map.sources).split(kernel_map.counts)
        products = torch.cat([part @ weight for part, weight in zip(by_offset, self.weight.unbind(), strict=True)])
        outputs = products.new_zeros(kernel_map.output_count, products.shape[1])
        return outputs.index_add(0, kernel_map.targets, products)

    def _convolve_one_channel(self, features: Tensor, kernel_map: KernelMap) -> Tensor:
        """Use one matrix product over all offsets, which is faster than a thin one for each."""
        offsets = torch.repeat_interleave(torch.tensor(kernel_map.counts)).to(features.device)
        patches = features.new_zeros(kernel_map.output_count, len(self.weight))
        patches = patches.index_put((kernel_map.targets, offsets), features[kernel_map.sources, 0])
        return patches @ self.weight[:, 0]


def _pack(cloud: Any, x: Any, y: Any, z: Any) -> Any:
    """Return the keys of these coordinates, which are integers or tensors. Adding an offset's key moves a voxel."""
    return (cloud << (3 * AXIS_BITS)) + (x << (2 * AXIS_BITS)) + (y << AXIS_BITS) + z
