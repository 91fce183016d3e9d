"""ASHA: asynchronous successive halving (arXiv:1810.05934), as a function of the ledger."""

from statistics import median

from hardneg.experiments.studies.state import Trial
from hardneg.miners import Planner

RUNGS = (4, 2)  # trials are compared after a quarter and after a half of their epochs


def should_stop(trial: Trial, planner: Planner, trials: list[Trial]) -> bool:
    """Whether the trial has just reached a rung below the median of all that did, and has had its mining."""
    epoch = len(trial.scores)
    if epoch >= trial.epochs or epoch < (planner.first_refresh() or 0):
        return False
    for part in RUNGS:
        if epoch == _rung(trial, part):
            reached = [max(t.scores[: _rung(t, part)]) for t in trials if t.scores and len(t.scores) >= _rung(t, part)]
            if trial.score < median(reached):
                return True
    return False


def _rung(trial: Trial, part: int) -> int:
    return -(-trial.epochs // part)
