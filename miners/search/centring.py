"""Levels: the one form in which the screens compute every metric.

Take a query q and a reference r, both normalised if the metric is the cosine. The level of the pair is

    (q - query_centre) · (r - reference_centre) + bias(r)

For one query, levels rank the references just as scores do. Subtracting the centres keeps the precision of vectors
that are nearly collapsed to a point, or far from the origin.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hardneg.miners.search.vectors import TIE, Metric, Vectors


@dataclass(frozen=True)
class Centring:
    """The two centres that define levels, and the conversion of scores into levels.

    The result of a search does not depend on the centres. But centres amid the vectors make a screen's rounding errors
    small, so that it proves more queries.

    Attributes:
        query_centre: [D] float64, subtracted from every query.
        reference_centre: [D] float64, subtracted from every reference.
        metric: The metric whose order the levels follow.
    """

    query_centre: Tensor
    reference_centre: Tensor
    metric: Metric

    @property
    def bias_direction(self) -> Tensor:
        """[D] the vector whose dot product with a centred reference goes into that reference's bias."""
        if self.metric == "euclidean":
            return self.query_centre - self.reference_centre
        return self.query_centre

    def biases(self, products: Tensor, norms: Tensor) -> Tensor:
        """Return the [N] biases of the references.

        Args:
            products: [N] dot products of the centred references with `bias_direction`.
            norms: [N] norms of the centred references.
        """
        if self.metric == "euclidean":
            return products - norms**2 / 2
        return products

    def level_bounds(self, queries: Vectors, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Convert one score for each query into a narrow range of levels.

        Args:
            queries: Q queries.
            scores: [Q] float64 scores, which may be infinite.

        Returns:
            [Q] lower and [Q] upper bounds on the level of any reference that has this score, or ties with it.
        """
        if self.metric == "euclidean":
            query_term = (queries.scaled() - self.reference_centre).square().sum(1) / 2
            score_term = scores * scores.abs() / 2
            query_magnitude = query_term
        else:
            query_term = -(queries.rows.double() @ self.reference_centre) * queries.factors
            score_term = scores
            query_magnitude = queries.lengths * self.reference_centre.norm()
        levels = query_term + score_term
        margins = 2 * TIE * (query_magnitude + score_term.abs())
        margins = torch.where(scores.isfinite(), margins, 0)
        return levels - margins, levels + margins

    def prove(self, queries: Vectors, scores: Tensor, k: int, bars: Tensor) -> Tensor:
        """Return which queries surely have their k best references among their candidates.

        That holds if the k-th best candidate under the ceiling has a level above the bar, or if nothing was dropped.

        Args:
            queries: Q queries.
            scores: [Q, C] float64 scores of their candidates, where C is at least `k`.
            k: How many references each query wants.
            bars: [Q] levels that no dropped reference exceeds. Minus infinity means that none was dropped.

        Returns:
            A [Q] mask.
        """
        if queries.ceilings is not None:
            scores = scores.where(scores <= queries.ceilings[:, None], -torch.inf)
        kth_scores = scores.topk(k, sorted=False).values.amin(1)
        kth_levels, _ = self.level_bounds(queries, kth_scores)
        return (kth_levels > bars) | (bars == -torch.inf)
