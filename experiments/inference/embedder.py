"""Embeds a data set with a model, without gradients, on one worker or on several."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hardneg.experiments.config.recipe import Precision, Recipe
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Inputs
from hardneg.experiments.data.views import Progress, View, quiet
from hardneg.experiments.inference import precision
from hardneg.experiments.inference.loader import load_batches
from hardneg.experiments.inference.model import EmbeddingModel
from hardneg.miners import Embeddings, Metric
from hardneg.miners.distributed import WorkerGroup

BATCHES_AT_ONCE = 4  # without gradients, this many training batches fit in the same memory


class Embedder:
    """A recipe's model on one worker's device, with the inputs and the precision that go with it.

    Args:
        recipe: Names the inputs and the model.
        workers: This worker's place among all of them. Every one must build its embedder at the same time.

    Attributes:
        inputs: Turns rows into the encoder's batches.
        model: The weights.
        metric: How the embeddings are compared.
        precision: What the encoders compute in. It is never `auto`, and all workers have the same.
    """

    def __init__(self, recipe: Recipe, workers: WorkerGroup) -> None:
        self.recipe = recipe
        self.workers = workers
        self.inputs: Inputs = recipe.build("inputs")
        self.model = EmbeddingModel(recipe).to(workers.device)
        self.metric: Metric = self.model.objective.metric
        self.precision: Precision = recipe.hardware.precision
        if self.precision == "auto":
            self.precision = precision.shared_by(workers.gather_objects(precision.best_for(workers.device)))

    def move_to(self, workers: WorkerGroup) -> None:
        """Go on as one of other `workers`, on their device."""
        self.workers = workers
        self.model.to(workers.device)

    def embed(self, data: Dataset, progress: Progress = quiet) -> Embeddings:
        """Return every row's embeddings, on every worker. Each worker encodes its share, and all must call this."""
        self.workers.align_buffers(self.model)
        rows = np.arange(len(data))[self.workers.share(len(data))]
        views = [self.workers.gather(self.embed_view(data, view, rows, progress), len(data)) for view in data.views]
        return Embeddings(views[0], views[-1], self.metric)

    def embed_view(self, data: Dataset, view: View, rows: np.ndarray, progress: Progress = quiet) -> Tensor:
        """Return the [rows, ...] embeddings of some `rows` of one of the data's views.

        Args:
            data: Names the rows in messages.
            view: Its queries or its references. An empty cell gets zeros.
            rows: Which of them to embed. No other worker takes part.
            progress: Is told of each batch.
        """
        whole = None
        for places, vectors in self.embed_batches(data, view, rows, progress):
            if whole is None:
                whole = vectors.new_zeros(len(rows), *vectors.shape[1:])
            whole[torch.from_numpy(places).to(whole.device, non_blocking=True)] = vectors
        assert whole is not None
        return whole

    def embed_batches(
        self, data: Dataset, view: View, rows: np.ndarray, progress: Progress = quiet
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield batches of places in `rows`, each with its embeddings. Empty cells are left out.

        There is always one batch, if only to show the embeddings' shape.

        Args:
            data: Names the rows in messages.
            view: Its queries or its references.
            rows: Which of them to embed.
            progress: Is told of each batch.

        Raises:
            InputError: Naming the row, if an embedding holds NaN or infinity.
        """
        present = np.flatnonzero(view.present[rows])
        if not self.inputs.files:  # texts of like length need less padding
            lengths = np.array([len(text) for text in view.values[view.index[rows[present]]]], int)
            present = present[np.argsort(-lengths, kind="stable")]
        size = BATCHES_AT_ONCE * -(-self.recipe.batch_size // self.workers.size)
        batches = np.split(present, range(size, len(present), size))

        def load(step: int) -> Any:
            items = view.items(rows[batches[step]], self.inputs) if len(present) else view.any_item(self.inputs)
            return self.inputs.collate(items, view.side)

        self.model.eval()
        loaded = load_batches(load, len(batches), self.recipe.hardware, self.workers.device)
        sums = []
        for done, (places, batch) in enumerate(zip(batches, loaded, strict=True), 1):
            with torch.no_grad():
                vectors = self.model.encode(batch, view.side, self.precision, self.workers.device)[: len(places)]
            sums.append(vectors.flatten(1).sum(1))
            yield places, vectors
            progress(f"embedding the {view.side} column", done, len(batches))
        refuse_nan(torch.cat(sums), data, rows[present], view.side)  # once, since looking waits for the GPU


def refuse_nan(sums: Tensor, data: Dataset, rows: np.ndarray, side: str, when: str = "") -> None:
    """Raise `InputError`, naming the row, if an embedding is not finite.

    Args:
        sums: [B] the sum of each embedding's numbers.
        data: Names the rows.
        rows: [B] whose embeddings they are.
        side: `query` or `reference`.
        when: Words for the message, such as ` in step 3 of epoch 1`.
    """
    bad = ~sums.isfinite()
    if bad.any():
        raise data.manifest.error(
            rows[int(bad.nonzero()[0])],
            f"the embedding of its {side} holds NaN or infinity{when}. "
            "Check the encoder and this input, or lower optimizer.lr.",
        )
