"""The epoch under way: its plan, how far it has come, and its totals."""

from collections import defaultdict
from typing import Any

import numpy as np

from hardneg.experiments.training.examples import WatchedExamples
from hardneg.miners import Epoch, InputError
from hardneg.miners.refresh.refresher import Plan
from hardneg.miners.refresh.stopwatch import Stopwatch
from hardneg.models import Loss


class RunningEpoch:
    """Counts an epoch's steps, and adds up their statistics on the device.

    Args:
        epoch: Its number, batch size and relations.
        plan: Its batches.
        stopwatch: Has the time that planning took, and gets the rest.

    Attributes:
        steps: How many of the batches have been trained on.
    """

    def __init__(self, epoch: Epoch, plan: Plan, stopwatch: Stopwatch) -> None:
        self.epoch = epoch
        self.plan = plan
        self.stopwatch = stopwatch
        self.steps = 0
        self.examples = WatchedExamples(len(epoch.relations), plan.neighbours)
        self._totals: dict[str, Any] = defaultdict(float)

    @property
    def is_finished(self) -> bool:
        """Whether every batch has been trained on."""
        return self.steps >= len(self.plan.batches)

    @property
    def rows(self) -> np.ndarray:
        """The rows of the next step's batch."""
        return self.plan.batches[self.steps]

    def share_of_run(self, steps: int) -> float:
        """Return how much of the whole run, from 0 to 1, is done after this many of the epoch's steps."""
        return (self.epoch.number - 1 + steps / len(self.plan.batches)) / (self.epoch.of or 1)

    def add(self, loss: Loss) -> None:
        """Count a finished step."""
        self.steps += 1
        self._totals["anchors"] += loss.anchors
        for name, value in ({"loss": loss.value} | loss.statistics).items():
            self._totals[name] += value.detach() * loss.anchors

    def means(self) -> dict[str, float]:
        """Return the loss and the objective's statistics, averaged over the epoch's anchors.

        Raises:
            InputError: If no batch had an anchor, so that nothing was learned.
        """
        totals = {name: float(total) for name, total in self._totals.items()}
        anchors = totals.pop("anchors", 0)
        if not anchors:
            raise InputError(
                f"No batch of epoch {self.epoch.number} held a row with both a positive and a negative. "
                "Check the labels, the positions, the radii and the verdicts."
            )
        return {name: total / anchors for name, total in totals.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of the epoch, as JSON. The plan follows from the planner's lists."""
        return {
            "steps": self.steps,
            "totals": {name: float(total) for name, total in self._totals.items()},
            "examples": list(self.examples.negatives.items()),
            "mining": self.plan.metrics,
            "seconds": self.stopwatch.seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        self.steps = state["steps"]
        self._totals.update(state["totals"])
        self.examples.negatives = dict(state["examples"])
        self.plan.metrics.update(state["mining"])
        self.stopwatch.seconds.update(state["seconds"])
