"""A running mean of the embeddings that training itself computes, which spares a refresh its embedding pass."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hardneg.miners.distributed import WorkerGroup
from hardneg.miners.search import Metric

EmbedRows = Callable[[np.ndarray], Tensor]  # from some rows to their [rows, views, D] embeddings


class EmbeddingMemory:
    """Holds the running means of this worker's share of the rows.

    Args:
        size: The number of rows of all workers together.
        momentum: The old mean's weight in each update, from 0 up to 1.
        metric: Under the cosine, vectors get unit length before they are averaged.
        workers: Among whom the rows are shared.
    """

    def __init__(self, size: int, momentum: float, metric: Metric, workers: WorkerGroup) -> None:
        self.size = size
        self.momentum = momentum
        self.metric = metric
        self.workers = workers
        self.share = workers.share(size)
        self.vectors: Tensor | None = None  # [rows, views, D], and NaN for a row that no batch has held

    @torch.no_grad()
    def update(self, rows: np.ndarray, embeddings: list[Tensor]) -> None:
        """Take in a whole batch, without waiting for a GPU.

        Args:
            rows: [B] the batch's rows. A row that comes twice counts once.
            embeddings: For each view, their [B, D] embeddings.
        """
        rows, places = np.unique(rows, return_index=True)
        is_own = (rows >= self.share.start) & (rows < self.share.stop)
        device = embeddings[0].device
        in_batch = torch.from_numpy(places[is_own]).to(device, non_blocking=True)
        in_share = torch.from_numpy(rows[is_own] - self.share.start).to(device, non_blocking=True)
        new = self._comparable(torch.stack([view[in_batch] for view in embeddings], dim=1))
        if self.vectors is None:
            self.vectors = new.new_full((self.share.stop - self.share.start, *new.shape[1:]), torch.nan)
        self.vectors = self.vectors.to(device)
        old = self.vectors[in_share]
        self.vectors[in_share] = torch.where(old.isnan(), new, new.lerp(old, self.momentum))

    def completed(self, embed: EmbedRows) -> Tensor:
        """Return a copy of the share's [rows, views, D] means. Rows that have none yet are embedded now."""
        rows = np.arange(self.share.start, self.share.stop)
        if self.vectors is None:
            self.vectors = self._comparable(embed(rows))
        missing = np.flatnonzero(self.vectors[:, 0, 0].isnan().cpu().numpy())
        if len(missing):
            self.vectors[missing] = self._comparable(embed(rows[missing])).to(self.vectors.device)
        return self.vectors.clone()

    def whole(self) -> np.ndarray | None:
        """Return the [N, views, D] means of all workers' rows, for a checkpoint. Every worker must call it."""
        if self.vectors is None:
            return None
        return self.workers.gather(self.vectors.to(self.workers.device), self.size).cpu().numpy().copy()

    def restore(self, whole: np.ndarray) -> None:
        """Take this worker's share of what `whole` returned."""
        self.vectors = torch.tensor(whole[self.share], device=self.workers.device)

    def _comparable(self, vectors: Tensor) -> Tensor:
        return normalize(vectors, dim=-1) if self.metric == "cosine" else vectors
