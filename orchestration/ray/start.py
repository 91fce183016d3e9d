"""The one way in which `train`, `mine`, `sweep` and `compare` start Ray and size their workers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hardneg.experiments.config.recipe import HardwareSettings
from hardneg.miners import InputError
from hardneg.orchestration.display import Display
from hardneg.orchestration.ray.cluster import Cluster, connect, free_resources, live_nodes
from hardneg.orchestration.ray.sizing import MOST_CPUS, WorkerSpec, choose_workers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Allocation:
    """A cluster that has been joined, and the workers that one job gets on it."""

    cluster: Cluster
    workers: WorkerSpec

    def __str__(self) -> str:
        return f"{self.cluster}: {self.workers}"

    def for_trials(self, hardware: HardwareSettings) -> tuple[Allocation, int]:
        """Return each trial's allocation, and how many trials the cluster holds at once.

        Unless the recipe sets the number of CPUs, trials get few, since many narrow trials beat a few wide ones.
        """
        nodes = live_nodes()
        workers = self.workers
        if hardware.cpus_per_worker is None:
            most = replace(workers, cpus=1).room(nodes)
            all_together = replace(workers, count=most).fitted(nodes, MOST_CPUS if most else 1)
            workers = replace(all_together, count=workers.count)
        return replace(self, workers=workers), max(1, workers.room(nodes) // workers.count)


@contextmanager
def start_ray(count: int | None, hardware: HardwareSettings, batch_size: int, display: Display) -> Iterator[Allocation]:
    """Join the user's cluster or start a private one, and fit the workers to it. On leaving, all that began stops.

    Nothing may import Ray before this, since Ray reads its privacy settings on import.

    Args:
        count: How many workers. With None, one for each GPU, or else one.
        hardware: What each of them needs.
        batch_size: No more workers than this can share a batch.
        display: Is told if the workers must wait for room.

    Raises:
        InputError: If the cluster cannot be joined, or can never hold the workers.
    """
    display.status("starting Ray")
    with connect() as cluster:
        allocation = Allocation(cluster, _fitted(count, hardware, batch_size, cluster, display.say))
        logger.info("Joined %s. Its nodes have %s.", allocation, live_nodes())
        yield allocation


def _fitted(
    count: int | None, hardware: HardwareSettings, batch_size: int, cluster: Cluster, say: Callable[[str], None]
) -> WorkerSpec:
    nodes = live_nodes()
    workers = choose_workers(count, hardware, batch_size, nodes, cluster.private)
    shortfall = workers.shortfall(nodes)
    if shortfall and (cluster.private or not hardware.autoscaling):
        hint = "" if cluster.private else " If the cluster grows on demand, set hardware.autoscaling=true."
        raise InputError(f"{shortfall} Lower --workers or the hardware settings.{hint}")
    if shortfall:
        say(f"{shortfall} Waiting for it to grow.")
    elif not cluster.private:
        free = free_resources()
        if not hardware.cpus_per_worker:
            workers = workers.fitted(free, most=workers.cpus)
        if workers.shortfall(free):
            say("The cluster is busy. Waiting for room.")
    return workers
