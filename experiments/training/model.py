"""A recipe's encoders and objective, on one worker."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Inputs
from hardneg.experiments.data.views import Progress, View, quiet
from hardneg.experiments.recipe import Hardware, Recipe
from hardneg.experiments.training import precision
from hardneg.experiments.training.feed import feed
from hardneg.miners import Embeddings, InputError
from hardneg.miners.peers import Peers
from hardneg.models import Loss, Objective
from hardneg.models.towers import Towers

CPU = Peers(torch.device("cpu"))


class Model(nn.Module):
    """The objective is inside, so that its own parameters stay in step across workers too."""

    def __init__(self, recipe: Recipe, peers: Peers = CPU) -> None:
        super().__init__()
        torch.manual_seed(recipe.seed)
        self.recipe, self.peers = recipe, peers
        self.inputs: Inputs = recipe.build("inputs")
        self.towers = Towers(partial(recipe.build, "encoder"), recipe.shared_encoder)
        self.objective: Objective = recipe.build("objective")
        self.objective.checks_input = False  # the loop checks, without waiting for the GPU in each step
        self.precision = recipe.hardware.precision
        if self.precision == "auto":
            self.precision = precision.shared_by(peers.everyones(precision.best_for(peers.device)))
        self.to(peers.device)

    def forward(self, queries: Any, references: Any, relations: Tensor) -> tuple[Loss, list[Tensor]]:
        """Encode this worker's share of a batch, and score the whole batch. Also returns its embeddings."""
        share = self.peers.share(len(relations))
        whole = [
            self.peers.gather(part[: share.stop - share.start], len(relations))
            for part in self._encode(queries, references)
            if part is not None
        ]
        return self.objective(whole[0], None if references is None else whole[1], relations), whole

    def embed(self, data: Dataset, progress: Progress = quiet) -> Embeddings:
        """Every row's embeddings, on every worker. Each worker encodes its share."""
        views = [self.peers.gather(share, len(data)) for share in self.embed_share(data, progress)]
        return Embeddings(views[0], views[-1], self.objective.metric)

    def embed_share(self, data: Dataset, progress: Progress = quiet) -> list[Tensor]:
        """For each view, the embeddings of this worker's share of the rows. An empty cell gets zeros."""
        self.peers.align_buffers(self)
        rows, shares = np.arange(len(data))[self.peers.share(len(data))], []
        for view in data.views:
            share = None
            for at, vectors in self.embed_rows(data, view, rows, progress):
                share = vectors.new_zeros(len(rows), *vectors.shape[1:]) if share is None else share
                share[torch.from_numpy(at).to(share.device, non_blocking=True)] = vectors
            assert share is not None
            shares.append(share)
        return shares

    def embed_rows(
        self, data: Dataset, view: View, rows: np.ndarray, progress: Progress = quiet
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Batches of positions in `rows`, with their embeddings. There is always one, if only for its shape."""
        present = np.flatnonzero(view.present[rows])
        if not self.inputs.files:  # texts of like length need less padding
            present = present[
                np.argsort([-len(text) for text in view.values[view.index[rows[present]]]], kind="stable")
            ]
        size = 4 * -(-self.recipe.batch_size // self.peers.count)
        batches = np.split(present, range(size, len(present), size))

        def load(step: int) -> Any:
            items = view.items(rows[batches[step]], self.inputs) if len(present) else view.any_item(self.inputs)
            return self.inputs.collate(items, view.side)

        self.eval()
        loaded, sums = feed(load, len(batches), self.recipe.hardware, self.peers.device), []
        for step, (at, inputs) in enumerate(zip(batches, loaded, strict=True)):
            with torch.no_grad():
                pair = self._encode(inputs, None) if view.side == "query" else self._encode(None, inputs)
            vectors = next(part for part in pair if part is not None)[: len(at)]
            sums.append(vectors.flatten(1).sum(1, keepdim=True))
            yield at, vectors
            progress(f"embedding the {view.side} column", step + 1, len(batches))
        refuse_nan(torch.cat(sums), data, rows[present], view.side)  # once, since looking waits for the GPU

    def try_on(self, data: Dataset) -> None:
        """Encode a few rows: an encoder that does not fit its inputs is refused, and lazy layers take shape."""
        name, few = self.recipe.encoder["use"], data[np.arange(min(2, len(data)))]
        if not any(parameter.requires_grad for parameter in self.towers.parameters()):
            raise InputError(f"The encoder {name} has no parameters to train.")
        if odd := [key for key, value in self.state_dict().items() if not isinstance(value, Tensor)]:
            raise InputError(f"A checkpoint holds tensors only, but {odd[0]} of the encoder {name} is none.")
        shapes = [tuple(self._try_view(view, name).shape) for view in few.views]
        axes = [4 if self.objective.takes_maps else 2, 2]
        if [(len(s), s[:1], s[-1:]) for s in shapes] != [(n, (len(few),), shapes[0][-1:]) for n in axes[: len(shapes)]]:
            wanted = "an [H, W, D] map per query and a vector per reference" if axes[0] == 4 else "one vector per item"
            got = " and ".join(map(str, shapes))
            raise InputError(f"The encoder {name} must give {wanted}, but {len(few)} items gave {got}.")
        self.embed_share(few)

    def _try_view(self, view: View, name: str) -> Tensor:
        items = view.items(slice(None), self.inputs)
        (inputs,) = feed(
            lambda _: self.inputs.collate(items, view.side), 1, Hardware(loader_workers=0), self.peers.device
        )
        try:
            with torch.no_grad():
                pair = self.eval().towers(*((inputs, None) if view.side == "query" else (None, inputs)))
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            given = tuple(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__
            raise InputError(f"The encoder {name} fails on {view.side} inputs of {given}: {error}") from error
        output = pair[view.side == "reference"]
        if not isinstance(output, Tensor):
            raise InputError(f"The encoder {name} must return a tensor, not {type(output).__name__}.")
        return output

    def _encode(self, queries: Any, references: Any) -> list[Tensor | None]:
        dtype = precision.AUTOCAST.get(self.precision)
        with torch.autocast(self.peers.device.type, dtype, enabled=dtype is not None):
            return [None if part is None else part.float() for part in self.towers(queries, references)]


def refuse_nan(vectors: Tensor, data: Dataset, rows: np.ndarray, side: str, when: str = "") -> None:
    bad = ~vectors.isfinite().flatten(1).all(dim=1)
    if bad.any():
        raise data.manifest.error(
            rows[int(bad.nonzero()[0])],
            f"the embedding of its {side} holds NaN or infinity{when}. "
            "Check the encoder and this input, or lower optimizer.lr.",
        )
