"""What every objective takes and returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hardneg.miners import Metric


class Loss(NamedTuple):
    """A loss, and statistics that are means over the batch's `anchors`: the rows that had a say in it."""

    value: Tensor
    anchors: Tensor
    statistics: dict[str, Tensor]


class Objective(nn.Module):
    """Scores a whole batch, as `objective(queries, references, relations)`.

    `queries` holds the embeddings of the batch's B queries, and `references` those of its R ≥ B references, of which
    the first B are the queries' own. With one view, `references` is None. `relations` is the B×R block from
    `Relations.among`. `metric` is how the
    embeddings that it trains should be compared. Random draws come from `generator`, which the training
    loop seeds alike on every worker.
    """

    metric: Metric = "cosine"
    takes_maps = False  # whether a query's embedding is an [H, W, D] map
    counts_active = False  # whether `active` is among its statistics, as batch growth needs
    checks_input = True  # whether it looks at its input's values, for which it must wait for a GPU

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def diagnose(self, statistics: Mapping[str, float]) -> str | None:
        """A warning, if these statistics call for one."""
        return None

    def forward(self, queries: Tensor, references: Tensor | None, relations: Any) -> Loss:
        raise NotImplementedError(f"{type(self).__name__} must define forward().")


def at_least_float32(embeddings: Tensor) -> Tensor:
    return embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))


def mean_where(values: Tensor, keep: Tensor) -> Tensor:
    """The mean of the kept values, or a zero that is attached to the graph. It never waits for a GPU."""
    return values.where(keep, 0).sum() / keep.sum().clamp(min=1)
