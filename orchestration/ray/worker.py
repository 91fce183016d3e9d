"""What each of Ray Train's workers runs."""

import logging
import os
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import ray
import torch
from ray.train import get_context
from ray.train.torch import get_device
from ray.util.queue import Queue

from hardneg.experiments.data.views import quiet
from hardneg.experiments.training.job import TrainingJob
from hardneg.experiments.training.routines import Outcome, Routine
from hardneg.experiments.training.runtime import Runtime
from hardneg.experiments.training.trainer import Trainer
from hardneg.miners import InputError
from hardneg.miners.distributed import WorkerGroup, is_lost_worker_error
from hardneg.miners.refresh.table import EmbeddingTable
from hardneg.orchestration.ray.messages import Reporter
from hardneg.orchestration.ray.table_actor import RemoteTable


@dataclass(frozen=True)
class WorkerTask:
    """What the driver gives every worker.

    Attributes:
        job: The object reference of the `TrainingJob`.
        routine: What to do with the trainer.
        table: The handle of the table actor.
        queue: Takes messages for the driver.
        meeting_url: A file through which the workers form their process group. With None, Ray Train has formed it.
        backend: That of the process group.
        folder: Where the command began, so that relative paths work.
        log_level: What the driver logs.
    """

    job: Any
    routine: Routine
    table: Any
    queue: Queue
    meeting_url: str | None
    backend: str
    folder: Path
    log_level: int


def work(config: dict[str, WorkerTask]) -> None:
    """Run the task under `config["task"]`, and tell the driver its outcome or what kind of error ended it."""
    task = config["task"]
    context = get_context()
    workers = WorkerGroup(get_device(), context.get_world_rank(), context.get_world_size())
    with suppress(OSError):  # another node may not have it
        os.chdir(task.folder)
    try:
        outcome = _train(task, workers)
        if workers.is_leader:
            task.queue.put(("outcome", outcome))
    except InputError as error:
        task.queue.put(("input error", str(error)))
        raise
    except ray.exceptions.RayActorError, ray.exceptions.ObjectLostError:
        task.queue.put(("table lost", traceback.format_exc()))
        raise
    except Exception as error:
        if not is_lost_worker_error(error):
            task.queue.put(("crash", f"Worker {workers.rank} failed:\n{traceback.format_exc()}"))
        raise


def _train(task: WorkerTask, workers: WorkerGroup) -> Outcome:
    job: TrainingJob = ray.get(task.job)
    hardware = job.recipe.hardware
    torch.set_num_threads(hardware.cpus_per_worker or 1)
    reporter = Reporter(task.queue)
    if workers.is_leader:
        logging.getLogger("hardneg").setLevel(task.log_level)
        logging.getLogger("hardneg").addHandler(reporter)
    table = RemoteTable(task.table, job.recipe.build("objective").metric, workers.device)
    runtime = Runtime(
        workers,
        cast(EmbeddingTable, table),
        progress=reporter.progress if workers.is_leader else quiet,
        on_epoch=lambda record: task.queue.put(("epoch", record)),
    )
    with workers.meeting_at(task.meeting_url, task.backend, timedelta(seconds=hardware.collective_timeout)):
        return task.routine(Trainer(job, runtime))
