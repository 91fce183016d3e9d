"""Encoders turn inputs into embeddings, and objectives turn a batch of embeddings into a loss."""

from hardneg.models.infonce import InfoNCE
from hardneg.models.objective import Loss, Objective

__all__ = ["InfoNCE", "Loss", "Objective"]
