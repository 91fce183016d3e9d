"""The geometry of a line chart, which the page draws as SVG.

matplotlib would write a font cache into the user's home, and take longer to import than this takes to run.
"""

import math
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Chart:
    """Series of values for epochs 1, 2, 3, …"""

    title: str
    series: dict[str, list[float]]
    epochs: int
    y_ticks: list[float]

    LEFT: ClassVar = 44
    RIGHT: ClassVar = 390
    TOP: ClassVar = 18
    BOTTOM: ClassVar = 190

    @classmethod
    def of(cls, title: str, series: dict[str, list[float]]) -> "Chart":
        values = [value for line in series.values() for value in line]
        return cls(title, series, max(map(len, series.values())), ticks(min(values), max(values)))

    @property
    def x_ticks(self) -> list[int]:
        return sorted({1} | {int(tick) for tick in ticks(1, self.epochs) if 1 <= tick <= self.epochs})

    def x(self, epoch: float) -> float:
        return round(self.LEFT + (self.RIGHT - self.LEFT) * (epoch - 0.5) / self.epochs, 1)

    def y(self, value: float) -> float:
        low, high = self.y_ticks[0], self.y_ticks[-1]
        return round(self.BOTTOM - (self.BOTTOM - self.TOP) * (value - low) / (high - low), 1)


def ticks(low: float, high: float) -> list[float]:
    """About five round numbers that span `low` to `high`."""
    high = max(high, low + max(abs(low), 1) * 1e-3)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5)
    return [at * step for at in range(math.floor(low / step), math.ceil(high / step) + 1)]
