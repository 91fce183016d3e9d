"""Runs a job on Ray Train, and starts it again from its checkpoint when a process is lost."""

import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from threading import current_thread, main_thread
from uuid import uuid4

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hardneg.experiments.data.views import Progress
from hardneg.experiments.runs import checkpoints
from hardneg.experiments.runs.state import EpochRecord, describe_position
from hardneg.experiments.training.job import TrainingJob
from hardneg.experiments.training.routines import Outcome, Routine
from hardneg.miners import InputError
from hardneg.orchestration.errors import WorkerError, WorkerLost
from hardneg.orchestration.ray.cluster import settled_nodes
from hardneg.orchestration.ray.messages import Listener
from hardneg.orchestration.ray.sizing import WorkerSpec
from hardneg.orchestration.ray.start import Allocation
from hardneg.orchestration.ray.table_actor import start_table_actor
from hardneg.orchestration.ray.worker import WorkerTask, work

RAY_FOLDER = ".ray"  # Ray's own bookkeeping, in the run's folder while it trains
START_ATTEMPTS = 30  # of a minute each, on a cluster that is busy or growing
RETRIES = 3  # after losses with no checkpoint in between

logger = logging.getLogger(__name__)


def train_on_ray(
    job: TrainingJob,
    routine: Routine,
    allocation: Allocation,
    progress: Progress,
    on_epoch: Callable[[EpochRecord], None],
    say: Callable[[str], None] = logger.info,
) -> Outcome:
    """Run `routine` on every worker, and return its outcome. A lost process costs the steps since the last checkpoint.

    Args:
        job: What to train.
        routine: What each worker does with its trainer.
        allocation: The cluster and the workers.
        progress: Is told how far each task is.
        on_epoch: Is called once with each finished epoch's record.
        say: Is told of each loss.

    Raises:
        InputError: If a worker met bad input.
        WorkerError: If a worker crashed, or too many were lost.
    """
    state = checkpoints.state_of(job.run)
    reported = state.epoch if state else 0
    saved = state.position if state else (0, 0)
    losses = 0
    autoscaling = job.recipe.hardware.autoscaling
    waits_for_room = True

    def report(record: EpochRecord) -> None:
        nonlocal reported
        if record["epoch"] > reported:
            reported = record["epoch"]
            on_epoch(record)

    while True:
        try:
            return _attempt(job, routine, allocation, progress, report, waits_for_room)
        except WorkerLost as loss:
            state = checkpoints.state_of(job.run, say)
            for record in state.history if state else ():  # an epoch's message may have been lost too
                report(record)
            position = state.position if state else (0, 0)
            losses = 1 if position > saved else losses + 1
            saved = max(saved, position)
            if losses > RETRIES:
                message = f"{loss} That makes {losses} losses with no checkpoint in between:\n{loss.cause}"
                raise WorkerError(message) from None
            if not autoscaling:
                allocation = replace(allocation, workers=_survivors(allocation.workers, loss))
            waits_for_room = autoscaling
            say(f"{loss} Going on after {describe_position(*position)}, with {allocation.workers}.")


def _survivors(workers: WorkerSpec, loss: WorkerLost) -> WorkerSpec:
    """As many of the workers as the nodes that are left can hold."""
    count = min(workers.count, workers.room(settled_nodes()))
    if not count:
        raise WorkerError(f"{loss} The nodes that are left have no room for a worker.") from None
    return replace(workers, count=count)


def _attempt(
    job: TrainingJob,
    routine: Routine,
    allocation: Allocation,
    progress: Progress,
    on_epoch: Callable[[EpochRecord], None],
    waits_for_room: bool,
) -> Outcome:
    """One Ray Train job, with a table of its own. Unless it waits for room, workers that do not start count as lost."""
    workers = allocation.workers
    scratch = allocation.cluster.scratch
    job = workers.applied_to(job)
    recipe = job.recipe
    name = uuid4().hex
    beside_the_driver = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    task = WorkerTask(
        job=ray.put(job),
        routine=routine,
        table=start_table_actor(
            recipe.build("planner"), job.first_epoch(), recipe.build("objective").metric, workers.cpus
        ),
        queue=Queue(actor_options={"num_cpus": 0, "scheduling_strategy": beside_the_driver}),
        meeting_url=(scratch / name).as_uri() if scratch else None,
        backend="nccl" if workers.gpus == 1 else "gloo",  # NCCL refuses two workers on one GPU
        folder=allocation.cluster.folder,
        log_level=logger.getEffectiveLevel(),
    )
    listener = Listener(task.queue, progress, on_epoch)
    try:
        return _fit(_torch_trainer(job, task, workers, name, waits_for_room), listener, waits_for_room)
    finally:
        task.queue.shutdown(force=True)
        ray.kill(task.table)
        with suppress(InputError):
            job.run.storage.delete(RAY_FOLDER)


def _torch_trainer(
    job: TrainingJob, task: WorkerTask, workers: WorkerSpec, name: str, waits_for_room: bool
) -> TorchTrainer:
    file_system, root = job.run.storage.root
    torch_config = _MeetThroughFile if task.meeting_url else TorchConfig
    resources = {"CPU": workers.cpus} | ({"GPU": workers.gpus} if workers.gpus else {})
    failures = FailureConfig(
        controller_failure_limit=START_ATTEMPTS if waits_for_room else 0, max_preemption_failures=0
    )
    return TorchTrainer(
        work,
        train_loop_config={"task": task},
        torch_config=torch_config(task.backend, timeout_s=job.recipe.hardware.collective_timeout),
        scaling_config=ScalingConfig(
            num_workers=workers.count, use_gpu=workers.gpus > 0, resources_per_worker=resources
        ),
        run_config=RunConfig(
            name=name, storage_path=f"{root}/{RAY_FOLDER}", storage_filesystem=file_system, failure_config=failures
        ),
    )


def _fit(trainer: TorchTrainer, listener: Listener, waits_for_room: bool) -> Outcome:
    """Waits for Ray Train, and turns the ways in which it ends into our own errors."""
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    on_interrupt = signal.getsignal(signal.SIGINT)
    listener.start()
    try:
        trainer.fit()
    except TrainingFailedError as error:
        if isinstance(error, WorkerGroupError) or not waits_for_room:
            raise listener.finish() or listener.loss or WorkerLost("A worker was lost.", str(error)) from None
        raise listener.finish() or WorkerError(f"Ray Train stopped: {error}") from None
    except KeyboardInterrupt, SystemExit:  # Ray Train answers Ctrl-C by exiting with status 0
        raise listener.finish() or KeyboardInterrupt from None
    finally:
        if current_thread() is main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        listener.finish()
    if listener.error or listener.outcome is None:
        raise listener.error or KeyboardInterrupt
    return listener.outcome


class _NoRendezvous(Backend):
    share_cuda_visible_devices = True


class _MeetThroughFile(TorchConfig):
    """Leaves it to the workers to form their group, through a file. torch's own way listens on every interface."""

    @property
    def backend_cls(self) -> type:
        return _NoRendezvous
