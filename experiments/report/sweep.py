"""A sweep's report."""

import math
from itertools import combinations
from typing import Any

import numpy as np

from hardneg.experiments.report import page
from hardneg.experiments.report.charts import Axis, Chart, Point
from hardneg.experiments.studies import ranking
from hardneg.experiments.studies.space import LISTS, Dimension
from hardneg.experiments.studies.state import StudyState, Trial
from hardneg.experiments.studies.sweep import Sweep

BINS = 4  # of a range, in a heat map
MOST_PAIRS = 15


def render(sweep: Sweep, ledger: StudyState, result: dict[str, Any]) -> bytes:
    scored = [trial for trial in ledger.trials if trial.status in ("done", "stopped")]
    return page(
        "sweep.html",
        name=sweep.name,
        search=sweep.settings.search,
        ledger=ledger,
        result=result,
        rows=ranking.rows(ledger),
        described=ranking.described,
        charts=[_scatter(key, dimension, scored) for key, dimension in sweep.space.items()],
        maps=[_heat_map(sweep, *pair, scored) for pair in list(combinations(sweep.space, 2))[:MOST_PAIRS]],
    )


def _scatter(key: str, dimension: Dimension, trials: list[Trial]) -> Chart:
    def place(value: Any) -> float:
        if dimension.kind in LISTS:
            return dimension.values.index(value)
        return math.log10(value) if dimension.kind == "log-uniform" else value

    if dimension.kind in LISTS:
        axis = Axis.named([ranking.shown(value) for value in dimension.values])
    else:
        axis = Axis.over(map(place, dimension.values), whole=dimension.kind == "integer")
    if dimension.kind == "log-uniform":
        axis = Axis({tick: f"{10**tick:.2g}" for tick in axis.ticks}, axis.low, axis.high)
    series = {
        name: [Point(place(t.settings[key]), t.score, f"trial {t.number}") for t in trials if t.status == status]
        for name, status in (("ran to the end", "done"), ("stopped early", "stopped"))
    }
    return Chart.of(key, {name: points for name, points in series.items() if points}, axis, joined=False)


def _heat_map(sweep: Sweep, down: str, across: str, trials: list[Trial]) -> dict[str, Any]:
    """Each cell's best trial, with its heat from 0 to 1."""

    def cell(settings: dict[str, Any]) -> tuple[int, int]:
        return _bins(sweep.space[down], settings[down])[1], _bins(sweep.space[across], settings[across])[1]

    low, high = min(trial.score for trial in trials), max(trial.score for trial in trials)
    best = {cell(trial.settings): trial for trial in sorted(trials, key=lambda trial: trial.score)}
    return {
        "title": f"{down} × {across}",
        "rows": _bins(sweep.space[down], trials[0].settings[down])[0],
        "columns": _bins(sweep.space[across], trials[0].settings[across])[0],
        "cells": {at: (trial, (trial.score - low) / (high - low or 1)) for at, trial in best.items()},
    }


def _bins(dimension: Dimension, value: Any) -> tuple[list[str], int]:
    """The names of a dimension's bins, and which of them holds `value`."""
    points = dimension.points()
    if dimension.kind in LISTS or (points and len(points) <= 2 * BINS):
        return [ranking.shown(point) for point in points], points.index(value)
    low, high = dimension.values
    edges = (np.geomspace if dimension.kind == "log-uniform" else np.linspace)(low, high, BINS + 1)
    return [f"{edges[at]:.3g}–{edges[at + 1]:.3g}" for at in range(BINS)], int(np.digitize(value, edges[1:-1]))
