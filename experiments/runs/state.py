"""What a checkpoint knows of a run, apart from its tensors."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

EpochRecord = dict[str, Any]  # a finished epoch's `epoch`, `stage`, `best_epoch`, `warning` and `metrics`


def metrics_of(record: EpochRecord, group: str) -> dict[str, float]:
    """Return one group of an epoch's metrics, such as `val` or `seconds`, by their bare names and in order."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): value for name, value in record["metrics"].items() if name.startswith(prefix)}


@dataclass
class TrainerState:
    """All that a resume needs besides the weights, the optimiser and the random generators.

    Attributes:
        batch_size: That of the epoch under way, or of the next one. It may grow during a run.
        epoch: How many epochs are finished.
        step: How many steps are finished, over the whole run.
        best_epoch: The finished epoch that did best on validation data.
        history: A record of each finished epoch.
        examples: A few rows with their negatives, for the report.
        scaler: The state of fp16's loss scaling.
        unfinished_epoch: The totals of the epoch under way. None at the end of an epoch.
        refreshed: The first epoch that `neighbours` served.
        neighbours: The planner's [N, K] lists. Older weights found them, so they cannot be found again.
        memory: The planner's [N, views, D] running means of the embeddings.
    """

    batch_size: int
    epoch: int = 0
    step: int = 0
    best_epoch: int = 0
    history: list[EpochRecord] = field(default_factory=list)
    examples: list[dict[str, Any]] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)
    unfinished_epoch: dict[str, Any] | None = None
    refreshed: int = 0
    neighbours: np.ndarray | None = None
    memory: np.ndarray | None = None

    @property
    def position(self) -> tuple[int, int]:
        """How many epochs are finished, and how many steps of the next one."""
        return self.epoch, self.unfinished_epoch["steps"] if self.unfinished_epoch else 0


def describe_position(epoch: int, steps: int) -> str:
    """Return a `TrainerState.position` in words, such as `epoch 3` or `step 40 of epoch 4`."""
    return f"step {steps:,} of epoch {epoch + 1}" if steps else f"epoch {epoch}"
