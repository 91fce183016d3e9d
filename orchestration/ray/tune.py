"""Runs trials on Ray Tune.

Tune places the trials, and survives their failures. A `Director` decides which trial comes next and which one stops
early, because Tune's own searchers and schedulers can be restored only from pickles. A trial is asked to stop, and
not killed, so that it leaves through its own clean-up and frees all that it held.
"""

import json
import logging
import os
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol
from uuid import uuid4

import ray
import torch
from ray import tune
from ray.tune.search import Searcher

from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.data.views import quiet
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.report.run import conclude
from hardneg.experiments.runs.folder import Run
from hardneg.experiments.runs.state import EpochRecord
from hardneg.experiments.training.job import TrainingJob
from hardneg.experiments.training.routines import Routine
from hardneg.experiments.training.runtime import Runtime
from hardneg.experiments.training.trainer import Trainer
from hardneg.miners import InputError
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.ray.sizing import WorkerSpec
from hardneg.orchestration.ray.start import Allocation
from hardneg.orchestration.ray.train import RAY_FOLDER, train_on_ray


class Director(Protocol):
    """Chooses the trials, and hears how they go. It stays on the driver."""

    def next(self) -> tuple[int, TrainingJob] | None:
        """Return the next trial's number and job, or None once there are no more."""

    def on_epoch(self, number: int, record: EpochRecord) -> None:
        """Take a trial's finished epoch. The trial waits until this returns."""

    def on_end(self, number: int, error: str) -> None:
        """Take the end of a trial. `error` is empty if it went well."""


def runs_inside(workers: WorkerSpec) -> bool:
    """Return whether a trial trains in its own process. With one worker it does, and so skips Ray Train's start-up."""
    return workers.count == 1


def run_trials(director: Director, routine: Routine, allocation: Allocation, at_once: int, storage: Storage) -> None:
    """Run the director's trials until it has no more.

    Args:
        director: Chooses the trials.
        routine: What each trial does with its trainer.
        allocation: The cluster, and each trial's workers.
        at_once: How many trials run side by side. They must fit the cluster: Tune does not count Ray Train's workers,
            so more could deadlock.
        storage: The study's folder, in which Tune keeps its own files for the time being.
    """
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_SIGINT_HANDLER="1", RAY_AIR_NEW_OUTPUT="0")
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    workers = allocation.workers
    # A trial that only waits for Ray Train needs no CPU, but Tune wants it to hold something.
    needs = {"CPU": workers.cpus, "GPU": workers.gpus} if runs_inside(workers) else {"memory": 1_000_000}
    file_system, root = storage.root
    tuner = tune.Tuner(
        tune.with_resources(_trial, tune.PlacementGroupFactory([needs])),
        tune_config=tune.TuneConfig(
            search_alg=_DirectedSearch(director, routine, allocation),
            num_samples=-1,
            max_concurrent_trials=at_once,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=uuid4().hex,
            callbacks=[_Relay(director)],
            storage_path=f"{root}/{RAY_FOLDER}",
            storage_filesystem=file_system,
            verbose=0,
        ),
    )
    try:
        tuner.fit()
    except tune.TuneError as error:  # it wraps whatever the director raises
        raise error.__context__ or error from None
    finally:
        with suppress(InputError):  # Tune's files hold the URI's keys
            storage.delete(RAY_FOLDER)


@dataclass(frozen=True)
class _TrialTask:
    number: int
    recipe: Recipe
    run: Run
    data: Any  # the object reference of the `TrainingData`, which many trials share
    routine: Routine
    allocation: Allocation
    inside: bool


class _OnTheDriver:
    """Tune pickles its searcher and its callbacks, for a restore that is never asked of it. They go in empty."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _DirectedSearch(_OnTheDriver, Searcher):
    """Gives Tune the director's trials."""

    def __init__(self, director: Director, routine: Routine, allocation: Allocation) -> None:
        super().__init__(metric="message", mode="max")
        self.director = director
        self.routine = routine
        self.allocation = allocation
        self._shared: dict[int, tuple[Any, Any]] = {}  # by `id`: the data, which keeps that id taken, and its reference

    def suggest(self, trial_id: str) -> Any:
        found = self.director.next()
        if found is None:
            return Searcher.FINISHED
        number, job = found
        if id(job.data) not in self._shared:
            self._shared[id(job.data)] = job.data, ray.put(job.data)
        data = self._shared[id(job.data)][1]
        inside = runs_inside(self.allocation.workers)
        return {"task": _TrialTask(number, job.recipe, job.run, data, self.routine, self.allocation, inside)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Relay` has told the director."""


class _Relay(_OnTheDriver, tune.Callback):
    """Passes the trials' messages on to the director."""

    def __init__(self, director: Director) -> None:
        self.director = director
        self._ended: set[int] = set()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        number = trial.config["task"].number
        kind, content = json.loads(result["message"])
        if kind == "epoch":
            self.director.on_epoch(number, content)
        else:
            self._end(number, content)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._end(trial.config["task"].number, "Its process was lost, perhaps for lack of memory.")

    def _end(self, number: int, error: str) -> None:
        if number not in self._ended:
            self._ended.add(number)
            self.director.on_end(number, error)


def _trial(config: dict[str, _TrialTask]) -> None:
    """Runs in a process of Tune's."""
    task = config["task"]
    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
    with suppress(OSError):  # another node may not have it
        os.chdir(task.allocation.cluster.folder)
    try:
        _train(task)
    except (InputError, WorkerError) as error:
        _tell("end", str(error))
    except Exception:
        _tell("end", traceback.format_exc())
    else:
        _tell("end", "")


def _train(task: _TrialTask) -> None:
    workers = task.allocation.workers
    job = workers.applied_to(TrainingJob(task.recipe, task.run, ray.get(task.data)))

    def on_epoch(record: EpochRecord) -> None:
        _tell("epoch", record)

    if task.inside:
        torch.set_num_threads(workers.cpus)
        outcome = task.routine(Trainer(job, Runtime.in_process(job, on_epoch=on_epoch)))
    else:
        outcome = train_on_ray(job, task.routine, task.allocation, quiet, on_epoch)
    if outcome:
        conclude(job, outcome)


def _tell(kind: str, content: Any) -> None:
    """Returns once the director has heard."""
    tune.report({"message": json.dumps([kind, content])})
