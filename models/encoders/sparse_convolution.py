"""Sparse 3-D convolution in plain torch: features live on occupied voxels only."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from hardneg.miners import InputError

BITS = 16  # of a voxel's key, for each axis; the cloud's number takes the rest
REACH = 30_000  # voxels from the origin


@dataclass(frozen=True)
class Links:
    """Which input voxel feeds which output voxel, grouped by the kernel's offsets, `counts` for each."""

    sources: Tensor
    targets: Tensor
    counts: list[int]
    outputs: int


@dataclass(frozen=True)
class Voxels:
    """A batch's occupied cells, as sorted keys that pack (cloud, x, y, z)."""

    keys: Tensor

    @classmethod
    def of(cls, clouds: list[Tensor], size: float) -> Voxels:
        cells = (torch.cat(clouds) / size).floor()
        if not cells.abs().max() < REACH:
            raise InputError(f"A point lies over {REACH:,} voxels from the origin. Centre the clouds, or raise voxel.")
        owners = torch.repeat_interleave(torch.tensor([len(cloud) for cloud in clouds])).to(cells.device)
        return cls(_pack(owners, *(cells.long() + (1 << BITS - 1)).T).unique())

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def cells(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each voxel's cloud, x, y and z."""
        x, y, z = ((self.keys >> BITS * axis) & ((1 << BITS) - 1) for axis in (2, 1, 0))
        return self.keys >> 3 * BITS, x, y, z

    def neighbours(self, side: int) -> Links:
        """For a kernel of this odd side at stride 1. Offsets are in the order of a dense kernel's entries."""
        steps, everyone = range(-(side // 2), side // 2 + 1), torch.arange(len(self), device=self.keys.device)
        found, keys = [], torch.cat([self.keys, self.keys.new_full((1,), -1)])
        for offset in list(product(steps, repeat=3))[: side**3 // 2]:
            wanted = self.keys + _pack(0, *offset)
            if offset[2] == steps[0]:
                at = torch.searchsorted(self.keys, wanted)
            hit = keys[at] == wanted
            targets = hit.nonzero()[:, 0]
            found.append((at[targets], targets))
            at = at + hit  # the next cell along z can only stand here
        pairs = [*found, (everyone, everyone), *((targets, sources) for sources, targets in reversed(found))]
        sources, targets = (torch.cat(part) for part in zip(*pairs, strict=True))
        return Links(sources, targets, [len(pair[0]) for pair in pairs], len(self))

    @cached_property
    def halved(self) -> tuple[Voxels, Links, Links]:
        """The occupied parent cells, and the links down to them and back up, for kernels of side and stride 2."""
        cloud, x, y, z = self.cells
        keys, parents = _pack(cloud, x >> 1, y >> 1, z >> 1).unique(return_inverse=True)
        corner = (x & 1) * 4 + (y & 1) * 2 + (z & 1)
        children, counts = corner.argsort(stable=True), corner.bincount(minlength=8).tolist()
        down, up = (
            Links(children, parents[children], counts, len(keys)),
            Links(parents[children], children, counts, len(self)),
        )
        return Voxels(keys), down, up


class SparseConvolution(nn.Module):
    """A convolution without bias. Its `links` decide whether it is plain, strided or transposed."""

    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(side**3, inputs, outputs) * (2 / (side**3 * outputs)) ** 0.5)

    def forward(self, features: Tensor, links: Links | None = None) -> Tensor:
        if links is None:  # a side of 1
            return features @ self.weight[0]
        if features.shape[1] == 1:  # one product over every offset beats many thin ones
            offsets = torch.repeat_interleave(torch.tensor(links.counts)).to(features.device)
            spread = features.new_zeros(links.outputs, len(self.weight))
            return spread.index_put((links.targets, offsets), features[links.sources, 0]) @ self.weight[:, 0]
        parts = features.index_select(0, links.sources).split(links.counts)
        products = torch.cat([part @ weight for part, weight in zip(parts, self.weight.unbind(), strict=True)])
        return products.new_zeros(links.outputs, products.shape[1]).index_add(0, links.targets, products)


def _pack(cloud: Any, x: Any, y: Any, z: Any) -> Any:
    return (cloud << 3 * BITS) + (x << 2 * BITS) + (y << BITS) + z
