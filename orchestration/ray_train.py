"""Runs the loop on Ray Train. The workers send their news to the driver, which alone prints and logs."""

import logging
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from threading import Thread, current_thread, main_thread
from typing import Any, cast
from uuid import uuid4

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError, get_context
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hardneg.experiments.data.views import Progress
from hardneg.experiments.job import Job
from hardneg.experiments.training import checkpoints
from hardneg.experiments.training.loop import Trainer
from hardneg.experiments.training.runtime import Record, Runtime
from hardneg.experiments.training.table import Table
from hardneg.miners import InputError
from hardneg.miners.peers import Peers, is_a_peers_fault
from hardneg.orchestration.cluster import Cluster, settled_nodes
from hardneg.orchestration.errors import Lost, WorkerError
from hardneg.orchestration.sizing import Workers
from hardneg.orchestration.table_actor import RemoteTable

RAYS_OWN = ".ray"  # Ray Train's bookkeeping, in the run's folder while it trains
START_ATTEMPTS = 30  # of a minute each, on a cluster that is busy or growing
RETRIES = 3  # after losses with no finished epoch in between


def train_on_ray(
    job: Job,
    workers: Workers,
    cluster: Cluster,
    progress: Progress,
    on_epoch: Callable[[Record], None],
    say: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Returns the run's result. A lost process costs the epoch under way, and any other error is raised."""
    reported, failures = state.epoch if (state := checkpoints.state_of(job.run)) else 0, 0

    def report(record: Record) -> None:
        nonlocal reported, failures
        if record["epoch"] > reported:
            reported, failures = record["epoch"], 0
            on_epoch(record)

    while True:
        try:
            return _attempt(
                job, workers, cluster, progress, report, waits=not failures or job.recipe.hardware.autoscaling
            )
        except Lost as loss:
            state = checkpoints.state_of(job.run, say)
            for record in state.history if state else ():  # the news of an epoch may have been lost too
                report(record)
            if (failures := failures + 1) > RETRIES:
                raise WorkerError(
                    f"{loss} That makes {failures} losses with no epoch in between:\n{loss.cause}"
                ) from None
            if not job.recipe.hardware.autoscaling:
                workers = replace(workers, count=min(workers.count, workers.room(settled_nodes())))
            if not workers.count:
                raise WorkerError(f"{loss} The nodes that are left have no room for a worker.") from None
            say(f"{loss} Going on after epoch {state.epoch if state else 0}, with {workers}.")


def _attempt(
    job: Job, workers: Workers, cluster: Cluster, progress: Progress, on_epoch: Callable[[Record], None], waits: bool
) -> dict[str, Any]:
    """One Ray Train job, with a table of its own. Unless it `waits`, workers that do not start count as lost."""
    job = workers.applied_to(job)
    name, (file_system, root) = uuid4().hex, job.run.storage.root
    beside_the_driver = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    news = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": beside_the_driver})
    table = RemoteTable(workers.cpus, *job.table_arguments())
    backend = "nccl" if workers.gpus == 1 else "gloo"  # NCCL refuses two workers on one GPU
    url = (cluster.scratch / name).as_uri() if cluster.scratch else None
    trainer = TorchTrainer(
        _work,
        train_loop_config={"work": _Work(ray.put(job), table, news, url, backend, cluster.folder)},
        torch_config=(_OnOneMachine if url else TorchConfig)(backend, timeout_s=job.recipe.hardware.collective_timeout),
        scaling_config=ScalingConfig(
            num_workers=workers.count,
            use_gpu=workers.gpus > 0,
            resources_per_worker={"CPU": workers.cpus} | ({"GPU": workers.gpus} if workers.gpus else {}),
        ),
        run_config=RunConfig(
            name=name,
            storage_path=f"{root}/{RAYS_OWN}",
            storage_filesystem=file_system,
            failure_config=FailureConfig(controller_failure_limit=START_ATTEMPTS * waits, max_preemption_failures=0),
        ),
    )
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)

    listener, on_interrupt = _Listener(news, progress, on_epoch), signal.getsignal(signal.SIGINT)
    listener.start()
    try:
        trainer.fit()
    except TrainingFailedError as error:
        if isinstance(error, WorkerGroupError) or not waits:
            raise listener.finish() or listener.loss or Lost("A worker was lost.", str(error)) from None
        raise listener.finish() or WorkerError(f"Ray Train stopped: {error}") from None
    except KeyboardInterrupt, SystemExit:  # Ray Train answers Ctrl-C by exiting with status 0
        raise listener.finish() or KeyboardInterrupt from None
    finally:
        if current_thread() is main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        listener.finish()
        news.shutdown(force=True)
        ray.kill(table.actor)
        with suppress(InputError):
            job.run.storage.delete(RAYS_OWN)
    if listener.error or listener.result is None:
        raise listener.error or KeyboardInterrupt
    return listener.result


