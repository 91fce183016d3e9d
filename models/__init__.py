"""Encoders turn inputs into embeddings, and objectives turn a batch of embeddings into a loss."""

from hardneg.models.losses.infonce import InfoNCE
from hardneg.models.losses.objective import Loss, Objective
from hardneg.models.losses.pair import PairLoss
from hardneg.models.losses.soft_thresholds import SoftThresholds
from hardneg.models.losses.triplet import CollapseWarning, Triplet

__all__ = ["CollapseWarning", "InfoNCE", "Loss", "Objective", "PairLoss", "SoftThresholds", "Triplet"]
