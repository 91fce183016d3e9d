"""The weights of a run: its encoders, and the few parameters of its objective."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hardneg.experiments.config.recipe import Precision, Recipe
from hardneg.experiments.inference.precision import AUTOCAST
from hardneg.models import Objective
from hardneg.models.encoders.towers import Towers


class EmbeddingModel(nn.Module):
    """A recipe's encoders and objective, with first weights that follow from its seed.

    Attributes:
        towers: The encoders of the queries and the references.
        objective: The loss. It is part of the model, so that its temperature is stored and shared like any weight.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        torch.manual_seed(recipe.seed)
        self.towers = Towers(partial(recipe.build, "encoder"), recipe.shared_encoder)
        self.objective: Objective = recipe.build("objective")

    def encode(self, batch: Any, side: str, precision: Precision, device: torch.device) -> Tensor:
        """Return the float32 embeddings of a batch of queries or of references.

        Args:
            batch: What `Inputs.collate` returned, on the `device`.
            side: `query` or `reference`.
            precision: What the encoder computes in.
            device: Where the model is.
        """
        dtype = AUTOCAST.get(precision)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            return self.towers(batch, side).float()
