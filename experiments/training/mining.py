"""A worker's side of a refresh."""

from collections.abc import Hashable
from dataclasses import replace
from uuid import uuid4

import numpy as np
import torch

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.training.checkpoints import State
from hardneg.experiments.training.memory import Memory
from hardneg.experiments.training.model import Model
from hardneg.experiments.training.runtime import Runtime
from hardneg.experiments.training.stopwatch import Stopwatch
from hardneg.miners import DSS, Embeddings, Epoch, Graph, Planner, Random
from hardneg.miners.search.approximate import SAMPLE, recall


class Mining:
    """Keeps the table's neighbours current, and fetches each epoch's plan."""

    def __init__(self, planner: Planner, runtime: Runtime, model: Model, data: Dataset, state: State) -> None:
        self.model, self.data, neighbours = model, data, state.neighbours
        self.memory = None if planner.memory is None else Memory(model, data, planner.memory, state.memory)
        self.planner, self.runtime, self.table, self.peers = planner, runtime, runtime.table, runtime.peers
        self.attempt = self.peers.leaders(uuid4().hex)  # keeps an earlier attempt's rows out of the table
        self.version: Hashable = None
        self.given_up = False
        self.measured: dict[int, dict[str, float]] = {}  # by the epoch of the refresh
        if neighbours is not None:
            self.version = self.attempt, 0
            if self.peers.leads:
                self.table.write_neighbours(self.version, neighbours)
        self.peers.wait()

    def refresh(self, epoch: Epoch, watch: Stopwatch) -> np.ndarray:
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
            whole = self.table.embeddings(self.version)
            # A copy, on this worker's device: the original lies in memory that the workers share.
            references = torch.tensor(whole[:, -1], device=self.peers.device)
            table = Embeddings(whole[:, 0], references, self.model.objective.metric)
            lists = self.planner.search(epoch, table, np.arange(share.start, share.stop))
            if isinstance(self.planner, DSS | Graph) and self.planner.index != "exact" and self.peers.leads:
                sample = np.sort(epoch.rng().permutation(len(lists))[:SAMPLE])
                exact = replace(self.planner, index="exact").search(epoch, table, share.start + sample)
                self.measured[epoch.number] = {"recall": recall(lists[sample], exact)}
            self.table.write_lists(self.version, share.start, lists)
            self.peers.wait()
        with watch.timing("packing"):
            return self.table.settle(epoch.number, epoch.batch_size, self.version)

    def give_up(self) -> None:
        self.planner, self.memory, self.given_up = Random(), None, True

    def plan(self, epoch: Epoch, watch: Stopwatch) -> list[np.ndarray]:
        with watch.timing("packing"):
            if self.given_up:
                return self.planner.plan(epoch)
            return self.table.plan(epoch.number, epoch.batch_size, self.version)
