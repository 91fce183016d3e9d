"""When mining ends."""

import pytest

from hardneg.miners.refresh.overfitting import EpochScores, is_overfitting


@pytest.mark.parametrize(
    ("scores", "accuracy", "ends"),
    [
        ([1, 3, 2, 1, 9], 0.9, True),
        ([1, 3, 2, 1], 0.3, False),
        ([1, 3, 2, 4, 3], 0.9, False),
        ([3, 2], 0.9, False),
        ([*range(8), 2, 1], 0.9, False),
        ([*range(7), 2, 1, 9], 0.9, True),
    ],
)
def test_mining_ends_for_good_once_it_is_learned_by_heart(scores, accuracy, ends):
    assert is_overfitting([EpochScores(score, accuracy) for score in scores], 2, first_mined=2, epochs=12) == ends


@pytest.mark.parametrize(
    ("scores", "accuracies", "ends"),
    [
        ([0.33, 0.35, 0.352], [0.35, 0.53, 0.61], True),
        ([0.33, 0.35, 0.38], [0.35, 0.53, 0.61], False),  # validation follows
        ([0.33, 0.35, 0.349], [0.35, 0.53, 0.56], False),  # no leap
        ([0.33, 0.33], [0.35, 0.61], False),  # from random batches
        ([0.98, 0.99, 0.99], [0.35, 0.53, 0.61], False),  # validation has no room to follow
        ([0.1, 0.11, 0.11], [0.1, 0.2, 0.3], False),  # the batches are still hard
    ],
)
def test_a_leap_that_validation_does_not_follow_ends_mining_at_once(scores, accuracies, ends):
    history = list(map(EpochScores, scores, accuracies, strict=True))
    assert is_overfitting(history, 2, 2, 12) == ends and not is_overfitting(history, 3, 2, 12)
