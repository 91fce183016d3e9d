"""A worker's side of a refresh."""

from collections.abc import Hashable
from uuid import uuid4

import numpy as np
import torch

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.training.model import Model
from hardneg.experiments.training.runtime import Runtime
from hardneg.experiments.training.stopwatch import Stopwatch
from hardneg.miners import Embeddings, Epoch, Planner


class Mining:
    """Keeps the table's neighbours current, and fetches each epoch's plan."""

    def __init__(self, planner: Planner, runtime: Runtime, neighbours: np.ndarray | None) -> None:
        """`neighbours` are a checkpoint's."""
        self.planner, self.runtime, self.table, self.peers = planner, runtime, runtime.table, runtime.peers
        self.attempt = self.peers.leaders(uuid4().hex)  # keeps an earlier attempt's rows out of the table
        self.version: Hashable = None
        if neighbours is not None:
            self.version = self.attempt, 0
            if self.peers.leads:
                self.table.write_neighbours(self.version, neighbours)
        self.peers.wait()

    def refresh(self, epoch: Epoch, model: Model, data: Dataset, watch: Stopwatch) -> np.ndarray:
        """Embed a share of the rows into the table, then search the whole table for that share."""
        self.version, share = (self.attempt, epoch.number), self.peers.share(len(data))
        with watch.timing("embedding"):
            vectors = torch.stack(model.embed_share(data, self.runtime.progress), dim=1)
            self.table.write_embeddings(self.version, share.start, vectors.cpu().numpy())
            self.peers.wait()
        with watch.timing("search"):
            whole = self.table.embeddings(self.version)
            # A copy, on this worker's device: the original lies in memory that the workers share.
            references = torch.tensor(whole[:, -1], device=self.peers.device)
            table = Embeddings(whole[:, 0], references, model.objective.metric)
            lists = self.planner.search(epoch, table, np.arange(share.start, share.stop))
            self.table.write_lists(self.version, share.start, lists)
            self.peers.wait()
        with watch.timing("packing"):
            return self.table.settle(epoch.number, epoch.batch_size, self.version)

    def plan(self, epoch: Epoch, watch: Stopwatch) -> list[np.ndarray]:
        with watch.timing("packing"):
            return self.table.plan(epoch.number, epoch.batch_size, self.version)
