"""The one training loop. It knows no method's name, and no launcher."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Seeds
from hardneg.experiments.evaluation import Evaluator, measure
from hardneg.experiments.job import Job
from hardneg.experiments.training import checkpoints
from hardneg.experiments.training.checkpoints import State
from hardneg.experiments.training.examples import Examples
from hardneg.experiments.training.feed import feed
from hardneg.experiments.training.model import Model, refuse_nan
from hardneg.experiments.training.optimizer import Optimizer, rate_at
from hardneg.experiments.training.runtime import Runtime
from hardneg.miners import Embeddings, Epoch, InputError, Planner

PHASES = ("embedding", "search", "packing", "training", "validation")


class Trainer:
    """One worker's part in a job. Every worker runs the same code, and the first one writes."""

    def __init__(self, job: Job, runtime: Runtime) -> None:
        self.job, self.recipe, self.runtime = job, job.recipe, runtime
        self.peers, self.table = runtime.peers, runtime.table
        self.data, self.val, self.relations = job.data.split("train"), job.data.split("val"), job.relations()
        self.planner: Planner = self.recipe.build("planner")
        self.evaluator: Evaluator = self.recipe.build("evaluator")
        self.model = Model(self.recipe, self.peers)
        self.synchronised = self.peers.synchronised(self.model)
        self.optimizer = Optimizer(self.model, self.recipe.optimizer)
        self.state = State(self.recipe.batch_size)
        self.attempt = self.peers.leaders(uuid4().hex)  # keeps an earlier attempt's rows out of the table
        self.version: Hashable = None
        self.seconds: dict[str, float] = {}

    def run(self) -> dict[str, Any]:
        """Train from the newest checkpoint to the end, and score the best weights."""
        self.restore()
        for number in range(self.state.epoch + 1, self.recipe.epochs + 1):
            epoch = Epoch(number, self.state.batch_size, self.relations, self.recipe.seed)
            self.seconds = dict.fromkeys(PHASES, 0.0)
            if self.planner.refreshes(number):
                self.refresh(epoch)
            with self.timed("packing"):
                batches = self.table.plan(number, epoch.batch_size, self.version)
            with self.timed("training"):
                statistics = self.train(epoch, batches)
            with self.timed("validation"):
                metrics = self.evaluator.score(self.val, self.embed).mean()
            self.save(number, statistics, metrics)
        return self.conclude()

    def restore(self) -> None:
        if found := checkpoints.latest(self.job.run):
            self.state, weights, moments = found
            checkpoints.load_weights(self.model, weights, self.job.run)
            self.optimizer.restore(moments, self.state.scaler)
        if self.state.neighbours is not None:
            self.version = self.attempt, self.state.epoch
            share = self.peers.share(len(self.data))
            self.table.write_neighbours(self.version, share.start, self.state.neighbours[share])
        self.peers.wait()

    def refresh(self, epoch: Epoch) -> None:
        """Embed a share of the rows into the table, then search the whole table for that share."""
        self.version, share = (self.attempt, epoch.number), self.peers.share(len(self.data))
        with self.timed("embedding"):
            vectors = torch.stack(self.model.embed_share(self.data, self.runtime.progress), dim=1)
            self.table.write_embeddings(self.version, share.start, vectors.cpu().numpy())
            self.peers.wait()
        with self.timed("search"):
            whole = self.table.embeddings(self.version)
            # A copy, on this worker's device: the original lies in memory that the workers share.
            references = torch.tensor(whole[:, -1], device=self.peers.device)
            table = Embeddings(whole[:, 0], references, self.model.objective.metric)
            lists = self.planner.search(epoch, table, np.arange(share.start, share.stop))
            self.table.write_neighbours(self.version, share.start, lists)
            self.peers.wait()
            self.state.neighbours = self.table.neighbours(self.version)

    def train(self, epoch: Epoch, batches: list[np.ndarray]) -> dict[str, float]:
        """One step for each batch. Returns the objective's statistics, averaged over the epoch's anchors."""
        sums: dict[str, Any] = defaultdict(float)
        examples = Examples(len(self.data), self.state.neighbours)
        loaded = feed(
            lambda step: self.load(epoch, step, batches[step]),
            len(batches),
            self.recipe.hardware,
            self.peers.device,
        )
        self.model.train()
        torch.manual_seed(int(np.random.default_rng([epoch.seed, epoch.number, 1, self.peers.rank]).integers(2**63)))
        for step, (rows, (queries, references, relations)) in enumerate(zip(batches, loaded, strict=True)):
            loss, *embeddings = self.synchronised(queries, references, relations)
            if not loss.value.isfinite():
                raise self.diverged(f" in step {step + 1} of epoch {epoch.number}", rows, embeddings)
            span = ((epoch.number - 1 + at / len(batches)) / self.recipe.epochs for at in (step, step + 1))
            self.optimizer.step(loss.value, rate := rate_at(self.recipe.optimizer, *span))

            sums["anchors"] += loss.anchors
            for name, value in ({"loss": loss.value.detach()} | loss.statistics).items():
                sums[name] += value * loss.anchors
            views = [part for part in embeddings if part is not None]
            examples.see(rows, views[0], views[-1], relations, self.model.objective.metric)
            self.runtime.progress(f"epoch {epoch.number} of {self.recipe.epochs}", step + 1, len(batches))

        if not (anchors := float(sums.pop("anchors", 0))):
            raise InputError(
                f"No batch of epoch {epoch.number} held a row with both a positive and a negative. "
                "Check the labels, the positions and the radii."
            )
        self.state.examples = examples.added_to(self.state.examples, epoch.number, self.planner.stage(epoch.number))
        means = {name: float(total) / anchors for name, total in sums.items()}
        return means | {"lr": rate, "steps": len(batches), "batch_size": epoch.batch_size}

    def load(self, epoch: Epoch, step: int, rows: np.ndarray) -> tuple[Any, Any, Tensor]:
        """This worker's share of a batch's inputs, and the whole batch's relations."""
        inputs, share = self.model.inputs, self.peers.share(len(rows))
        share = share if share.stop > share.start else slice(1)  # encoded for its shape, and then dropped
        seeds = np.random.default_rng([epoch.seed, epoch.number, 2, step]).integers(2**63, size=1 + len(rows))
        items = [
            None if view is None else view.items(rows[share], inputs)
            for view in (self.data.queries, self.data.references)
        ]
        queries, references = inputs.augment(items[0], items[1], Seeds(int(seeds[0]), seeds[1:][share]))
        references = None if references is None else inputs.collate(references, "reference")
        return inputs.collate(queries, "query"), references, torch.from_numpy(self.relations.among(rows))

    def diverged(self, when: str, rows: np.ndarray, embeddings: list[Tensor]) -> InputError:
        for view, vectors in zip(self.data.views, embeddings, strict=False):
            refuse_nan(vectors, self.data, rows, view.side, when)
        ids = ", ".join(self.data.manifest.id(row) for row in rows[:5])
        return InputError(f"The loss is not finite{when}, whose batch begins with rows {ids}. Lower optimizer.lr.")

    def save(self, epoch: int, statistics: dict[str, float], metrics: dict[str, float]) -> None:
        state, primary = self.state, self.evaluator.primary
        if all(metrics[primary] >= record["metrics"][f"val/{primary}"] for record in state.history):
            state.best_epoch = epoch
        groups = {"train": statistics, "val": metrics, "seconds": self.seconds}
        record = {"epoch": epoch, "stage": self.planner.stage(epoch), "best_epoch": state.best_epoch}
        record["metrics"] = {f"{group}/{name}": v for group, values in groups.items() for name, v in values.items()}
        state.history.append(record)
        state.epoch, state.scaler = epoch, self.optimizer.scaler.state_dict()
        if self.peers.leads:
            checkpoints.save(self.job.run, state, self.model, self.optimizer.tensors())
            self.runtime.on_epoch(record)

    def conclude(self) -> dict[str, Any]:
        """The only time that test data is scored."""
        if self.peers.leads:
            checkpoints.publish_best(self.job.run, self.state.best_epoch)
        self.peers.wait()
        checkpoints.load_weights(self.model, checkpoints.best_weights(self.job.run), self.job.run)
        result = measure(self.evaluator, self.job.data, self.job.slices, self.embed)
        return {"best_epoch": self.state.best_epoch, "data_hash": self.job.digest} | result

    def embed(self, data: Dataset) -> Embeddings:
        return self.model.embed(data, self.runtime.progress)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start
