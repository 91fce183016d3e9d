"""A worker's side of a refresh."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from uuid import uuid4

import numpy as np
import torch

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.training.checkpoints import State
from hardneg.experiments.training.memory import Memory
from hardneg.experiments.training.model import Model
from hardneg.experiments.training.runtime import Runtime
from hardneg.experiments.training.stopwatch import Stopwatch
from hardneg.miners import Embeddings, Epoch, Planner, Random


@dataclass(frozen=True)
class Plan:
    """An epoch's batches, a word for how they were made, and the neighbour lists that they draw on."""

    batches: list[np.ndarray]
    stage: str
    neighbours: np.ndarray | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Mining:
    """Keeps the neighbours current, in the table and in `state`, and fetches each epoch's plan."""

    def __init__(self, planner: Planner, runtime: Runtime, model: Model, data: Dataset, state: State) -> None:
        self.model, self.data, self.state = model, data, state
        self.memory = None if planner.memory is None else Memory(model, data, planner.memory, state.memory)
        self.planner, self.runtime, self.table, self.peers = planner, runtime, runtime.table, runtime.peers
        self.attempt = self.peers.leaders(uuid4().hex)  # keeps an earlier attempt's rows out of the table
        self.version: Hashable = None
        if state.neighbours is not None:
            self.version = self.attempt, 0
            if self.peers.leads:
                self.table.write_neighbours(self.version, state.neighbours)
        self.peers.wait()

    def plan(self, epoch: Epoch, watch: Stopwatch) -> Plan:
        """After a refresh, if one is due."""
        state, history = self.state, [record["metrics"] for record in self.state.history]
        if self.peers.leaders(self.planner.gives_up(epoch, history)):  # GPUs may round the metrics differently
            self.memory, state.neighbours, state.mined_after = None, None, {}
            with watch.timing("packing"):
                return Plan(Random().plan(epoch), "random")
        metrics: dict[str, float] = {}
        if self.planner.refreshes(epoch.number):
            state.neighbours, metrics = self._refresh(epoch, watch)
            state.mined_after = {"epoch": state.epoch, "step": sum(past["train/steps"] for past in history)}
        with watch.timing("packing"):
            batches = self.table.plan(epoch.number, epoch.batch_size, self.version)
        if state.neighbours is None:
            return Plan(batches, self.planner.stage(epoch.number))
        mined = self.planner.in_use(epoch.number, state.neighbours)
        metrics["rows_without_negatives"] = int((mined[:, 0] < 0).sum())
        return Plan(batches, self.planner.stage(epoch.number), mined, metrics)

    def _refresh(self, epoch: Epoch, watch: Stopwatch) -> tuple[np.ndarray, dict[str, float]]:
        """Embed a share of the rows into the table, then search the whole table for that share."""
        self.version, share = (self.attempt, epoch.number), self.peers.share(len(self.data))
        with watch.timing("embedding"):
            if self.memory:
                vectors = self.memory.completed(self.runtime.progress).clone()
            else:
                vectors = torch.stack(self.model.embed_share(self.data, self.runtime.progress), dim=1)
            self.table.write_embeddings(self.version, share.start, vectors.cpu().numpy())
            self.peers.wait()
        with watch.timing("search"):
            whole, rows = self.table.embeddings(self.version), np.arange(share.start, share.stop)
            # A copy, on this worker's device: the original lies in memory that the workers share.
            references = torch.tensor(whole[:, -1], device=self.peers.device)
            table = Embeddings(whole[:, 0], references, self.model.objective.metric)
            lists = self.planner.search(epoch, table, rows)
            metrics = self.planner.measure(epoch, table, rows, lists) if self.peers.leads else {}
            self.table.write_lists(self.version, share.start, lists)
            self.peers.wait()
        with watch.timing("packing"):
            return self.table.settle(epoch.number, epoch.batch_size, self.version), metrics
