"""Tells when a model is learning its mined batches by heart, so that mining should end."""

from collections.abc import Sequence
from typing import NamedTuple

LEAP = 0.05  # a rise in training accuracy from one epoch to the next that is suspiciously large
LEAP_OVER_GAIN = 10  # a leap is only suspicious if it is this many times the gain on validation data
MOSTLY_RIGHT = 0.5  # below this training accuracy, the model still has much to learn from its batches
COUNTED_SHARE = 0.75  # of a run's epochs. In the rest, validation has levelled off, and its falls are noise


class EpochScores(NamedTuple):
    """How a model did in one epoch.

    Attributes:
        validation: Its score on validation data, from 0 to 1, where higher is better.
        accuracy: The share of its training batches' queries that it got right.
    """

    validation: float
    accuracy: float


def is_overfitting(history: Sequence[EpochScores], patience: int, first_mined: int, epochs: int | None) -> bool:
    """Return True if validation fell `patience` times in a row while the model got most of its batches right.

    A leap in training accuracy that validation does not follow counts as two falls. Once this is true of a history,
    it is true of every longer one.

    Args:
        history: One entry for each finished epoch, oldest first.
        patience: How many falls in a row count as overfitting.
        first_mined: The first epoch with mined batches, counted from 1. Earlier falls do not count.
        epochs: The run's length, if it is known.
    """
    counted = min(len(history), int(COUNTED_SHARE * epochs)) if epochs else len(history)
    falls = 0
    for epoch in range(max(2, first_mined), counted + 1):
        before = history[epoch - 2]
        now = history[epoch - 1]
        if epoch > first_mined and _leaps(before, now):
            falls += 2
        elif now.validation < before.validation:
            falls += 1
        else:
            falls = 0
        if falls >= patience and now.accuracy > MOSTLY_RIGHT:
            return True
    return False


def _leaps(before: EpochScores, now: EpochScores) -> bool:
    gain = now.validation - before.validation
    leap = now.accuracy - before.accuracy
    return leap > max(LEAP, LEAP_OVER_GAIN * gain) and now.accuracy > max(MOSTLY_RIGHT, now.validation)
