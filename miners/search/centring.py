"""The coordinates that screens work in.

For one query, every metric ranks references as the level `(q - query_centre)·(r - centre) + bias(r)` does. Centring
keeps the precision of vectors that are nearly collapsed, or far from the origin.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hardneg.miners.search.vectors import TIE, Metric, Vectors


@dataclass(frozen=True)
class Centring:
    """Any centres give the right answer. Good ones give it sooner."""

    query_centre: Tensor
    centre: Tensor
    metric: Metric

    @property
    def pull(self) -> Tensor:
        """A bias is the centred reference's product with this, less half its square if the metric is Euclidean."""
        return self.query_centre - self.centre if self.metric == "euclidean" else self.query_centre

    def biases(self, products: Tensor, norms: Tensor) -> Tensor:
        return products - norms**2 / 2 if self.metric == "euclidean" else products

    def levels(self, queries: Vectors, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on the level at which each query has this score, wide enough to hold its ties."""
        if self.metric == "euclidean":
            terms = (queries.scaled() - self.centre).square().sum(1) / 2, scores * scores.abs() / 2
            size = terms[0]
        else:
            terms = -(queries.rows.double() @ self.centre) * queries.factors, scores
            size = queries.lengths * self.centre.norm()
        level, blur = terms[0] + terms[1], 2 * TIE * (size + terms[1].abs())
        blur = torch.where(scores.isfinite(), blur, 0)
        return level - blur, level + blur

    def clear(self, queries: Vectors, scores: Tensor, k: int, bars: Tensor) -> Tensor:
        """The proof: which queries have k of these scores, under their ceiling, at levels above their bar."""
        allowed = scores if queries.ceilings is None else scores.where(scores <= queries.ceilings[:, None], -torch.inf)
        kth = allowed.topk(k, sorted=False).values.amin(1)
        return (self.levels(queries, kth)[0] > bars) | (bars == -torch.inf)
