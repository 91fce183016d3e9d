"""Decides when to save a checkpoint within an epoch."""

import time

from hardneg.miners.distributed import WorkerGroup

SECONDS = 300.0  # between checkpoints, unless the recipe counts steps


class CheckpointSchedule:
    """Says after which steps a checkpoint is due. All workers get the same answers.

    Args:
        every: The number of steps between checkpoints. With None, they are about five minutes apart.
        workers: The first one's clock counts.
        step: How many steps the run has taken so far.
    """

    def __init__(self, every: int | None, workers: WorkerGroup, step: int) -> None:
        self.every = every
        self.workers = workers
        self.restart(step)

    def restart(self, step: int) -> None:
        """Start the clock anew, at this step of the run."""
        self._started_at = time.monotonic()
        self._started_step = step
        self._next_look = step + 1

    def is_due(self, step: int) -> bool:
        """Return whether to save after this step of the run. Every worker must ask after every step."""
        if self.every:
            return step % self.every == 0
        if step < self._next_look:
            return False
        # Agreeing on the time makes the workers wait for each other, so they look again only halfway to the deadline.
        elapsed = self.workers.broadcast(time.monotonic() - self._started_at)
        steps = step - self._started_step
        steps_left = (SECONDS - elapsed) * steps / max(elapsed, 1e-9)
        self._next_look = step + max(1, min(int(steps_left / 2), steps))
        return elapsed >= SECONDS
