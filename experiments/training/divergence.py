"""Stops a run whose loss or embeddings are no longer finite, without waiting for the GPU in every step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.inference.embedder import refuse_nan
from hardneg.miners import InputError

CHECK_EVERY = 32  # steps


class _Step(NamedTuple):
    name: str
    rows: np.ndarray
    numbers: Tensor  # the loss, and then the sum of each embedding


class DivergenceCheck:
    """Keeps a few numbers of each step on the device, and looks at many steps' at once.

    Args:
        data: The training rows, for messages.
    """

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self._unchecked: list[_Step] = []

    def add(self, name: str, rows: np.ndarray, loss: Tensor, embeddings: list[Tensor]) -> None:
        """Note a step, and `check` if enough have come together.

        Args:
            name: The step in words, such as `step 3 of epoch 1`.
            rows: [B] its batch.
            loss: A scalar.
            embeddings: For each view, the batch's [B, ...] embeddings.
        """
        sums = [view.detach().flatten(1).sum(1) for view in embeddings]
        self._unchecked.append(_Step(name, rows, torch.cat([loss.detach()[None], *sums])))
        if len(self._unchecked) == CHECK_EVERY:
            self.check()

    def check(self) -> None:
        """Raise `InputError`, naming the step and the rows, if a number since the last check was not finite."""
        steps = self._unchecked
        self._unchecked = []
        if not steps or torch.cat([step.numbers for step in steps]).isfinite().all():
            return
        for name, rows, numbers in steps:
            for view, sums in zip(self.data.views, numbers[1:].split(len(rows)), strict=True):
                refuse_nan(sums, self.data, rows, view.side, f" in {name}")
            if not numbers[0].isfinite():
                ids = ", ".join(self.data.manifest.id(row) for row in rows[:5])
                raise InputError(
                    f"The loss is not finite in {name}, whose batch begins with rows {ids}. Lower optimizer.lr."
                )
