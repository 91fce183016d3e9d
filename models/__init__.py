"""Encoders turn inputs into embeddings, and objectives turn a batch of embeddings into a loss."""

from hardneg.models.infonce import InfoNCE
from hardneg.models.objective import Loss, Objective
from hardneg.models.pair import PairLoss
from hardneg.models.soft_thresholds import SoftThresholds
from hardneg.models.triplet import CollapseWarning, Triplet

__all__ = ["CollapseWarning", "InfoNCE", "Loss", "Objective", "PairLoss", "SoftThresholds", "Triplet"]
