"""From a planned batch of rows to its loss."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Inputs, Seeds
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.training.randomness import AUGMENTATION, seeds
from hardneg.miners import Epoch
from hardneg.miners.distributed import WorkerGroup
from hardneg.models import Loss


class Batch(NamedTuple):
    """What one worker needs for one step.

    Attributes:
        queries: The encoder's input for this worker's share of the batch's B queries.
        references: The same for its share of the R references. None with one view, where they are the queries.
        relations: [B, R] the relations within the whole batch.
    """

    queries: Any
    references: Any
    relations: Tensor


def load_batch(data: Dataset, inputs: Inputs, workers: WorkerGroup, epoch: Epoch, step: int, rows: np.ndarray) -> Batch:
    """Read, augment and collate this worker's share of a batch.

    Args:
        data: The training rows.
        inputs: Reads, augments and collates the items.
        workers: Among whom the batch is shared.
        epoch: Has the relations, and seeds the augmentation.
        step: The batch's place in the epoch, from 0.
        rows: The whole batch's rows, as the planner chose them.
    """
    share = workers.share(len(rows))
    if share.stop == share.start:  # a worker without rows encodes one for its shape, and `BatchLoss` drops it
        share = slice(1)
    batch_seed, *row_seeds = seeds(epoch, AUGMENTATION, step, count=1 + len(rows))
    queries = data.queries.items(rows[share], inputs)
    references = None if data.references is None else data.references.items(rows[share], inputs)
    queries, references = inputs.augment(queries, references, Seeds(int(batch_seed), np.array(row_seeds[share])))
    return Batch(
        queries=inputs.collate(queries, "query"),
        references=None if references is None else inputs.collate(references, "reference"),
        relations=torch.from_numpy(epoch.relations.among(rows)),
    )


class BatchLoss(nn.Module):
    """Encodes this worker's share of a batch, gathers all the shares, and scores the whole batch.

    Args:
        embedder: Has the model, its precision and the workers.
    """

    def __init__(self, embedder: Embedder) -> None:
        super().__init__()
        self.model = embedder.model
        self.precision = embedder.precision
        self.workers = embedder.workers

    def forward(self, batch: Batch) -> tuple[Loss, list[Tensor]]:
        """Return the loss, and the whole batch's embeddings: the queries' and, with two views, the references'."""
        query_count, reference_count = batch.relations.shape
        queries = self._encode(batch.queries, "query", query_count)
        if batch.references is None:
            return self.model.objective(queries, None, batch.relations), [queries]
        references = self._encode(batch.references, "reference", reference_count)
        return self.model.objective(queries, references, batch.relations), [queries, references]

    def _encode(self, items: Any, side: str, total: int) -> Tensor:
        share = self.workers.share(total)
        own = self.model.encode(items, side, self.precision, self.workers.device)
        return self.workers.gather(own[: share.stop - share.start], total)
