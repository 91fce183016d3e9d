"""Where `mine` does its independent tasks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hardneg.experiments.config.recipe import Precision
from hardneg.experiments.inference import precision
from hardneg.miners.distributed import WorkerGroup


class Executor:
    """Does the tasks in this process. A subclass spreads them over a cluster."""

    def __call__(self, make: Callable[..., Any], arguments: tuple[Any, ...], tasks: Iterable[Any]) -> Iterator[Any]:
        """Yield each task's result, in order. `make(*arguments)` gives a worker, which is called with each task."""
        worker = None
        for task in tasks:
            worker = worker or make(*arguments)
            yield worker(task)

    def best_precision(self) -> Precision:
        """Return the fastest precision that all the workers have."""
        return precision.best_for(WorkerGroup.single().device)
