"""Training's random numbers. They follow from the run's seed and the epoch, so a resume draws the same ones."""

import numpy as np
import torch

from hardneg.experiments.runs.tensor_files import Tensors
from hardneg.miners import Epoch
from hardneg.miners.distributed import WorkerGroup

# An epoch has a stream of seeds for each use.
DROPOUT = 1
AUGMENTATION = 2
OBJECTIVE = 3


def seeds(epoch: Epoch, *stream: int, count: int = 1) -> np.ndarray:
    """Return `count` seeds that depend only on the run's seed, the epoch's number and the `stream`."""
    return np.random.default_rng([epoch.seed, epoch.number, *stream]).integers(2**63, size=count)


class Generators:
    """The generators that a step draws from.

    Args:
        objective: The objective's generator, which is the same on every worker.
        workers: Each has torch's default generators for its dropout.
    """

    def __init__(self, objective: torch.Generator, workers: WorkerGroup) -> None:
        self.objective = objective
        self.workers = workers

    def seed(self, epoch: Epoch) -> None:
        """Seed them for the start of an epoch."""
        torch.manual_seed(int(seeds(epoch, DROPOUT, self.workers.rank)[0]))
        self.objective.manual_seed(int(seeds(epoch, OBJECTIVE)[0]))

    def states(self) -> Tensors:
        """Return the states of all workers' generators, for a checkpoint. Every worker must call this."""
        rank = self.workers.rank
        own = {"objective": self.objective.get_state(), f"cpu/{rank}": torch.get_rng_state()}
        if self.workers.device.type == "cuda":
            own[f"cuda/{rank}"] = torch.cuda.get_rng_state(self.workers.device)
        return {name: state for theirs in self.workers.gather_objects(own) for name, state in theirs.items()}

    def restore(self, states: Tensors) -> None:
        """Go on from `states`. A generator that has none there, such as a new worker's, stays as it is."""
        rank = self.workers.rank
        self.objective.set_state(states["objective"])
        if f"cpu/{rank}" in states:
            torch.set_rng_state(states[f"cpu/{rank}"])
        if f"cuda/{rank}" in states and self.workers.device.type == "cuda":
            torch.cuda.set_rng_state(states[f"cuda/{rank}"], self.workers.device)
