"""The base class of the objectives, and the result that they return."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hardneg.miners import Metric


class Loss(NamedTuple):
    """What an objective returns for one batch.

    Attributes:
        value: The scalar loss to differentiate.
        anchors: A scalar that counts the rows, or pairs, that contributed to the loss.
        statistics: Scalars to log, by name. Each is a mean over those anchors.
    """

    value: Tensor
    anchors: Tensor
    statistics: dict[str, Tensor]


class Objective(nn.Module):
    """A loss over a whole batch, called as `objective(queries, references, relations)`.

    To add one, subclass this and define `forward`.

    Attributes:
        metric: How the embeddings that this objective trains should be compared.
        takes_maps: Whether a query's embedding is an [H, W, D] feature map, and not a vector.
        counts_active: Whether the statistics include `active`, the share of triplets with a loss above 0. Batch growth
            needs it.
        checks_input: Whether `forward` checks the values of its input. On a GPU, each check waits for the device.
        generator: The source of all random draws. The training loop seeds it alike on every worker.
    """

    metric: Metric = "cosine"
    takes_maps = False
    counts_active = False
    checks_input = True

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def diagnose(self, statistics: Mapping[str, float]) -> str | None:
        """Return a warning for the user if these `statistics` show that training is going wrong, and otherwise None."""
        return None

    def forward(self, queries: Tensor, references: Tensor | None, relations: Any) -> Loss:
        """Return the loss of one batch.

        Args:
            queries: [B, D] embeddings of the batch's queries.
            references: [R, D] embeddings of its R ≥ B references, of which the first B are the queries' own. With one
                view it is None, and the queries are compared with each other.
            relations: The [B, R] block from `Relations.among`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward().")


def at_least_float32(embeddings: Tensor) -> Tensor:
    """Return half-precision `embeddings` as float32, and float32 or float64 ones as they are."""
    return embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))


def mean_where(values: Tensor, keep: Tensor) -> Tensor:
    """Return the mean of `values` where the mask `keep` is True, without waiting for a GPU.

    If nothing is kept, the result is a zero that is still attached to the autograd graph.
    """
    return values.where(keep, 0).sum() / keep.sum().clamp(min=1)
