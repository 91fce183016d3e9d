"""Which negatives to mine: a method and its filters."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.search.vectors import TIE, Metric

SelectionMethod = Literal["top", "semi-hard", "dss", "assignment"]

MOST = 10_000  # candidates in one anchor's list
BIDS = 64  # candidates that an anchor first bids for


@dataclass(frozen=True)
class Selection:
    """s⁺ is the score of the anchor's positive. Euclidean scores are negated distances.

    Args:
        negatives: how many each anchor gets.
        method: `top` takes the hardest. `semi-hard` takes the hardest with s⁺ − `band` < s < s⁺, and has no margin.
            `dss` takes half from the top, and draws the rest from a `pool` of the hardest. `assignment` uses each
            candidate once in each of `negatives` rounds, for the highest total.
        margin: keeps scores at or below s⁺ − margin·|s⁺|. None keeps all.
        min_score, max_score: bounds, which are included.
        min_rank, max_rank: a window, from 1, among the candidates that the filters above leave.
        per_identity: the most pairs that one label, or without one a content, may be in, at either end.
        seed: for the draws of `dss` and the order in which the cap is served.
        band_in: with `distance` and the cosine, the band is that wide in the distance between unit vectors, as a
            triplet loss's margin is.
    """

    negatives: int
    method: SelectionMethod = "top"
    margin: float | None = None
    band: float = 0.2
    pool: int = 128
    min_score: float | None = None
    max_score: float | None = None
    min_rank: int = 1
    max_rank: int | None = None
    per_identity: int | None = None
    seed: int = 0
    band_in: Literal["score", "distance"] = "score"

    def __post_init__(self) -> None:
        refuse_unknown("band_in", self.band_in, ("score", "distance"))
        refuse_unknown("method", self.method, get_args(SelectionMethod))
        least = dict.fromkeys(["negatives", "pool", "min_rank", "max_rank", "per_identity"], 1) | {
            "margin": 0,
            "seed": 0,
        }
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{name} must be a finite number, not {value}.")
            if name in least and value is not None and value < least[name]:
                raise InputError(f"{name} must be at least {least[name]}, not {value}.")
        if self.band <= 0:
            raise InputError(f"band must be above 0, not {self.band}.")
        if self.min_score is not None and self.max_score is not None and self.min_score > self.max_score:
            raise InputError(f"min_score ({self.min_score:g}) is above max_score ({self.max_score:g}).")
        limits = {f"the rank window from {self.min_rank} to {self.max_rank}": self.window}
        limits |= {f"a pool of {self.pool}": self.pool if self.method == "dss" else None}
        for name, limit in limits.items():
            if limit is not None and limit < self.negatives:
                raise InputError(f"{self.negatives} negatives cannot come from {name}.")
        if max(self.negatives, self.min_rank, self.max_rank or 0, self.pool) > MOST:
            raise InputError(f"negatives, pool and the ranks may be at most {MOST:,}.")

    @property
    def window(self) -> int | None:
        return None if self.max_rank is None else self.max_rank - self.min_rank + 1

    @property
    def depth(self) -> int:
        """How long a list each anchor's negatives are first chosen from."""
        if self.method == "dss":
            return min(self.pool, self.window or self.pool)
        if self.method == "assignment":
            return self.window or BIDS + self.negatives
        return (self.window or 2 * self.negatives + 4) if self.per_identity else self.negatives

    def bounds(
        self, positive_scores: np.ndarray, metric: Metric
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Each filter's floors, and each one's ceilings. NaN stands for no positive, and sets no bound."""
        floors, ceilings, size = {}, {}, np.abs(positive_scores)
        if self.method == "semi-hard":  # both ends are strict, so ties stay out
            lowest = positive_scores - self.band
            if self.band_in == "distance" and metric == "cosine":
                distances = np.sqrt(np.maximum(2 - 2 * positive_scores, 0))
                lowest = 1 - (distances + self.band) ** 2 / 2
            floors["band"] = lowest + TIE * (size + self.band)
            ceilings["band"] = positive_scores - TIE * size - 1e-300
        elif self.margin is not None:
            ceilings["margin"] = positive_scores - self.margin * size
        if self.min_score is not None:
            floors["min_score"] = np.full(len(size), self.min_score - TIE * abs(self.min_score))
        if self.max_score is not None:
            ceilings["max_score"] = np.full(len(size), self.max_score)
        return (
            {name: np.where(np.isnan(bound), -np.inf, bound) for name, bound in floors.items()},
            {name: np.where(np.isnan(bound), np.inf, bound) for name, bound in ceilings.items()},
        )
