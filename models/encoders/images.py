"""Image encoders. They take [B, 3, H, W] floats between 0 and 1."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hardneg.miners import InputError
from hardneg.models.extras import require


class SmallImageEncoder(nn.Module):
    """Strided convolutions and a linear layer, for small pictures on a CPU.

    It has no batch norm and no dropout, so it trains alike on any number of workers.

    Args:
        width: the channels of the first convolution. Each later one has twice as many.
        depth: how many convolutions, each of which halves the picture. 2 suits 16 px, and 3 suits 32.
        dimensions: of the embedding.
    """

    modality = "images"

    def __init__(self, width: int = 32, depth: int = 2, dimensions: int = 128) -> None:
        super().__init__()
        if min(width, depth, dimensions) < 1:
            raise InputError("width, depth and dimensions must each be at least 1.")
        self.convolutions, channels = nn.Sequential(), 3
        for layer in range(depth):
            convolution, channels = (
                nn.Conv2d(channels, width << layer, 3, stride=2, padding=1),
                width << layer,
            )
            self.convolutions.extend([convolution, nn.GroupNorm(1, channels), nn.GELU()])
        self.head = nn.Linear(channels * 4 * 4, dimensions)

    def forward(self, images: Tensor) -> Tensor:
        # Most of the mean colour goes, or it would drown the patterns that tell look-alikes apart.
        maps = self.convolutions(4 * (images - 0.8 * images.mean(dim=(2, 3), keepdim=True)))
        if maps.shape[2:] != (4, 4):
            maps = nn.functional.adaptive_avg_pool2d(maps, 4)
        return self.head(maps.permute(0, 2, 3, 1).flatten(1))


class TimmEncoder(nn.Module):
    """Any timm model, without its classifier, behind its own normalisation.

    Args:
        name: as for `timm.create_model`, such as `resnet18.a1_in1k`.
        pretrained: whether to start from its published weights.
        options: further arguments of `timm.create_model`, such as `{dynamic_img_size: true}`.
    """

    modality = "images"
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, pretrained: bool = True, options: dict[str, Any] | None = None) -> None:
        super().__init__()
        timm = require("timm", "images")
        with _loading(name):
            self.backbone = timm.create_model(name, pretrained=pretrained, num_classes=0, **options or {})
        config = timm.data.resolve_model_data_config(self.backbone)
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(config[key])[:, None, None])

    @staticmethod
    def published_preprocessing(settings: dict[str, Any]) -> dict[str, Any]:
        """Return timm's data config for the encoder with these `settings`: its size, crop and interpolation."""
        if "name" not in settings:
            return {}
        return _data_config(settings["name"], json.dumps(settings.get("options") or {}))

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone((images - self.mean) / self.std)


@cache
def _data_config(name: str, options: str) -> dict[str, Any]:
    timm = require("timm", "images")
    # A network without memory is built at once, and draws no random numbers.
    with _loading(name), torch.device("meta"), torch.random.fork_rng(devices=[]):
        network = timm.create_model(name, pretrained=False, num_classes=0, **json.loads(options))
    return timm.data.resolve_model_data_config(network)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, TypeError, ValueError) as error:
        raise InputError(f"timm cannot load {name!r}: {str(error).strip().splitlines()[0]}") from error
