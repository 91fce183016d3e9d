"""The picture and sound encoders of Localizing Visual Sounds the Hard Way (arXiv:2104.02691)."""

import torch
from torch import Tensor, nn

from hardneg.miners import InputError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Each stage's input channels and output channels, as multiples of the width, and its stride.
RESNET_STAGES = ((1, 1, 1), (1, 2, 2), (2, 4, 2), (4, 8, 1))


class AudioVisualEncoder(nn.Module):
    """Two ResNet-18s from random weights: one for video frames, and one for spectrograms.

    The last stage of each has stride 1, so a frame becomes a feature map at a sixteenth of its size.

    Args:
        width: The channels of the first stage. The paper's is 64. The embeddings have 8 times as many dimensions.

    Raises:
        InputError: If `width` is below 1.
    """

    modality = "audio-visual"
    mean: Tensor
    std: Tensor

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        if width < 1:
            raise InputError(f"width must be at least 1, not {width}.")
        self.frames = _resnet18(in_channels=3, width=width)
        self.sounds = _resnet18(in_channels=1, width=width)
        # oneDNN corrupts memory in channels-last 1×1 convolutions of few channels.
        self.avoids_channels_last = width % 8 > 0
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(IMAGENET_STD)[:, None, None])

    def forward(self, frames: Tensor) -> Tensor:
        """Return [B, H/16, W/16, 8·width] feature maps of [B, 3, H, W] `frames`, whose values are between 0 and 1."""
        if self.avoids_channels_last:
            frames = frames.contiguous()
        return self.frames((frames - self.mean) / self.std).permute(0, 2, 3, 1)

    def encode_references(self, spectrograms: Tensor) -> Tensor:
        """Return [B, 8·width] embeddings of [B, 1, frequencies, times] `spectrograms`, by max pooling."""
        return self.sounds(spectrograms).amax(dim=(2, 3))


def _resnet18(in_channels: int, width: int) -> nn.Sequential:
    layers = [
        _convolution_with_norm(in_channels, width, kernel_size=7, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(kernel_size=3, stride=2, padding=1),
    ]
    for in_multiple, out_multiple, stride in RESNET_STAGES:
        out_channels = out_multiple * width
        layers.append(_Block(in_multiple * width, out_channels, stride))
        layers.append(_Block(out_channels, out_channels, stride=1))
    return nn.Sequential(*layers)


def _convolution_with_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    norm = nn.BatchNorm2d(out_channels)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    nn.init.normal_(norm.weight, mean=1, std=0.02)
    return nn.Sequential(convolution, norm)


class _Block(nn.Module):
    """ResNet's basic residual block."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution_with_norm(in_channels, out_channels, kernel_size=3, stride=stride),
            nn.ReLU(),
            _convolution_with_norm(out_channels, out_channels, kernel_size=3, stride=1),
        )
        self.shortcut: nn.Module
        if in_channels == out_channels:
            self.shortcut = nn.Identity()
        else:
            self.shortcut = _convolution_with_norm(in_channels, out_channels, kernel_size=1, stride=stride)

    def forward(self, maps: Tensor) -> Tensor:
        return (self.body(maps) + self.shortcut(maps)).relu()
