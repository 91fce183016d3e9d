"""Runs trials on Ray Tune.

Tune places them and survives their failures. Which trial comes next, and which one stops early, is the `Director`'s
business: Tune's own searchers and schedulers can be restored only from pickles. A trial is asked to stop, so that
it leaves through its own clean-up and frees all that it held.
"""

import json
import logging
import os
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol
from uuid import uuid4

import ray
import torch
from ray import tune
from ray.tune.search import Searcher

from hardneg.experiments.data.views import quiet
from hardneg.experiments.job import Job
from hardneg.experiments.report.run import conclude
from hardneg.experiments.storage import Storage
from hardneg.experiments.training.loop import Trainer
from hardneg.experiments.training.runtime import Record, Runtime
from hardneg.miners import InputError
from hardneg.orchestration.cluster import Cluster
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.ray_train import RAYS_OWN, train_on_ray
from hardneg.orchestration.sizing import Workers


class Director(Protocol):
    def next(self) -> tuple[int, Job] | None:
        """The next trial's number and job, or None once there are no more."""

    def on_epoch(self, number: int, record: Record) -> None: ...

    def on_end(self, number: int, error: str) -> None: ...


def runs_inside(workers: Workers) -> bool:
    """One worker's loop runs in the trial itself, and so skips Ray Train's start-up."""
    return workers.count == 1


def run_trials(director: Director, workers: Workers, at_once: int, cluster: Cluster, storage: Storage) -> None:
    """`at_once` must fit the cluster. Tune does not count Ray Train's workers, so trials could deadlock."""
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_SIGINT_HANDLER="1", RAY_AIR_NEW_OUTPUT="0")
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    inside, (file_system, root) = runs_inside(workers), storage.root
    needs = {"CPU": workers.cpus, "GPU": workers.gpus} if inside else {"memory": 1_000_000}
    try:
        tune.run(
            _trial,
            name=uuid4().hex,
            search_alg=_Source(director, _Placement(workers, cluster, inside)),
            callbacks=[_Relay(director)],
            num_samples=-1,
            max_concurrent_trials=at_once,
            resources_per_trial=tune.PlacementGroupFactory([needs]),
            reuse_actors=True,
            storage_path=f"{root}/{RAYS_OWN}",
            storage_filesystem=file_system,
            raise_on_failed_trial=False,
            verbose=0,
        )
    except tune.TuneError as error:  # it wraps whatever the director raises
        raise error.__context__ or error from None
    finally:
        with suppress(InputError):  # it holds the URI's keys
            storage.delete(RAYS_OWN)


@dataclass(frozen=True)
class _Placement:
    workers: Workers
    cluster: Cluster
    inside: bool


@dataclass(frozen=True)
class _Order:
    """A trial's job without its data, which lies in the object store once for all trials."""

    number: int
    job: Job
    data: Any
    placement: _Placement


class _Source(Searcher):
    def __init__(self, director: Director, placement: _Placement) -> None:
        super().__init__(metric="news", mode="max")
        self.director, self.placement = director, placement
        self.stored: dict[int, tuple[Any, Any]] = {}

    def suggest(self, trial_id: str) -> Any:
        if (found := self.director.next()) is None:
            return Searcher.FINISHED
        number, job = found
        if id(job.data) not in self.stored:
            self.stored[id(job.data)] = job.data, ray.put(job.data)
        return {"order": _Order(number, replace(job, data=None), self.stored[id(job.data)][1], self.placement)}  # type: ignore[arg-type]

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Relay` has told the director."""


class _Relay(tune.Callback):
    def __init__(self, director: Director) -> None:
        self.director, self.ended = director, set[int]()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        number, (kind, content) = trial.config["order"].number, json.loads(result["news"])
        if kind == "epoch":
            self.director.on_epoch(number, content)
        else:
            self._end(number, content)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._end(trial.config["order"].number, "Its process was lost, perhaps for lack of memory.")

    def _end(self, number: int, error: str) -> None:
        if number not in self.ended:
            self.ended.add(number)
            self.director.on_end(number, error)


def _trial(config: dict[str, _Order]) -> None:
    def tell(kind: str, content: Any) -> None:
        tune.report({"news": json.dumps([kind, content])})  # returns once the director has heard

    def on_epoch(record: Record) -> None:
        tell("epoch", record)

    order, placement, error = config["order"], config["order"].placement, ""
    job = placement.workers.applied_to(replace(order.job, data=ray.get(order.data)))
    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
    with suppress(OSError):  # another node may not have it
        os.chdir(placement.cluster.folder)
    try:
        if placement.inside:
            torch.set_num_threads(placement.workers.cpus)
            result = Trainer(job, Runtime.in_process(job, on_epoch=on_epoch)).run()
        else:
            result = train_on_ray(job, placement.workers, placement.cluster, quiet, on_epoch)
        if result:
            conclude(job, result)
    except (InputError, WorkerError) as failure:
        error = str(failure)
    except Exception:
        error = traceback.format_exc()
    tell("end", error)
