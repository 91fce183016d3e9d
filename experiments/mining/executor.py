"""Runs the independent tasks of `mine`: chunks of items to embed, and blocks of anchors to search."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hardneg.experiments.config.recipe import Precision
from hardneg.experiments.inference import precision
from hardneg.miners.distributed import WorkerGroup


class Executor:
    """Does the tasks in this process. A subclass spreads them over a cluster."""

    def __call__(
        self, make_worker: Callable[..., Any], arguments: tuple[Any, ...], tasks: Iterable[Any]
    ) -> Iterator[Any]:
        """Yield each task's result, in the order of the tasks.

        Args:
            make_worker: Returns a worker, which is then called with each task. Without tasks, none is made.
            arguments: Those of `make_worker`.
            tasks: They are taken as they are needed, so this may be a generator of large ones.
        """
        worker = None
        for task in tasks:
            if worker is None:
                worker = make_worker(*arguments)
            yield worker(task)

    def best_precision(self) -> Precision:
        """Return the fastest precision that all the workers have."""
        return precision.best_for(WorkerGroup.single().device)
