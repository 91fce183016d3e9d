"""The two towers of Localizing Visual Sounds the Hard Way (arXiv:2104.02691)."""

import torch
from torch import Tensor, nn

from hardneg.miners import InputError


class AudioVisualEncoder(nn.Module):
    """Two ResNet-18s from random weights, whose last stage has stride 1.

    A frame becomes a map at a sixteenth of its size, [B, H, W, 8·width]. A spectrogram becomes one vector.

    Args:
        width: the channels of the first stage. The paper's is 64.
    """

    modality = "audio-visual"
    mean: Tensor
    std: Tensor

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        if width < 1:
            raise InputError(f"width must be at least 1, not {width}.")
        self.frames, self.sounds = _resnet18(3, width), _resnet18(1, width)
        self.odd_width = width % 8 > 0  # oneDNN corrupts memory in channels-last 1×1 convolutions of few channels
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, frames: Tensor) -> Tensor:
        frames = frames.contiguous() if self.odd_width else frames
        return self.frames((frames - self.mean) / self.std).permute(0, 2, 3, 1)

    def encode_references(self, spectrograms: Tensor) -> Tensor:
        return self.sounds(spectrograms).amax(dim=(2, 3))


def _resnet18(channels: int, width: int) -> nn.Sequential:
    layers = [_normalised(channels, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs, stride in ((1, 1, 1), (1, 2, 2), (2, 4, 2), (4, 8, 1)):
        layers += [_Block(inputs * width, outputs * width, stride), _Block(outputs * width, outputs * width, 1)]
    return nn.Sequential(*layers)


def _normalised(inputs: int, outputs: int, side: int, stride: int) -> nn.Sequential:
    convolution, norm = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    nn.init.normal_(norm.weight, 1, 0.02)
    return nn.Sequential(convolution, norm)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _normalised(inputs, outputs, 3, stride), nn.ReLU(), _normalised(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if inputs == outputs else _normalised(inputs, outputs, 1, stride)

    def forward(self, maps: Tensor) -> Tensor:
        return (self.body(maps) + self.shortcut(maps)).relu()
