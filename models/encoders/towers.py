"""The query encoder and the reference encoder, as one module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Towers(nn.Module):
    """A two-tower model: one encoder that queries and references share, or one for each.

    An encoder that treats references differently, as one for pictures and sound does, defines `encode_references`.

    Args:
        make_encoder: Returns a new encoder each time that it is called.
        shared: Whether queries and references share one encoder.

    Attributes:
        encoder: The encoder of the queries and, if it is shared, of the references.
        reference_encoder: The encoder of the references, or None if they share the queries' one.
    """

    def __init__(self, make_encoder: Callable[[], nn.Module], shared: bool) -> None:
        super().__init__()
        self.encoder = make_encoder()
        self.reference_encoder = None if shared else make_encoder()

    def forward(self, batch: Any, side: str) -> Tensor:
        """Return the embeddings of a collated `batch`, whose `side` is `query` or `reference`."""
        if isinstance(batch, Tensor) and batch.dtype == torch.uint8:  # pictures are copied to the GPU as bytes
            batch = batch / 255
        if side == "query":
            return self.encoder(batch)
        encoder = self.encoder if self.reference_encoder is None else self.reference_encoder
        encode = getattr(encoder, "encode_references", encoder)
        return encode(batch)