class _Listener(Thread):
    """Takes the workers' news while the main thread waits for Ray Train."""

    def __init__(self, news: Queue, progress: Progress, on_epoch: Callable[[Record], None]) -> None:
        super().__init__(daemon=True)
        self.news, self.progress, self.on_epoch, self.ending = news, progress, on_epoch, False
        self.result: dict[str, Any] | None = None
        self.error: Exception | None = None
        self.loss: Lost | None = None

    def run(self) -> None:
        try:
            while not (self.ending and self.news.empty()):
                with suppress(Empty):
                    self._take(self.news.get(timeout=1))
        except Exception as error:
            self.error = self.error or error
            if not self.ending:
                os.kill(os.getpid(), signal.SIGINT)

    def finish(self) -> Exception | None:
        """Take what news is left, and return the first error in it."""
        self.ending = True
        self.join()
        return self.error

    def _take(self, news: tuple[Any, ...]) -> None:
        match news:
            case "progress", *update:
                self.progress(*update)
            case "epoch", record:
                self.on_epoch(record)
            case "result", result:
                self.result = result
            case "mistake", message:
                self.error = self.error or InputError(message)
            case "no table", cause:
                self.loss = Lost("The table actor was lost.", cause)
            case "crash", message:
                self.error = self.error or WorkerError(message)


@dataclass(frozen=True)
class _Work:
    job: Any  # a reference into the object store
    table: RemoteTable
    news: Queue
    url: str | None
    backend: str
    folder: Path


def _work(config: dict[str, _Work]) -> None:
    work, context = config["work"], get_context()
    peers = Peers(get_device(), context.get_world_rank(), context.get_world_size())
    last_sent = 0.0

    def progress(task: str, done: int, total: int) -> None:
        nonlocal last_sent
        if peers.leads and time.monotonic() > last_sent + 1:
            last_sent = time.monotonic()
            work.news.actor.put.remote(("progress", task, done, total))  # without waiting for an answer

    with suppress(OSError):  # another node may not have it
        os.chdir(work.folder)
    try:
        job: Job = ray.get(work.job)
        torch.set_num_threads(job.recipe.hardware.cpus_per_worker or 1)
        timeout = timedelta(seconds=job.recipe.hardware.collective_timeout)
        with peers.meeting_at(work.url, work.backend, timeout):
            runtime = Runtime(peers, cast(Table, work.table), progress, lambda record: work.news.put(("epoch", record)))
            result = Trainer(job, runtime).run()
        if peers.leads:
            work.news.put(("result", result))
    except InputError as error:
        work.news.put(("mistake", str(error)))
        raise
    except Exception as error:
        if isinstance(error, ray.exceptions.RayActorError | ray.exceptions.ObjectLostError):
            work.news.put(("no table", traceback.format_exc()))
        elif not is_a_peers_fault(error):
            work.news.put(("crash", f"Worker {peers.rank} failed:\n{traceback.format_exc()}"))
        raise


class _NoRendezvous(Backend):
    share_cuda_visible_devices = True


class _OnOneMachine(TorchConfig):
    """Leaves the rendezvous to the workers, who use a file: torch's default listens on every interface."""

    @property
    def backend_cls(self) -> type:
        return _NoRendezvous
