"""The one training loop. It knows no method's name, and no launcher."""

from dataclasses import replace
from functools import partial
from typing import Any

from hardneg.experiments.evaluation import Evaluator, Metrics, measure
from hardneg.experiments.job import Job
from hardneg.experiments.training import checkpoints
from hardneg.experiments.training.checkpoints import State
from hardneg.experiments.training.examples import Examples
from hardneg.experiments.training.mining import Mining
from hardneg.experiments.training.model import Model
from hardneg.experiments.training.optimizer import Optimizer
from hardneg.experiments.training.runtime import Record, Runtime
from hardneg.experiments.training.steps import Steps
from hardneg.experiments.training.stopwatch import Stopwatch
from hardneg.miners import InputError, Planner


class Trainer:
    """One worker's part in a job. Every worker runs the same code, and the first one writes."""

    def __init__(self, job: Job, runtime: Runtime) -> None:
        self.job, self.recipe, self.runtime, self.peers = job, job.recipe, runtime, runtime.peers
        self.planner: Planner = self.recipe.build("planner")
        self.evaluator: Evaluator = self.recipe.build("evaluator")
        self.model, data = Model(self.recipe, self.peers), job.data.split("train")
        self.model.try_on(data)
        synchronised = self.peers.synchronised(self.model)
        self.optimizer = Optimizer(self.model, self.recipe.optimizer)
        self.steps = Steps(self.model, synchronised, self.optimizer, data, runtime.progress)
        self.embed = partial(self.model.embed, progress=runtime.progress)

    def run(self) -> dict[str, Any]:
        """Train from the newest checkpoint to the end, and score the best weights. A sweep's trial has no result."""
        state, first = self.restore(), self.job.first_epoch()
        mining = Mining(self.planner, self.runtime, self.model, self.steps.data, state)
        for number in range(state.epoch + 1, self.recipe.epochs + 1):
            if self.job.purpose == "sweep" and self.peers.leaders(self.job.run.stopped):
                break
            epoch, watch = replace(first, number=number, batch_size=state.batch_size), Stopwatch()
            plan = mining.plan(epoch, watch)
            examples = Examples(len(epoch.relations), plan.neighbours)
            with watch.timing("training"):
                statistics = self.steps.take(epoch, plan.batches, examples, mining.memory)
            with watch.timing("validation"):
                metrics = self.evaluator.score(self.job.data, "val", self.embed).mean()

            state.epoch, state.examples = number, examples.added_to(state.examples, number, plan.stage)
            if self.recipe.growth:
                state.batch_size = self.recipe.growth.next(state.batch_size, statistics["active"])
            state.memory = mining.memory.whole() if mining.memory and number < self.recipe.epochs else None
            self.save(state, plan.stage, train=statistics, val=metrics, mining=plan.metrics, seconds=watch.seconds)
        return {} if self.job.purpose == "sweep" else self.conclude(state)

    def restore(self) -> State:
        if not self.job.run.started:
            raise InputError(f"A worker cannot see {self.job.run}. Give --out a path that all nodes share, or a URI.")
        if not (found := checkpoints.latest(self.job.run)):
            return State(self.recipe.batch_size)
        state, weights, moments = found
        checkpoints.load_weights(self.model, weights, self.job.run)
        self.optimizer.restore(moments, state.scaler)
        return state

    def save(self, state: State, stage: str, **groups: Metrics) -> None:
        primary, score = next(iter(groups["val"].items()))
        if all(score >= record["metrics"][f"val/{primary}"] for record in state.history):
            state.best_epoch = state.epoch
        record: Record = {
            "epoch": state.epoch,
            "stage": stage,
            "best_epoch": state.best_epoch,
            "warning": self.model.objective.diagnose(groups["train"]),
            "metrics": {f"{group}/{name}": value for group in groups for name, value in groups[group].items()},
        }
        if self.job.purpose == "compare" and state.best_epoch == state.epoch:  # recorded, but never chosen by
            record["test"] = measure(self.evaluator, self.job.data, self.job.slices, self.embed, ["test"])
        state.history.append(record)
        state.scaler = self.optimizer.scaler.state_dict()
        if self.peers.leads:
            checkpoints.save(self.job.run, state, self.model, self.optimizer.tensors())
            self.runtime.on_epoch(record)

    def conclude(self, state: State) -> dict[str, Any]:
        """`figures` is for the report, and the rest is the result."""
        if self.peers.leads:
            checkpoints.publish_best(self.job.run, state.best_epoch)
        self.peers.wait()
        checkpoints.load_weights(self.model, checkpoints.best_weights(self.job.run), self.job.run)
        result = measure(self.evaluator, self.job.data, self.job.slices, self.embed)
        figures = self.evaluator.illustrate(self.job.data.split("test"), self.model.inputs, self.embed)
        return {"best_epoch": state.best_epoch, "data_hash": self.job.digest, "figures": figures} | result
