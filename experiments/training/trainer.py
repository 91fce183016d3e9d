"""The one training loop. It names no mining method, and does not know who started it."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.evaluation import Evaluator, Metrics, measure
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.inference.loader import load_batches
from hardneg.experiments.runs import checkpoints
from hardneg.experiments.runs.checkpoints import Checkpoint
from hardneg.experiments.runs.state import EpochRecord, TrainerState, metrics_of
from hardneg.experiments.runs.tensor_files import Tensors
from hardneg.experiments.training.batches import Batch, BatchLoss, load_batch
from hardneg.experiments.training.checks import check_model
from hardneg.experiments.training.divergence import DivergenceCheck
from hardneg.experiments.training.job import TrainingJob
from hardneg.experiments.training.optimizer import Optimizer, learning_rate
from hardneg.experiments.training.randomness import Generators
from hardneg.experiments.training.running_epoch import RunningEpoch
from hardneg.experiments.training.runtime import Runtime
from hardneg.experiments.training.schedule import CheckpointSchedule
from hardneg.miners import Embeddings, InputError
from hardneg.miners.refresh.memory import EmbeddingMemory
from hardneg.miners.refresh.overfitting import EpochScores
from hardneg.miners.refresh.refresher import Refresher
from hardneg.miners.refresh.stopwatch import Stopwatch

logger = logging.getLogger(__name__)


class Trainer:
    """One worker's part in a job. Every worker runs the same code, and the first one writes the files.

    It starts from the run's newest checkpoint, if there is one.

    Args:
        job: The recipe, the data and the folder.
        runtime: The workers and their shared table.

    Raises:
        InputError: If the model does not fit the data, or the folder cannot be read.
    """

    def __init__(self, job: TrainingJob, runtime: Runtime) -> None:
        self.job = job
        self.recipe = job.recipe
        self.runtime = runtime
        self.workers = runtime.workers
        self.data = job.data.dataset.split("train")
        self.first_epoch = job.first_epoch()
        self.evaluator: Evaluator = self.recipe.build("evaluator")

        self.embedder = Embedder(self.recipe, self.workers)
        self.model = self.embedder.model
        self.model.objective.checks_input = False  # that would wait for the GPU in every step
        check_model(self.embedder, self.data)
        self.batch_loss = self.workers.synchronised(BatchLoss(self.embedder))
        self.optimizer = Optimizer(self.embedder, self.recipe.optimizer)
        self.generators = Generators(self.model.objective.generator, self.workers)
        self.divergence = DivergenceCheck(self.data)
        self.refresher = self._new_refresher()

        self.state = TrainerState(self.recipe.batch_size)
        self._generator_states: Tensors = {}
        self._resume()
        self.schedule = CheckpointSchedule(self.recipe.checkpoint_every, self.workers, self.state.step)

    def fit(
        self, should_stop: Callable[[], bool] | None = None, on_new_best: Callable[[EpochRecord], None] | None = None
    ) -> None:
        """Train to the end of the last epoch.

        Args:
            should_stop: Is asked before each epoch. Training ends early if the first worker's says True.
            on_new_best: Is called on every worker with the record of an epoch that is the best so far. What it adds
                to the record is saved with it.

        Raises:
            InputError: If training diverges or learns nothing, or a file cannot be read or written.
        """
        while self.state.epoch < self.recipe.epochs:
            if should_stop and self.workers.broadcast(should_stop()):
                return
            running = self.begin_epoch()
            batches = self._remaining_batches(running)
            while not running.is_finished:
                with running.stopwatch.timing("training"):
                    self.train_step(next(batches), running)
                if self.schedule.is_due(self.state.step) and not running.is_finished:
                    self.save_checkpoint(running)
            record = self.validate(running)
            if on_new_best and record["best_epoch"] == record["epoch"]:
                on_new_best(record)
            self.save_checkpoint()
            if self.workers.is_leader:
                self.runtime.on_epoch(record)

    def begin_epoch(self) -> RunningEpoch:
        """Refresh the negatives if that is due, and return the next epoch with its plan, or the one under way."""
        epoch = replace(self.first_epoch, number=self.state.epoch + 1, batch_size=self.state.batch_size)
        stopwatch = Stopwatch()
        self.workers.align_buffers(self.model)
        self.refresher.history = [_scores(record) for record in self.state.history]
        plan = self.refresher.plan(epoch, self._embed_training_rows, stopwatch)
        logger.info("Epoch %d has %d %s batches.", epoch.number, len(plan.batches), plan.stage)

        running = RunningEpoch(epoch, plan, stopwatch)
        self.generators.seed(epoch)
        if self.state.unfinished_epoch:
            running.load_state_dict(self.state.unfinished_epoch)
            self.generators.restore(self._generator_states)
        self.model.train()
        return running

    def train_step(self, batch: Batch, running: RunningEpoch) -> None:
        """Compute the loss of one batch, update the weights, and count the step."""
        rows = running.rows
        number = running.epoch.number
        loss, embeddings = self.batch_loss(batch)
        self.divergence.add(f"step {running.steps + 1} of epoch {number}", rows, loss.value, embeddings)

        span = running.share_of_run(running.steps), running.share_of_run(running.steps + 1)
        has_anchors = torch.as_tensor(loss.anchors > 0).to(loss.value.device)
        self.optimizer.step(loss.value, learning_rate(self.recipe.optimizer, *span), has_anchors)

        self.state.step += 1
        running.add(loss)
        running.examples.observe(rows, embeddings, batch.relations, self.embedder.metric)
        if self.refresher.memory:
            self.refresher.memory.update(rows, embeddings)
        self.runtime.progress(f"epoch {number} of {self.recipe.epochs}", running.steps, len(running.plan.batches))

    def validate(self, running: RunningEpoch) -> EpochRecord:
        """Score a finished epoch on validation data, add it to the history, and return its record."""
        with running.stopwatch.timing("training"):  # the GPU may still be busy with the last steps
            self.divergence.check()
            train = running.means()
        train |= {"lr": self.optimizer.rate, "steps": running.steps, "batch_size": running.epoch.batch_size}
        with running.stopwatch.timing("validation"):
            validation = self.evaluator.score(self.job.data.dataset, "val", self.embed).mean()

        state = self.state
        state.epoch = running.epoch.number
        state.examples = running.examples.added_to(state.examples, state.epoch, running.plan.stage)
        if self.recipe.growth:
            state.batch_size = self.recipe.growth.next(state.batch_size, train["active"])
        if self._is_best(validation):
            state.best_epoch = state.epoch
        groups = {"train": train, "val": validation, "mining": running.plan.metrics}
        groups["seconds"] = running.stopwatch.seconds
        record = {
            "epoch": state.epoch,
            "stage": running.plan.stage,
            "best_epoch": state.best_epoch,
            "warning": self.model.objective.diagnose(train),
            "metrics": {f"{group}/{name}": value for group in groups for name, value in groups[group].items()},
        }
        state.history.append(record)
        return record

    def save_checkpoint(self, unfinished: RunningEpoch | None = None) -> None:
        """Save the run, within the `unfinished` epoch or, without one, at an epoch's end. All workers must call it."""
        self.divergence.check()
        state = self.state
        memory = self.refresher.memory
        state.unfinished_epoch = unfinished.state_dict() if unfinished else None
        state.scaler = self.optimizer.scaler.state_dict()
        state.neighbours = self.refresher.neighbours
        state.refreshed = self.refresher.refreshed
        state.memory = memory.whole() if memory and state.epoch < self.recipe.epochs else None
        generators = self.generators.states() if unfinished else {}
        if self.workers.is_leader:
            checkpoints.save(
                self.job.run, Checkpoint(state, self.model.state_dict(), self.optimizer.tensors(), generators)
            )
        self.schedule.restart(state.step)

    def embed(self, rows: Dataset) -> Embeddings:
        """Return the embeddings of any rows under the current weights. All workers must call it."""
        return self.embedder.embed(rows, self.runtime.progress)

    def measure(self, *splits: str) -> dict[str, Any]:
        """Return the metrics of these held-out splits under the current weights, overall and by slice."""
        return measure(self.evaluator, self.job.data.dataset, self.job.data.slices, self.embed, splits)

    def _new_refresher(self) -> Refresher:
        planner = self.recipe.build("planner")
        memory = None
        if planner.memory is not None:
            memory = EmbeddingMemory(len(self.data), planner.memory, self.embedder.metric, self.workers)
        attempt = self.workers.broadcast(uuid4().hex)
        return Refresher(planner, self.runtime.table, self.workers, memory, attempt)

    def _resume(self) -> None:
        run = self.job.run
        if not run.started:
            raise InputError(f"A worker cannot see {run}. Give --out a path that all nodes share, or a URI.")
        checkpoint = checkpoints.latest(run)
        self.workers.barrier()  # no worker may save before all have read
        if checkpoint is None:
            return
        self.state = checkpoint.state
        self._generator_states = checkpoint.random
        checkpoints.load_weights(self.model, checkpoint.model, run)
        self.optimizer.restore(checkpoint.optimizer, self.state.scaler)
        self.refresher.restore(self.state.neighbours, self.state.refreshed)
        if self.refresher.memory and self.state.memory is not None:
            self.refresher.memory.restore(self.state.memory)

    def _remaining_batches(self, running: RunningEpoch) -> Iterator[Batch]:
        first = running.steps
        planned = running.plan.batches

        def load(ahead: int) -> Batch:
            step = first + ahead
            return load_batch(self.data, self.embedder.inputs, self.workers, running.epoch, step, planned[step])

        return load_batches(load, len(planned) - first, self.recipe.hardware, self.workers.device)

    def _embed_training_rows(self, rows: np.ndarray) -> Tensor:
        views = [self.embedder.embed_view(self.data, view, rows, self.runtime.progress) for view in self.data.views]
        return torch.stack(views, dim=1)

    def _is_best(self, validation: Metrics) -> bool:
        """The evaluator's first metric decides, and a tie goes to the later epoch."""
        name, score = next(iter(validation.items()))
        return all(score >= record["metrics"][f"val/{name}"] for record in self.state.history)


def _scores(record: EpochRecord) -> EpochScores:
    """MRR is steadier than recall, so it stands for validation where there is one."""
    validation = metrics_of(record, "val")
    train = metrics_of(record, "train")
    score = validation.get("mrr", next(iter(validation.values())))
    accuracy = train.get("accuracy", 1 - train.get("active", 1))  # a triplet that is not active was got right
    return EpochScores(score, accuracy)
