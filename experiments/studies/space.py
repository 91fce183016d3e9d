"""A search space over a recipe's dotted keys, and the three ways to search it: grid, random and Optuna.

A point of the space gives each of its keys one value.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from hardneg.experiments.config.request import Overrides
from hardneg.miners.errors import InputError, choices

LIST_KINDS = ("grid", "choice")
RANGE_KINDS = ("uniform", "log-uniform", "integer")
KINDS = LIST_KINDS + RANGE_KINDS

MOST_POINTS = 10_000  # of a grid
CHECKED_FOR_REPEATS = 500  # of a list's values. The check takes quadratic time, since values need not be hashable
RANGE_LIMIT = 1e18  # on the size of a range's ends
SIGNIFICANT_DIGITS = 4  # of a value that is drawn from a range
OPTUNA_SUGGESTIONS = 20  # for one trial, before random draws take over


@dataclass(frozen=True)
class Dimension:
    """The values that one key of a search space may take.

    Attributes:
        kind: `grid` or `choice` for a list, and `uniform`, `log-uniform` or `integer` for a range.
        values: The options of a list, or the two ends of a range. Both ends are included.
    """

    kind: str
    values: list[Any]

    @classmethod
    def parse(cls, key: str, given: Any) -> Dimension:
        """Return the dimension that a sweep's file describes.

        Args:
            key: The recipe's dotted key, for messages.
            given: What the file has under that key, such as `{"uniform": [0, 1]}`.

        Raises:
            InputError: If the kind is unknown, or the values do not fit it.
        """
        if not isinstance(given, dict) or len(given) != 1:
            raise InputError(f"space.{key} must be like {{grid: [1, 2]}} or {{uniform: [0, 1]}}, not {given!r}.")
        typed_kind, values = next(iter(given.items()))
        kind = str(typed_kind).lower().replace("_", "-")
        if kind not in KINDS:
            raise InputError(f"space.{key}: unknown kind {kind!r}. {choices(kind, KINDS)}")
        if not isinstance(values, list) or not values or _has_repeats(values):
            raise InputError(f"space.{key}: {kind} takes a list of different values, not {values!r}.")
        if kind in RANGE_KINDS and not _is_valid_range(kind, values):
            needs = {"integer": "whole numbers", "log-uniform": "numbers above 0"}.get(kind, "numbers")
            raise InputError(f"space.{key}: {kind} takes [low, high], two rising {needs} < 1e18, not {values!r}.")
        return cls(kind, values)

    @property
    def is_list(self) -> bool:
        """Whether `values` holds options, and not the ends of a range."""
        return self.kind in LIST_KINDS

    @property
    def is_continuous(self) -> bool:
        """Whether it is a range of real numbers, whose values cannot be listed."""
        return self.kind in ("uniform", "log-uniform")

    def options(self) -> list[Any] | range:
        """Return every value of a dimension that is not continuous."""
        if self.is_list:
            return self.values
        low, high = self.values
        return range(low, high + 1)

    def draw(self, rng: np.random.Generator) -> Any:
        """Return one value at random."""
        if not self.is_continuous:
            options = self.options()
            return options[rng.integers(len(options))]
        if self.kind == "uniform":
            low, high = self.values
            return self.rounded(rng.uniform(low, high))
        log_low, log_high = np.log(self.values)
        return self.rounded(math.exp(rng.uniform(log_low, log_high)))

    def rounded(self, value: float) -> float:
        """Return a value of a continuous range with four significant digits, so that tables stay legible.

        The digits are those of the range's width or, on a logarithmic scale, of the value itself. The result stays
        within the range.
        """
        low, high = self.values
        scale = value if self.kind == "log-uniform" else high - low
        decimals = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale))
        return min(max(round(value, decimals), low), high)


Space = dict[str, Dimension]  # by the recipe's dotted key


def grid_points(space: Space) -> Iterator[Overrides]:
    """Return every point of the space. The last key varies fastest.

    Raises:
        InputError: If a dimension is continuous, or the grid has more than `MOST_POINTS` points.
    """
    for key, dimension in space.items():
        if dimension.is_continuous:
            raise InputError(f"A grid search needs lists of values, but space.{key} is {dimension.kind}.")
    options = [dimension.options() for dimension in space.values()]
    size = math.prod(len(values) for values in options)
    if size > MOST_POINTS:
        raise InputError(f"The grid has {size:,} points, and the limit is {MOST_POINTS:,}. Set search=random.")
    return (dict(zip(space, values, strict=True)) for values in product(*options))


def random_points(space: Space, seed: int) -> Iterator[Overrides]:
    """Yield random points without end. Points may repeat, and the same seed gives the same ones."""
    rng = np.random.default_rng(seed)
    while True:
        yield {key: dimension.draw(rng) for key, dimension in space.items()}


def optuna_points(
    space: Space, seed: int, scored_points: list[tuple[Overrides, float]], startup_trials: int
) -> Iterator[Overrides]:
    """Yield suggestions for the next trial without end, by Optuna's tree-structured Parzen estimator (TPE).

    Optuna's study is rebuilt from the scores in each call, so there is no state to save.

    Args:
        space: What to search.
        seed: Of Optuna's sampler.
        scored_points: The points that were tried, each with its score. Higher is better.
        startup_trials: Until it has this many scores, Optuna draws at random.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {key: _optuna_distribution(dimension) for key, dimension in space.items()}
    sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=startup_trials)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for point, score in scored_points:
        parameters = {key: _to_optuna(dimension, point[key]) for key, dimension in space.items()}
        study.add_trial(optuna.trial.create_trial(params=parameters, distributions=distributions, value=score))
    for _ in range(OPTUNA_SUGGESTIONS):
        parameters = study.ask(distributions).params
        yield {key: _from_optuna(space[key], parameter) for key, parameter in parameters.items()}
    # A caller that still asks has only been offered points that were tried, or are impossible.
    yield from random_points(space, seed)


def _optuna_distribution(dimension: Dimension) -> Any:
    """Return Optuna's form of a dimension. It knows a list's options by their positions, since they may be anything."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if dimension.is_list:
        return CategoricalDistribution(range(len(dimension.values)))
    low, high = dimension.values
    if dimension.kind == "integer":
        return IntDistribution(low, high)
    return FloatDistribution(low, high, log=dimension.kind == "log-uniform")


def _to_optuna(dimension: Dimension, value: Any) -> Any:
    return dimension.values.index(value) if dimension.is_list else value


def _from_optuna(dimension: Dimension, parameter: Any) -> Any:
    if dimension.is_list:
        return dimension.values[parameter]
    if dimension.is_continuous:
        return dimension.rounded(parameter)
    return parameter


def _has_repeats(values: list[Any]) -> bool:
    return any(value in values[:position] for position, value in enumerate(values[:CHECKED_FOR_REPEATS]))


def _is_valid_range(kind: str, values: list[Any]) -> bool:
    """Return whether `values` are two rising numbers that a range of this kind can take."""
    if len(values) != 2:
        return False
    allowed_types = (int,) if kind == "integer" else (int, float)
    # `isinstance` would take True and False for integers.
    if not all(type(value) in allowed_types and abs(value) < RANGE_LIMIT for value in values):
        return False
    low, high = values
    if kind == "log-uniform" and low <= 0:
        return False
    return low <= high
