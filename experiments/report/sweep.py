"""A sweep's report."""

import math
from dataclasses import dataclass
from itertools import combinations, islice, pairwise
from typing import Any

import numpy as np

from hardneg.experiments.report import page
from hardneg.experiments.report.charts import Axis, Chart, Point
from hardneg.experiments.studies import ranking
from hardneg.experiments.studies.space import Dimension, Space
from hardneg.experiments.studies.state import StudyState, Trial
from hardneg.experiments.studies.sweep import Sweep

MOST_HEAT_MAPS = 15
BINS = 4  # into which a heat map cuts a range
MOST_UNBINNED_INTEGERS = 8  # an integer range of no more values gets a bin for each
SERIES_NAMES = {"done": "ran to the end", "stopped": "stopped early"}  # by the trials' status


@dataclass(frozen=True)
class HeatMapCell:
    """One cell of a heat map.

    Attributes:
        trial: The best of the trials that fall into it.
        heat: That trial's score, from 0 for the sweep's lowest to 1 for its highest.
    """

    trial: Trial
    heat: float


@dataclass(frozen=True)
class HeatMap:
    """The scores over two keys of the space.

    Attributes:
        title: Names the two keys.
        rows: The names of the first key's bins.
        columns: The names of the second key's bins.
        cells: Those that hold a trial, by row and column.
    """

    title: str
    rows: list[str]
    columns: list[str]
    cells: dict[tuple[int, int], HeatMapCell]


def render(sweep: Sweep, state: StudyState, result: dict[str, Any]) -> bytes:
    """Return a sweep's `report.html`.

    Args:
        sweep: The space and the kind of search.
        state: The trials, at least one of which has a score.
        result: The content of the sweep's `result.json`.
    """
    scored_trials = state.with_status("done", "stopped")
    key_pairs = islice(combinations(sweep.space, 2), MOST_HEAT_MAPS)
    return page(
        "sweep.html",
        name=sweep.name,
        search=sweep.settings.search,
        state=state,
        result=result,
        rows=ranking.table_rows(state),
        format_settings=ranking.format_settings,
        charts=[_scatter_plot(key, dimension, scored_trials) for key, dimension in sweep.space.items()],
        heat_maps=[_heat_map(sweep.space, row_key, column_key, scored_trials) for row_key, column_key in key_pairs],
    )


def _scatter_plot(key: str, dimension: Dimension, trials: list[Trial]) -> Chart:
    """Return the chart of the trials' scores against their values of one key."""
    series = {}
    for status, name in SERIES_NAMES.items():
        points = [
            Point(_place_on_axis(dimension, trial.settings[key]), trial.score, f"trial {trial.number}")
            for trial in trials
            if trial.status == status
        ]
        if points:
            series[name] = points
    return Chart.of(key, series, _axis(dimension), joined=False)


def _place_on_axis(dimension: Dimension, value: Any) -> float:
    if dimension.is_list:
        return dimension.values.index(value)
    if dimension.kind == "log-uniform":
        return math.log10(value)
    return value


def _axis(dimension: Dimension) -> Axis:
    if dimension.is_list:
        return Axis.named([ranking.format_value(value) for value in dimension.values])
    ends = [_place_on_axis(dimension, value) for value in dimension.values]
    axis = Axis.over(ends, integers=dimension.kind == "integer")
    if dimension.kind == "log-uniform":
        return Axis({exponent: f"{10**exponent:.2g}" for exponent in axis.ticks}, axis.low, axis.high)
    return axis


def _heat_map(space: Space, row_key: str, column_key: str, trials: list[Trial]) -> HeatMap:
    lowest = min(trial.score for trial in trials)
    highest = max(trial.score for trial in trials)
    span = (highest - lowest) or 1  # all scores may be equal
    cells = {}
    for trial in sorted(trials, key=lambda trial: trial.score):  # worst first, so that each cell keeps its best
        row = _bin_of(space[row_key], trial.settings[row_key])
        column = _bin_of(space[column_key], trial.settings[column_key])
        cells[row, column] = HeatMapCell(trial, heat=(trial.score - lowest) / span)
    return HeatMap(f"{row_key} × {column_key}", _bin_names(space[row_key]), _bin_names(space[column_key]), cells)


def _has_a_bin_per_value(dimension: Dimension) -> bool:
    if dimension.is_continuous:
        return False
    return dimension.is_list or len(dimension.options()) <= MOST_UNBINNED_INTEGERS


def _bin_edges(dimension: Dimension) -> np.ndarray:
    """Return the [BINS + 1] edges that cut a range evenly, on its own scale."""
    low, high = dimension.values
    if dimension.kind == "log-uniform":
        return np.geomspace(low, high, BINS + 1)
    return np.linspace(low, high, BINS + 1)


def _bin_names(dimension: Dimension) -> list[str]:
    if _has_a_bin_per_value(dimension):
        return [ranking.format_value(value) for value in dimension.options()]
    return [f"{low:.3g}–{high:.3g}" for low, high in pairwise(_bin_edges(dimension))]


def _bin_of(dimension: Dimension, value: Any) -> int:
    if _has_a_bin_per_value(dimension):
        return dimension.options().index(value)
    inner_edges = _bin_edges(dimension)[1:-1]
    return int(np.digitize(value, inner_edges))
