"""Random batches: the baseline of every other planner."""

from dataclasses import dataclass

import numpy as np

from hardneg.miners.planners.base import Epoch, Planner
from hardneg.miners.planners.packing import pack


@dataclass(frozen=True)
class Random(Planner):
    """Random batches. A last, short batch is dropped, unless it holds `smallest` rows."""

    smallest: int | None = None

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), smallest=self.smallest)
