"""Which negatives to mine: a method and its filters."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.search.vectors import TIE, Metric

SelectionMethod = Literal["top", "semi-hard", "dss", "assignment"]

LONGEST_LIST = 10_000  # candidates for one anchor
SPARE_BIDS = 64  # in an assignment, an anchor first bids for this many more candidates than it needs
SPARE_UNDER_CAP = 4  # under a cap, an anchor first lists twice what it needs, and this many more
TINY = 1e-300  # keeps a ceiling strictly below a positive's score of 0, where a relative gap is none
MINIMUMS = {"negatives": 1, "pool": 1, "min_rank": 1, "max_rank": 1, "per_identity": 1, "margin": 0, "seed": 0}


@dataclass(frozen=True)
class Selection:
    """Describes the negatives that `mine` should find for each anchor, which is a query that is mined for.

    Below, s is a candidate's score, and s⁺ is the score of the anchor's positive. A higher score is harder.
    Euclidean scores are negated distances.

    Args:
        negatives: How many negatives each anchor gets.
        method: `top` takes the hardest. `semi-hard` takes the hardest with s⁺ − `band` < s < s⁺, and has no margin.
            `dss` takes half from the top, and draws the rest from a `pool` of the hardest. `assignment` uses each
            candidate once in each of `negatives` rounds, for the highest total score.
        margin: Keeps only scores at or below s⁺ − margin·|s⁺|, since higher ones may be unlabelled positives. None
            keeps all.
        band: The width of the band of `semi-hard`.
        pool: How many of the hardest candidates `dss` draws from.
        min_score: The lowest score that a negative may have.
        max_score: The highest score that a negative may have.
        min_rank: The first rank that may be taken, counted from 1, among the candidates that the filters above leave.
        max_rank: The last such rank.
        per_identity: The most pairs that one identity may be in, as the anchor or as the negative. An item's identity
            is its label or, if it has none, its content.
        seed: Seeds the draws of `dss`, and the order in which anchors are served under `per_identity`.
        band_in: With `distance` and the cosine metric, `band` is a width in the distance between unit vectors, as a
            triplet loss's margin is. Otherwise it is a width in the score.

    Raises:
        InputError: If a setting is unknown or out of range, or the ranks or the pool cannot hold `negatives`.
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
        self._check_ranges()
        self._check_list_lengths()

    @property
    def window(self) -> int | None:
        """How many ranks there are from `min_rank` to `max_rank`, or None if there is no `max_rank`."""
        return None if self.max_rank is None else self.max_rank - self.min_rank + 1

    @property
    def depth(self) -> int:
        """How many candidates the first search lists for each anchor, for its negatives to be chosen from."""
        if self.method == "dss":
            return min(self.pool, self.window or self.pool)
        if self.method == "assignment":
            return self.window or (self.negatives + SPARE_BIDS)
        if self.per_identity:
            return self.window or (2 * self.negatives + SPARE_UNDER_CAP)
        return self.negatives

    def bounds(
        self, positive_scores: np.ndarray, metric: Metric
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return the lowest and the highest score that each filter allows for each of A anchors.

        Args:
            positive_scores: [A] the score of each anchor's positive. NaN stands for no positive, and sets no bound.
            metric: The metric of those scores.

        Returns:
            The floors and the ceilings. Each maps the name of a filter in use to [A] scores, which are still allowed.
        """
        floors = {}
        ceilings = {}
        magnitudes = np.abs(positive_scores)
        if self.method == "semi-hard":  # both ends are strict, so ties stay out
            floors["band"] = self._band_bottom(positive_scores, metric) + TIE * (magnitudes + self.band)
            ceilings["band"] = positive_scores - TIE * magnitudes - TINY
        elif self.margin is not None:
            ceilings["margin"] = positive_scores - self.margin * magnitudes
        if self.min_score is not None:
            floors["min_score"] = np.full(len(positive_scores), self.min_score - TIE * abs(self.min_score))
        if self.max_score is not None:
            ceilings["max_score"] = np.full(len(positive_scores), self.max_score)
        floors = {name: np.where(np.isnan(floor), -np.inf, floor) for name, floor in floors.items()}
        ceilings = {name: np.where(np.isnan(ceiling), np.inf, ceiling) for name, ceiling in ceilings.items()}
        return floors, ceilings

    def _band_bottom(self, positive_scores: np.ndarray, metric: Metric) -> np.ndarray:
        """The score at the easy end of each anchor's semi-hard band."""
        if self.band_in == "distance" and metric == "cosine":
            distances = np.sqrt(np.maximum(2 - 2 * positive_scores, 0))  # for unit vectors, distance² = 2 − 2·cosine
            return 1 - (distances + self.band) ** 2 / 2
        return positive_scores - self.band

    def _check_ranges(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{name} must be a finite number, not {value}.")
            if name in MINIMUMS and value is not None and value < MINIMUMS[name]:
                raise InputError(f"{name} must be at least {MINIMUMS[name]}, not {value}.")
        if self.band <= 0:
            raise InputError(f"band must be above 0, not {self.band}.")
        if self.min_score is not None and self.max_score is not None and self.min_score > self.max_score:
            raise InputError(f"min_score ({self.min_score:g}) is above max_score ({self.max_score:g}).")

    def _check_list_lengths(self) -> None:
        if self.window is not None and self.window < self.negatives:
            raise InputError(
                f"{self.negatives} negatives cannot come from the rank window from {self.min_rank} to {self.max_rank}."
            )
        if self.method == "dss" and self.pool < self.negatives:
            raise InputError(f"{self.negatives} negatives cannot come from a pool of {self.pool}.")
        if max(self.negatives, self.min_rank, self.max_rank or 0, self.pool) > LONGEST_LIST:
            raise InputError(f"negatives, pool and the ranks may be at most {LONGEST_LIST:,}.")
