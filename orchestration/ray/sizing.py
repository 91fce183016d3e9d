"""How many workers a run gets and what each holds. Ray would wait for ever on a request that cannot fit."""

from dataclasses import dataclass, replace

from hardneg.experiments.config.recipe import HardwareSettings
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners import InputError

MOST_CPUS = 8  # by default, for a worker on a cluster that others may share
ROUNDING = 1e-9

Node = dict[str, float]  # resources, by Ray's names


@dataclass(frozen=True)
class WorkerSpec:
    count: int
    cpus: int
    gpus: float

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        return f"{_counted(self.count, 'worker')} with {_counted(self.cpus, 'CPU')}{gpus}{' each' * (self.count > 1)}"

    def room(self, nodes: list[Node]) -> int:
        """How many such workers these nodes hold."""
        return sum(map(self._room_on, nodes))

    def _room_on(self, node: Node) -> int:
        by_cpus = int(node.get("CPU", 0) / self.cpus + ROUNDING)
        if not self.gpus:
            return by_cpus
        whole, part = divmod(node.get("GPU", 0), 1)  # a worker cannot straddle two GPUs
        return min(by_cpus, int(whole) * int(1 / self.gpus + ROUNDING) + int(part / self.gpus + ROUNDING))

    def fitted(self, nodes: list[Node], most: int) -> WorkerSpec:
        """These workers with as many CPUs each as the nodes have room for, from 1 to `most`."""
        options = (replace(self, cpus=cpus) for cpus in range(most, 1, -1))
        return next((option for option in options if option.room(nodes) >= self.count), replace(self, cpus=1))

    def applied_to(self, job: TrainingJob) -> TrainingJob:
        hardware = job.recipe.hardware.model_copy(update={"cpus_per_worker": self.cpus, "gpus_per_worker": self.gpus})
        return replace(job, recipe=job.recipe.model_copy(update={"hardware": hardware}))

    def shortfall(self, nodes: list[Node]) -> str | None:
        if self.room(nodes) >= self.count:
            return None
        cpus, gpus = (_counted(sum(node.get(name, 0) for node in nodes), name) for name in ("CPU", "GPU"))
        return (
            f"{self} cannot fit: the cluster has {cpus} and {gpus} on {_counted(len(nodes), 'node')}, "
            f"which is room for {self.room(nodes)}."
        )


def choose_workers(
    asked: int | None, hardware: HardwareSettings, batch_size: int, nodes: list[Node], private: bool
) -> WorkerSpec:
    """By default, a worker for each GPU or, without any, one worker; and as many CPUs each as will fit."""
    gpus = hardware.gpus_per_worker
    gpus = float(any(node.get("GPU") for node in nodes)) if gpus is None else gpus
    room = WorkerSpec(1, hardware.cpus_per_worker or 1, gpus).room(nodes)
    count = asked or (max(1, min(room, batch_size // 2)) if gpus else 1)
    if count > batch_size:
        raise InputError(f"{count} workers cannot share a batch of {batch_size}. Lower --workers, or raise batch_size.")
    most = int(max((node.get("CPU", 0) for node in nodes), default=0)) if private else MOST_CPUS
    workers = WorkerSpec(count, hardware.cpus_per_worker or 1, gpus)
    return workers if hardware.cpus_per_worker else workers.fitted(nodes, most)


def _counted(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'s' * (count != 1)}"
