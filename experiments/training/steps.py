"""One epoch's steps."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Seeds
from hardneg.experiments.data.views import Progress
from hardneg.experiments.training.examples import Examples
from hardneg.experiments.training.feed import feed
from hardneg.experiments.training.memory import Memory
from hardneg.experiments.training.model import Model, refuse_nan
from hardneg.experiments.training.optimizer import Optimizer, rate_at
from hardneg.miners import Epoch, InputError

DROPOUT, AUGMENTATION, MINING = 1, 2, 3  # an epoch's streams of random numbers
CHECK_EVERY = 32  # steps. Looking at a number waits for the GPU


@dataclass(frozen=True)
class Steps:
    model: Model
    synchronised: nn.Module
    optimizer: Optimizer
    data: Dataset
    progress: Progress

    def take(
        self, epoch: Epoch, batches: list[np.ndarray], examples: Examples, memory: Memory | None
    ) -> dict[str, float]:
        """One step for each batch. Returns the objective's statistics, averaged over the epoch's anchors."""
        model, recipe = self.model.train(), self.model.recipe
        unchecked: dict[int, Tensor] = {}
        sums: dict[str, Any] = defaultdict(float)
        loaded = feed(partial(self._load, epoch, batches), len(batches), recipe.hardware, model.peers.device)
        torch.manual_seed(int(_seeds(epoch, DROPOUT, model.peers.rank)[0]))
        model.objective.generator.manual_seed(int(_seeds(epoch, MINING)[0]))
        for step, (rows, (queries, references, relations)) in enumerate(zip(batches, loaded, strict=True)):
            loss, embeddings = self.synchronised(queries, references, relations)
            unchecked[step] = torch.cat(
                [loss.value.detach()[None], *(v.detach().flatten(1).sum(1) for v in embeddings)]
            )
            if len(unchecked) == CHECK_EVERY or step == len(batches) - 1:
                self._refuse_divergence(epoch, batches, unchecked)
            span = ((epoch.number - 1 + at / len(batches)) / recipe.epochs for at in (step, step + 1))
            self.optimizer.step(
                loss.value,
                rate := rate_at(recipe.optimizer, *span),
                teaches=torch.as_tensor(loss.anchors > 0).to(loss.value.device),
            )

            sums["anchors"] += loss.anchors
            for name, value in ({"loss": loss.value} | loss.statistics).items():
                sums[name] += value.detach() * loss.anchors
            examples.see(rows, embeddings[0], embeddings[-1], relations, model.objective.metric)
            if memory:
                memory.see(rows, embeddings)
            self.progress(f"epoch {epoch.number} of {recipe.epochs}", step + 1, len(batches))

        if not (anchors := float(sums.pop("anchors", 0))):
            raise InputError(
                f"No batch of epoch {epoch.number} held a row with both a positive and a negative. "
                "Check the labels, the positions, the radii and the verdicts."
            )
        means = {name: float(total) / anchors for name, total in sums.items()}
        return means | {"lr": rate, "steps": len(batches), "batch_size": epoch.batch_size}

    def _load(self, epoch: Epoch, batches: list[np.ndarray], step: int) -> tuple[Any, Any, Tensor]:
        """This worker's share of a batch's inputs, and the whole batch's relations."""
        inputs, rows = self.model.inputs, batches[step]
        share, seeds = self.model.peers.share(len(rows)), _seeds(epoch, AUGMENTATION, step, count=1 + len(rows))
        share = share if share.stop > share.start else slice(1)  # encoded for its shape, and then dropped
        items = [*(view.items(rows[share], inputs) for view in self.data.views), None]
        queries, references = inputs.augment(items[0], items[1], Seeds(int(seeds[0]), seeds[1:][share]))
        references = None if references is None else inputs.collate(references, "reference")
        return inputs.collate(queries, "query"), references, torch.from_numpy(epoch.relations.among(rows))

    def _refuse_divergence(self, epoch: Epoch, batches: list[np.ndarray], unchecked: dict[int, Tensor]) -> None:
        """`unchecked` has each step's loss, and then a sum for each embedding. It is emptied."""
        for step, numbers in () if torch.cat(list(unchecked.values())).isfinite().all() else unchecked.items():
            rows, when = batches[step], f" in step {step + 1} of epoch {epoch.number}"
            for view, sums in zip(self.data.views, numbers[1:].split(len(rows)), strict=True):
                refuse_nan(sums[:, None], self.data, rows, view.side, when)
            if not numbers[0].isfinite():
                ids = ", ".join(self.data.manifest.id(row) for row in rows[:5])
                raise InputError(
                    f"The loss is not finite{when}, whose batch begins with rows {ids}. Lower optimizer.lr."
                )
        unchecked.clear()


def _seeds(epoch: Epoch, *stream: int, count: int = 1) -> np.ndarray:
    return np.random.default_rng([epoch.seed, epoch.number, *stream]).integers(2**63, size=count)
