"""Spreads independent tasks over Ray actors. The driver sends all that they need, and writes all that they find."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from hardneg.experiments.config.recipe import HardwareSettings, Precision
from hardneg.experiments.inference import precision
from hardneg.experiments.mining.executor import Executor
from hardneg.miners import InputError
from hardneg.orchestration.display import Display
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.ray.sizing import WorkerSpec
from hardneg.orchestration.ray.start import start_ray

RESTARTS = 3  # of a lost actor
TASKS_AHEAD = 2  # for each actor, so that none waits for work and the driver holds few tasks


class _Actor:
    """Makes its worker at the first task, so that a failure to make it reaches the driver as that task's error."""

    def __init__(self, threads: int, make_worker: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        torch.set_num_threads(threads)
        self.make_worker = make_worker
        self.arguments = arguments
        self.worker: Any = None

    def do(self, task: Any) -> Any:
        if self.worker is None:
            self.worker = self.make_worker(*self.arguments)
        return self.worker(task)


class RayExecutor(Executor):
    """Does the tasks on Ray. It joins the cluster only when it must, so that bad input is refused before Ray starts.

    Args:
        count: The number of actors.
        stack: Leaves the cluster when it closes.
        display: Is told which resources the actors get.
    """

    def __init__(self, count: int, stack: ExitStack, display: Display) -> None:
        self.count = count
        self.stack = stack
        self.display = display
        self._spec: WorkerSpec | None = None

    def __call__(
        self, make_worker: Callable[..., Any], arguments: tuple[Any, ...], tasks: Iterable[Any]
    ) -> Iterator[Any]:
        """Yield each task's result, as `Executor` does. The actors take the tasks in turn, and end with the last.

        Raises:
            InputError: If a worker raised it.
            WorkerError: If a worker failed in any other way.
        """
        actors: list[Any] = []
        pending: deque[Any] = deque()
        try:
            for number, task in enumerate(tasks):
                if not actors:
                    actors = self._start_actors(make_worker, arguments)
                pending.append(actors[number % self.count].do.remote(task))
                if len(pending) > TASKS_AHEAD * self.count:
                    yield _result(pending.popleft())
            yield from map(_result, pending)
        finally:
            if actors:
                _kill(actors)

    def best_precision(self) -> Precision:
        """Return the fastest precision that all the actors have. This joins the cluster."""
        if not self._join().gpus:
            return "fp32"
        return precision.shared_by(self(_precision_probe, (), range(self.count)))

    def _join(self) -> WorkerSpec:
        """Join the cluster, unless that is done, and return what each actor gets."""
        if self._spec is None:
            allocation = self.stack.enter_context(start_ray(self.count, HardwareSettings(), self.count, self.display))
            self._spec = allocation.workers
            self.display.say(f"Mining on {allocation}")
        return self._spec

    def _start_actors(self, make_worker: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
        spec = self._join()
        import ray  # only now, since joining must come first

        resources = {"num_cpus": spec.cpus, "num_gpus": spec.gpus}
        actor_class = ray.remote(**resources, max_restarts=RESTARTS, max_task_retries=RESTARTS)(_Actor)
        shared_arguments = ray.put(arguments)
        return [actor_class.remote(spec.cpus, make_worker, shared_arguments) for _ in range(self.count)]


def _precision_probe() -> Callable[[Any], Precision]:
    """Return a worker that answers any task with the best precision of its own device."""
    return lambda task: Executor().best_precision()


def _kill(actors: list[Any]) -> None:
    import ray

    if ray.is_initialized():
        for actor in actors:
            ray.kill(actor)


def _result(reference: Any) -> Any:
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, InputError):
            raise cause from None
        raise WorkerError(f"A worker failed: {error}") from None
