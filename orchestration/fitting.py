"""Fits a run's workers, or a sweep's trials, to the cluster as it is now."""

from collections.abc import Callable
from dataclasses import replace

import ray

from hardneg.experiments.job import Job
from hardneg.miners import InputError
from hardneg.orchestration.cluster import Cluster, live_nodes
from hardneg.orchestration.sizing import MOST_CPUS, Workers, size


def fit_workers(job: Job, asked: int | None, cluster: Cluster, say: Callable[[str], None]) -> Workers:
    """Size the workers, and refuse them if the cluster can never hold them."""
    hardware, nodes = job.recipe.hardware, live_nodes()
    workers = size(asked, hardware, job.recipe.batch_size, nodes, cluster.private)
    if shortfall := workers.shortfall(nodes):
        if cluster.private or not hardware.autoscaling:
            grows = "" if cluster.private else " If the cluster grows on demand, set hardware.autoscaling=true."
            raise InputError(f"{shortfall} Lower --workers or the hardware settings.{grows}")
        say(f"{shortfall} Waiting for it to grow.")
    elif not cluster.private:
        free = list(ray._private.state.available_resources_per_node().values())
        workers = workers if hardware.cpus_per_worker else workers.fitted(free, most=workers.cpus)
        if workers.shortfall(free):
            say("The cluster is busy. Waiting for room.")
    return workers


def fit_trials(job: Job, asked: int, cluster: Cluster, say: Callable[[str], None]) -> tuple[Workers, int]:
    """Each trial's workers, and how many trials the cluster holds at once. Many narrow trials beat few wide ones."""
    workers, nodes = fit_workers(job, asked, cluster, say), live_nodes()
    if job.recipe.hardware.cpus_per_worker is None:
        most = replace(workers, cpus=1).room(nodes)
        workers = replace(replace(workers, count=most).fitted(nodes, MOST_CPUS if most else 1), count=asked)
    return workers, max(1, workers.room(nodes) // asked)
