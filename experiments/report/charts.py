"""The geometry of a chart, which `plots` in macros.html draws as SVG.

matplotlib would write a font cache into the user's home, and take longer to import than this takes to run.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

MOST_STEPS = 5  # between an axis's ticks, over the span of its values
STEP_FACTORS = (1, 2, 5, 10, 20)  # a step is one of these times a power of ten
PADDING = 0.5  # beyond the ends of an axis of whole numbers or names

# An axis spans at least this share of its lowest value's size, so that equal values can be drawn.
LEAST_RELATIVE_SPAN = 1e-2
LEAST_SIZE = 1e-3  # stands in for a size that is nearer to 0


class Point(NamedTuple):
    """A point of a chart, in the units of the data.

    Attributes:
        x: Its place on the horizontal axis.
        y: Its place on the vertical axis.
        note: Is shown when the pointer rests on it.
        interval: The lower and upper end of its error bar, if it has one.
    """

    x: float
    y: float
    note: str = ""
    interval: Sequence[float] = ()


@dataclass(frozen=True)
class Axis:
    """One axis of a chart.

    Attributes:
        ticks: Each tick's text, by its value.
        low: The value at the start of the axis.
        high: The value at its end.
    """

    ticks: dict[float, str]
    low: float
    high: float

    @classmethod
    def over(cls, values: Iterable[float], integers: bool = False) -> Axis:
        """Return an axis that spans the values, with ticks at about five round numbers.

        Args:
            values: At least one number.
            integers: Whether ticks may stand only at whole numbers, as for epochs.
        """
        values = list(values)
        low = min(values)
        least_span = max(abs(low), LEAST_SIZE) * LEAST_RELATIVE_SPAN
        high = max(max(values), low + least_span)
        step = _round_step(high - low)
        if integers:
            step = max(1, step)
        ticks = [multiple * step for multiple in range(math.floor(low / step), math.ceil(high / step) + 1)]
        if integers:
            ticks_inside = {tick: f"{tick:g}" for tick in [low, *ticks] if low <= tick <= high}
            return cls(ticks_inside, low - PADDING, high + PADDING)
        return cls({tick: f"{tick:g}" for tick in ticks}, ticks[0], ticks[-1])

    @classmethod
    def named(cls, names: Sequence[Any]) -> Axis:
        """Return an axis of categories, whose names stand at 0, 1, 2 and so on."""
        ticks: dict[float, str] = {position: str(name) for position, name in enumerate(names)}
        return cls(ticks, -PADDING, len(names) - PADDING)

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 at its start to 1 at its end."""
        return (value - self.low) / (self.high - self.low)


def _round_step(span: float) -> float:
    """Return the smallest round number that covers the span in at most `MOST_STEPS` steps."""
    power_of_ten = 10.0 ** math.floor(math.log10(span / MOST_STEPS))
    steps = [power_of_ten * factor for factor in STEP_FACTORS]
    return next(step for step in steps if span / step <= MOST_STEPS)


@dataclass(frozen=True)
class Chart:
    """A line chart or a scatter plot.

    Attributes:
        title: Stands above it.
        series: The points of each colour, by their name in the legend.
        across: The horizontal axis.
        up: The vertical axis.
        joined: Whether a line joins the points of a series.
        marks: The text of each vertical line, by its place on the horizontal axis.
    """

    title: str
    series: dict[str, list[Point]]
    across: Axis
    up: Axis
    joined: bool = True
    marks: dict[float, str] = field(default_factory=dict)

    # The edges of the plotted area, in the SVG's units.
    LEFT: ClassVar = 44
    RIGHT: ClassVar = 388
    TOP: ClassVar = 18
    BOTTOM: ClassVar = 190

    @classmethod
    def of(
        cls,
        title: str,
        series: dict[str, list[Point]],
        across: Axis | None = None,
        joined: bool = True,
        marks: dict[float, str] | None = None,
    ) -> Chart:
        """Return a chart whose vertical axis spans the points and their error bars.

        Args:
            title: Stands above it.
            series: The points of each colour, by name. There must be at least one point in all.
            across: The horizontal axis. By default, one that spans the points.
            joined: Whether a line joins the points of a series.
            marks: The text of each vertical line, by its place on the horizontal axis.
        """
        points = [point for line in series.values() for point in line]
        heights = [height for point in points for height in (point.y, *point.interval)]
        if any(point.interval for point in points):
            heights.append(0)  # an interval is read by whether it holds 0
        if across is None:
            across = Axis.over(point.x for point in points)
        return cls(title, series, across, Axis.over(heights), joined, marks or {})

    def x(self, value: float) -> float:
        """Return the SVG coordinate of a value on the horizontal axis."""
        return round(self.LEFT + (self.RIGHT - self.LEFT) * self.across.share(value), 1)

    def y(self, value: float) -> float:
        """Return the SVG coordinate of a value on the vertical axis."""
        return round(self.BOTTOM - (self.BOTTOM - self.TOP) * self.up.share(value), 1)
