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

    def forward(self, batch: Any, side: str) -> Tensor:
        """Return the embeddings of a `batch` whose `side` is `query` or `reference`."""
        if isinstance(batch, Tensor) and batch.dtype == torch.uint8:  # pictures cross to the GPU as bytes
            batch = batch / 255
        if side == "query":
            return self.encoder(batch)
        encoder = self.encoder if self.reference_encoder is None else self.reference_encoder
        return getattr(encoder, "encode_references", encoder)(batch)
