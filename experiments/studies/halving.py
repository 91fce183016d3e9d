"""Early stopping by ASHA, asynchronous successive halving (arXiv:1810.05934).

A rung is an epoch at which trials are compared. The decision depends only on the trials' scores, so it has no state of
its own to save.
"""

import math
from statistics import median

from hardneg.experiments.studies.state import Trial
from hardneg.miners import Planner

RUNG_SHARES = (0.25, 0.5)  # trials are compared after these shares of their epochs


def should_stop(trial: Trial, planner: Planner, trials: list[Trial]) -> bool:
    """Return whether a trial has just reached a rung with a score below the median of all trials that reached it.

    Args:
        trial: The trial that has just finished an epoch.
        planner: Its planner. No trial is stopped before it has trained an epoch on mined batches.
        trials: All trials of the study, this one among them.
    """
    epoch = len(trial.scores)
    first_mined_epoch = planner.first_refresh() or 0
    if epoch >= trial.epochs or epoch < first_mined_epoch:
        return False
    for share in RUNG_SHARES:
        if epoch == _rung(trial, share) and trial.score < median(_scores_at_rung(trials, share)):
            return True
    return False


def _rung(trial: Trial, share: float) -> int:
    """Return the epoch after which a trial has done this share of its epochs."""
    return math.ceil(trial.epochs * share)


def _scores_at_rung(trials: list[Trial], share: float) -> list[float]:
    """Return the best score up to the rung of each trial that has reached it."""
    scores = []
    for trial in trials:
        rung = _rung(trial, share)
        if trial.scores and len(trial.scores) >= rung:
            scores.append(max(trial.scores[:rung]))
    return scores
