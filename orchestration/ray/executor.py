"""Spreads independent tasks over Ray actors. The driver sends all that they need, and writes all that they find."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import cycle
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


class _Actor:
    def __init__(self, threads: int, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        torch.set_num_threads(threads)
        self.make, self.arguments, self.worker = make, arguments, None

    def do(self, task: Any) -> Any:
        self.worker = self.worker or self.make(*self.arguments)
        return self.worker(task)


class RayExecutor(Executor):
    """Joins the cluster at the first task, so that bad input is refused before Ray starts. `stack` leaves it."""

    def __init__(self, count: int, stack: ExitStack, display: Display) -> None:
        self.count, self.stack, self.display = count, stack, display
        self.workers: WorkerSpec | None = None

    def __call__(self, make: Callable[..., Any], arguments: tuple[Any, ...], tasks: Iterable[Any]) -> Iterator[Any]:
        actors: list[Any] = []
        turns, waiting = cycle(range(self.count)), deque[Any]()
        try:
            for task in tasks:
                actors = actors or self._actors(make, arguments)
                waiting.append(actors[next(turns)].do.remote(task))
                if len(waiting) > 2 * self.count:
                    yield _result(waiting.popleft())
            yield from map(_result, waiting)
        finally:
            if actors:
                import ray

                for actor in actors if ray.is_initialized() else ():
                    ray.kill(actor)

    def best_precision(self) -> Precision:
        if not self._joined().gpus:
            return "fp32"
        return precision.shared_by(self(_precision_probe, (), range(self.count)))

    def _joined(self) -> WorkerSpec:
        if self.workers is None:
            allocation = self.stack.enter_context(start_ray(self.count, HardwareSettings(), self.count, self.display))
            self.workers = allocation.workers
            self.display.say(f"Mining on {allocation}")
        return self.workers

    def _actors(self, make: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
        workers = self._joined()
        import ray  # only now, since joining must come first

        needs = {"num_cpus": workers.cpus, "num_gpus": workers.gpus}
        actor, shared = (
            ray.remote(**needs, max_restarts=RESTARTS, max_task_retries=RESTARTS)(_Actor),
            ray.put(arguments),
        )
        return [actor.remote(workers.cpus, make, shared) for _ in range(self.count)]


def _precision_probe() -> Callable[[Any], Precision]:
    return lambda task: Executor().best_precision()


def _result(reference: Any) -> Any:
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        raise cause if isinstance(cause, InputError) else WorkerError(f"A worker failed: {error}") from None
