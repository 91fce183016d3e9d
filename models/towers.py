"""The encoders of the two views, as one module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Towers(nn.Module):
    """One encoder for both views, or one for each.

    An encoder whose views differ in kind, such as pictures and sound, defines `encode_references`.
    """

    def __init__(self, make_encoder: Callable[[], nn.Module], shared: bool) -> None:
        super().__init__()
        self.encoder = make_encoder()
        self.reference_encoder = None if shared else make_encoder()

    def forward(self, queries: Any, references: Any) -> tuple[Tensor | None, Tensor | None]:
        """Embed whichever views are given."""
        second = self.encoder if self.reference_encoder is None else self.reference_encoder
        second = getattr(second, "encode_references", second)
        return _encode(self.encoder, queries), _encode(second, references)


def _encode(encoder: Callable[[Any], Tensor], inputs: Any) -> Tensor | None:
    if isinstance(inputs, Tensor) and inputs.dtype == torch.uint8:  # pictures cross to the GPU as bytes
        inputs = inputs / 255
    return None if inputs is None else encoder(inputs)
