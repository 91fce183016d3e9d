"""Random batches: the baseline of every other planner."""

from dataclasses import dataclass

import numpy as np

from hardneg.miners.planners.base import Epoch, Planner
from hardneg.miners.planners.packing import pack


@dataclass(frozen=True)
class Random(Planner):
    """Random batches, with no mining.

    Args:
        smallest: A last, short batch is kept if it holds at least this many rows. By default it is dropped.
    """

    smallest: int | None = None

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the epoch's rows in random batches. `neighbours` is ignored."""
        return pack(epoch.relations, epoch.batch_size, epoch.rng(), smallest=self.smallest)
