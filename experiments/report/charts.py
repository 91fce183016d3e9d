"""The geometry of a chart, which the pages draw as SVG.

matplotlib would write a font cache into the user's home, and take longer to import than this takes to run.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple


class Point(NamedTuple):
    x: float
    y: float
    note: str = ""
    interval: Sequence[float] = ()


@dataclass(frozen=True)
class Axis:
    ticks: dict[float, str]
    low: float
    high: float

    @classmethod
    def over(cls, values: Iterable[float], whole: bool = False) -> Axis:
        """About five round numbers that span the values."""
        low, high = min(values := list(values)), max(values)
        high = max(high, low + max(abs(low), 1e-3) * 1e-2)
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = max(whole, next(power * f for f in (1, 2, 5, 10, 20) if (high - low) / (power * f) <= 5))
        ticks = [at * step for at in range(math.floor(low / step), math.ceil(high / step) + 1)]
        if whole:
            return cls({tick: f"{tick:g}" for tick in [low, *ticks] if low <= tick <= high}, low - 0.5, high + 0.5)
        return cls({tick: f"{tick:g}" for tick in ticks}, ticks[0], ticks[-1])

    @classmethod
    def named(cls, names: Sequence[Any]) -> Axis:
        """Names at 0, 1, 2, …"""
        return cls({at: str(name) for at, name in enumerate(names)}, -0.5, len(names) - 0.5)

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Chart:
    """`marks` are upright lines, each with a text."""

    title: str
    series: dict[str, list[Point]]
    across: Axis
    up: Axis
    joined: bool = True
    marks: dict[float, str] = field(default_factory=dict)

    LEFT: ClassVar = 44
    RIGHT: ClassVar = 388
    TOP: ClassVar = 18
    BOTTOM: ClassVar = 190

    @classmethod
    def of(cls, title: str, series: dict[str, list[Point]], across: Axis | None = None, **style: Any) -> Chart:
        points = [point for line in series.values() for point in line]
        heights = [height for point in points for height in (point.y, *point.interval)]
        heights += [0] * any(point.interval for point in points)
        return cls(title, series, across or Axis.over(point.x for point in points), Axis.over(heights), **style)

    def x(self, value: float) -> float:
        return round(self.LEFT + (self.RIGHT - self.LEFT) * self.across.share(value), 1)

    def y(self, value: float) -> float:
        return round(self.BOTTOM - (self.BOTTOM - self.TOP) * self.up.share(value), 1)
