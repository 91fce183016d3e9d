"""Chooses how many workers a run gets, and what each holds.

Ray would wait for ever on a request that cannot fit, so each request is checked against the cluster's nodes first.
"""

from dataclasses import dataclass, replace

from hardneg.experiments.config.recipe import HardwareSettings
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners import InputError

MOST_CPUS = 8  # by default, for a worker on a cluster that others may share
FEWEST_ROWS = 2  # of a batch, for each worker, when the number of workers is chosen automatically
ROUNDING_ERROR = 1e-9  # is added before rounding down, so that a quotient such as 0.3 / 0.1 counts as 3

Node = dict[str, float]  # a node's resources, by Ray's names such as `CPU` and `GPU`


@dataclass(frozen=True)
class WorkerSpec:
    """A request for equal workers.

    Attributes:
        count: How many workers.
        cpus: The CPUs of each.
        gpus: Each one's share of a GPU, from 0 to 1.
    """

    count: int
    cpus: int
    gpus: float

    def __str__(self) -> str:
        text = f"{_quantity(self.count, 'worker')} with {_quantity(self.cpus, 'CPU')}"
        if self.gpus:
            text += f" and {self.gpus:g} GPU"
        if self.count > 1:
            text += " each"
        return text

    def room(self, nodes: list[Node]) -> int:
        """Return how many workers of this size the nodes can hold, whatever the `count`."""
        return sum(self._room_on(node) for node in nodes)

    def _room_on(self, node: Node) -> int:
        room_by_cpus = _times_it_fits(self.cpus, node.get("CPU", 0))
        if not self.gpus:
            return room_by_cpus
        # A worker cannot straddle two GPUs, so each GPU is filled on its own.
        whole_gpus, partial_gpu = divmod(node.get("GPU", 0), 1)
        room_by_gpus = int(whole_gpus) * _times_it_fits(self.gpus, 1) + _times_it_fits(self.gpus, partial_gpu)
        return min(room_by_cpus, room_by_gpus)

    def fitted(self, nodes: list[Node], most: int) -> WorkerSpec:
        """Return these workers with as many CPUs each as the nodes have room for: at least 1, and at most `most`."""
        for cpus in range(most, 1, -1):
            workers = replace(self, cpus=cpus)
            if workers.room(nodes) >= self.count:
                return workers
        return replace(self, cpus=1)

    def applied_to(self, job: TrainingJob) -> TrainingJob:
        """Return the job with these workers' CPUs and GPUs in its recipe, so that a worker knows what it holds."""
        hardware = job.recipe.hardware.model_copy(update={"cpus_per_worker": self.cpus, "gpus_per_worker": self.gpus})
        recipe = job.recipe.model_copy(update={"hardware": hardware})
        return replace(job, recipe=recipe)

    def shortfall(self, nodes: list[Node]) -> str | None:
        """Return a sentence on why the nodes cannot hold these workers, or None if they can."""
        room = self.room(nodes)
        if room >= self.count:
            return None
        cpus = sum(node.get("CPU", 0) for node in nodes)
        gpus = sum(node.get("GPU", 0) for node in nodes)
        return (
            f"{self} cannot fit: the cluster has {_quantity(cpus, 'CPU')} and {_quantity(gpus, 'GPU')} "
            f"on {_quantity(len(nodes), 'node')}, which is room for {room}."
        )


def choose_workers(
    count: int | None, hardware: HardwareSettings, batch_size: int, nodes: list[Node], private: bool
) -> WorkerSpec:
    """Return the workers of a run, filling in what the user left open. They may not fit: `shortfall` tells.

    Args:
        count: How many workers. With None, as many as the GPUs hold or, without GPUs, one.
        hardware: The recipe's settings. Unless they say otherwise, each worker gets a GPU if the cluster has any, and
            as many CPUs as fit.
        batch_size: The rows of a batch, which the workers share.
        nodes: The cluster's nodes.
        private: Whether the cluster serves this command alone. If not, a worker gets at most `MOST_CPUS` by default.

    Raises:
        InputError: If there are more workers than rows in a batch.
    """
    gpus = hardware.gpus_per_worker
    if gpus is None:
        gpus = 1.0 if any(node.get("GPU") for node in nodes) else 0.0
    one_worker = WorkerSpec(count=1, cpus=hardware.cpus_per_worker or 1, gpus=gpus)

    count = count or _default_count(one_worker, batch_size, nodes)
    if count > batch_size:
        raise InputError(f"{count} workers cannot share a batch of {batch_size}. Lower --workers, or raise batch_size.")
    workers = replace(one_worker, count=count)

    if hardware.cpus_per_worker:
        return workers
    if private:
        cpus_of_largest_node = max((node.get("CPU", 0) for node in nodes), default=0)
        return workers.fitted(nodes, int(cpus_of_largest_node))
    return workers.fitted(nodes, MOST_CPUS)


def _default_count(one_worker: WorkerSpec, batch_size: int, nodes: list[Node]) -> int:
    if not one_worker.gpus:
        return 1
    return max(1, min(one_worker.room(nodes), batch_size // FEWEST_ROWS))


def _times_it_fits(needed: float, available: float) -> int:
    return int(available / needed + ROUNDING_ERROR)


def _quantity(count: float, noun: str) -> str:
    """Return a text such as `1 CPU` or `2 CPUs`."""
    ending = "" if count == 1 else "s"
    return f"{count:g} {noun}{ending}"
