"""Image encoders: a small one for CPUs, and any model from timm."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hardneg.miners import InputError
from hardneg.models.extras import require

logger = logging.getLogger(__name__)

POOLED_SIDE = 4  # of the small encoder's last feature map
MEAN_COLOUR_REMOVED = 0.8  # the share of a picture's mean colour that the small encoder subtracts
CONTRAST_GAIN = 4  # what it then multiplies the picture by


class SmallImageEncoder(nn.Module):
    """Strided convolutions and a linear layer, for small pictures on a CPU.

    It has no batch norm and no dropout, so it trains alike on any number of workers.

    Args:
        width: The channels of the first convolution. Each later one has twice as many as the one before.
        depth: The number of convolutions, each of which halves the picture. 2 suits 16 px, and 3 suits 32 px.
        dimensions: The size of the embedding.

    Raises:
        InputError: If any of them is below 1.
    """

    modality = "images"

    def __init__(self, width: int = 32, depth: int = 2, dimensions: int = 128) -> None:
        super().__init__()
        if min(width, depth, dimensions) < 1:
            raise InputError("width, depth and dimensions must each be at least 1.")
        self.convolutions = nn.Sequential()
        channels = 3
        for layer in range(depth):
            out_channels = width * 2**layer
            self.convolutions.append(nn.Conv2d(channels, out_channels, kernel_size=3, stride=2, padding=1))
            self.convolutions.append(nn.GroupNorm(1, out_channels))
            self.convolutions.append(nn.GELU())
            channels = out_channels
        self.head = nn.Linear(channels * POOLED_SIDE * POOLED_SIDE, dimensions)

    def forward(self, images: Tensor) -> Tensor:
        """Return [B, dimensions] embeddings of [B, 3, H, W] `images`, whose values are between 0 and 1."""
        # Most of the mean colour is removed, or it would drown the patterns that tell look-alikes apart.
        mean_colour = images.mean(dim=(2, 3), keepdim=True)
        maps = self.convolutions(CONTRAST_GAIN * (images - MEAN_COLOUR_REMOVED * mean_colour))
        if maps.shape[2:] != (POOLED_SIDE, POOLED_SIDE):
            maps = nn.functional.adaptive_avg_pool2d(maps, POOLED_SIDE)
        return self.head(maps.permute(0, 2, 3, 1).flatten(1))


class TimmEncoder(nn.Module):
    """Any timm model without its classifier. Pictures are normalised with the model's own mean and deviation.

    Args:
        name: The model's name, as for `timm.create_model`, such as `resnet18.a1_in1k`.
        pretrained: Whether to start from its published weights.
        options: Further arguments of `timm.create_model`, such as `{dynamic_img_size: true}`.

    Raises:
        InputError: If timm is not installed, or cannot load the model.
    """

    modality = "images"
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, pretrained: bool = True, options: dict[str, Any] | None = None) -> None:
        super().__init__()
        timm = require("timm", "images")
        logger.info("Loading the timm model %s with %s weights", name, "pretrained" if pretrained else "random")
        with _explaining_errors(name):
            self.backbone = timm.create_model(name, pretrained=pretrained, num_classes=0, **(options or {}))
        config = timm.data.resolve_model_data_config(self.backbone)
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(config[key])[:, None, None])

    @staticmethod
    def published_preprocessing(settings: dict[str, Any]) -> dict[str, Any]:
        """Return timm's data config, with the size, crop and interpolation that a model was published with.

        Args:
            settings: The encoder's arguments. If they name no model, the result is empty.

        Raises:
            InputError: If timm is not installed, or cannot build the model.
        """
        if "name" not in settings:
            return {}
        return _data_config(settings["name"], json.dumps(settings.get("options") or {}))

    def forward(self, images: Tensor) -> Tensor:
        """Return [B, D] embeddings of [B, 3, H, W] `images`, whose values are between 0 and 1."""
        return self.backbone((images - self.mean) / self.std)


@cache
def _data_config(name: str, options_json: str) -> dict[str, Any]:
    """Return a model's data config. The options come as JSON, because the cache cannot hash a dictionary."""
    timm = require("timm", "images")
    # On the meta device a network has no memory, so it is built at once. It must not use up random numbers.
    with _explaining_errors(name), torch.device("meta"), torch.random.fork_rng(devices=[]):
        network = timm.create_model(name, pretrained=False, num_classes=0, **json.loads(options_json))
    return timm.data.resolve_model_data_config(network)


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Turn timm's errors into an `InputError` of one line."""
    try:
        yield
    except (RuntimeError, OSError, TypeError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"timm cannot load {name!r}: {cause}") from error
