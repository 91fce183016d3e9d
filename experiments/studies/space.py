"""A search space over a recipe's dotted keys, and the ways to draw from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, product
from typing import Any

import numpy as np

from hardneg.experiments.config.request import Overrides
from hardneg.miners.errors import InputError, choices

LISTS, RANGES = ("grid", "choice"), ("uniform", "log-uniform", "integer")
MOST_POINTS = 10_000  # of a grid


@dataclass(frozen=True)
class Dimension:
    """`values` are the options of a list, or the two ends of a range. Both ends are included."""

    kind: str
    values: list[Any]

    @classmethod
    def parse(cls, key: str, given: Any) -> Dimension:
        if not isinstance(given, dict) or len(given) != 1:
            raise InputError(f"space.{key} must be like {{grid: [1, 2]}} or {{uniform: [0, 1]}}, not {given!r}.")
        ((kind, values),) = given.items()
        if (kind := str(kind).lower().replace("_", "-")) not in LISTS + RANGES:
            raise InputError(f"space.{key}: unknown kind {kind!r}. {choices(kind, LISTS + RANGES)}")
        if not isinstance(values, list) or not values or any(v in values[:at] for at, v in enumerate(values[:500])):
            raise InputError(f"space.{key}: {kind} takes a list of different values, not {values!r}.")
        if kind in RANGES:
            types = (int,) if kind == "integer" else (int, float)
            numbers = len(values) == 2 and all(type(value) in types and abs(value) < 1e18 for value in values)
            if not numbers or values[0] > values[1] or (kind == "log-uniform" and values[0] <= 0):
                needs = {"integer": "whole numbers", "log-uniform": "numbers above 0"}.get(kind, "numbers")
                raise InputError(f"space.{key}: {kind} takes [low, high], two rising {needs} < 1e18, not {values!r}.")
        return cls(kind, values)

    def points(self) -> Any:
        """Every value, or None if there is no end to them."""
        if self.kind == "integer":
            return range(self.values[0], self.values[1] + 1)
        return self.values if self.kind in LISTS else None

    def draw(self, rng: np.random.Generator) -> Any:
        if (points := self.points()) is not None:
            return points[rng.integers(len(points))]
        if self.kind == "uniform":
            return self.rounded(rng.uniform(*self.values))
        return self.rounded(math.exp(rng.uniform(*np.log(self.values))))

    def rounded(self, value: float) -> float:
        """To four digits of the range, so that tables stay legible."""
        scale = value if self.kind == "log-uniform" else self.values[1] - self.values[0]
        return min(max(round(value, 3 - math.floor(math.log10(scale))), self.values[0]), self.values[1])


Space = dict[str, Dimension]


def grid(space: Space) -> Iterator[Overrides]:
    for key, dimension in space.items():
        if dimension.points() is None:
            raise InputError(f"A grid search needs lists of values, but space.{key} is {dimension.kind}.")
    if (size := math.prod(len(dimension.points()) for dimension in space.values())) > MOST_POINTS:
        raise InputError(f"The grid has {size:,} points, and the limit is {MOST_POINTS:,}. Set search=random.")
    return (dict(zip(space, values, strict=True)) for values in product(*(d.points() for d in space.values())))


def at_random(space: Space, seed: int) -> Iterator[Overrides]:
    rng = np.random.default_rng(seed)
    return ({key: dimension.draw(rng) for key, dimension in space.items()} for _ in count())


def by_optuna(space: Space, seed: int, known: list[tuple[Overrides, float]], random_first: int) -> Iterator[Overrides]:
    """Optuna's TPE. Its study is rebuilt from the `known` scores, so there is no state to save."""
    import optuna
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    def distribution(dimension: Dimension) -> Any:
        low, high = dimension.values[0], dimension.values[-1]
        if dimension.kind in LISTS:
            return CategoricalDistribution(range(len(dimension.values)))
        if dimension.kind == "integer":
            return IntDistribution(low, high)
        return FloatDistribution(low, high, log=dimension.kind == "log-uniform")

    def value(dimension: Dimension, drawn: Any) -> Any:
        if dimension.kind in LISTS:
            return dimension.values[drawn]
        return drawn if dimension.kind == "integer" else dimension.rounded(drawn)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {key: distribution(dimension) for key, dimension in space.items()}
    sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=random_first)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for settings, score in known:
        drawn = {key: d.values.index(settings[key]) if d.kind in LISTS else settings[key] for key, d in space.items()}
        study.add_trial(optuna.trial.create_trial(params=drawn, distributions=distributions, value=score))
    for _ in range(20):
        yield {key: value(space[key], drawn) for key, drawn in study.ask(distributions).params.items()}
    yield from at_random(space, seed)  # it keeps naming points that were tried, or are impossible
