"""A running mean of the embeddings that training itself computes, which spares a refresh its embedding pass."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import Progress
from hardneg.experiments.training.model import Model


class Memory:
    """Holds this worker's share of the rows, as [rows, views, dimensions]. NaN marks a row that no batch has held."""

    def __init__(self, model: Model, data: Dataset, keep: float, stored: np.ndarray | None) -> None:
        """`keep` is the old mean's weight, and `stored` is a checkpoint's memory of all rows."""
        self.model, self.data, self.keep, self.share = model, data, keep, model.peers.share(len(data))
        self.vectors = None if stored is None else torch.tensor(stored[self.share], device=model.peers.device)

    @torch.no_grad()
    def see(self, rows: np.ndarray, embeddings: list[Tensor]) -> None:
        """Takes a whole batch, and never waits for a GPU."""
        rows, places = np.unique(rows, return_index=True)
        own = (rows >= self.share.start) & (rows < self.share.stop)
        places, rows = torch.from_numpy(np.stack([places, rows - self.share.start])[:, own]).to(
            embeddings[0].device, non_blocking=True
        )
        new = self._comparable(torch.stack(embeddings, dim=1)[places])
        if self.vectors is None:
            self.vectors = new.new_full((self.share.stop - self.share.start, *new.shape[1:]), torch.nan)
        old = self.vectors[rows]
        self.vectors[rows] = torch.where(old.isnan(), new, new.lerp(old, self.keep))

    def completed(self, progress: Progress) -> Tensor:
        """The share, with fresh embeddings for the rows that it lacks."""
        model, views = self.model, self.data.views
        if self.vectors is None:
            self.vectors = self._comparable(torch.stack(model.embed_share(self.data, progress), dim=1))
        model.peers.align_buffers(model)
        missing = np.flatnonzero(self.vectors[:, 0, 0].isnan().cpu().numpy())
        for number, view in enumerate(views if len(missing) else ()):
            for at, vectors in model.embed_rows(self.data, view, self.share.start + missing, progress):
                self.vectors[missing[at], number] = self._comparable(vectors)
        return self.vectors

    def whole(self) -> np.ndarray | None:
        """Every worker's share, for a checkpoint."""
        return None if self.vectors is None else self.model.peers.gather(self.vectors, len(self.data)).cpu().numpy()

    def _comparable(self, vectors: Tensor) -> Tensor:
        return normalize(vectors, dim=-1) if self.model.objective.metric == "cosine" else vectors
