"""A comparison's report."""

from typing import Any

import numpy as np

from hardneg.experiments.report import label, page
from hardneg.experiments.report.charts import Axis, Chart, Point
from hardneg.experiments.studies.comparison import ALL_ROWS, BUDGETS, Comparison, Histories, History, spent
from hardneg.experiments.studies.ranking import format_settings
from hardneg.experiments.studies.state import StudyState

MOST_OFFSET = 0.25  # from a budget's tick, by which the variants' error bars stand apart


def render(comparison: Comparison, state: StudyState, histories: Histories, result: dict[str, Any]) -> bytes:
    """Return a comparison's `report.html`.

    Args:
        comparison: The variants and the seeds.
        state: The trials, all of which have ended.
        histories: The epochs of the runs that did not fail, by variant and seed.
        result: What `summarise` made of them.
    """
    charts = []
    differences = _differences(list(histories), result)
    if any(differences.values()):
        title = f"Test {label(result['metric'])}: difference from the baseline"
        charts.append(Chart.of(title, differences, Axis.named(list(BUDGETS.values())), joined=False))
    for budget in ("steps", "seconds"):
        curves = {name: _mean_curve(list(runs.values()), budget, state.metric) for name, runs in histories.items()}
        charts.append(Chart.of(f"Validation {label(state.metric)} by {budget}", curves))
    return page(
        "comparison.html",
        name=comparison.request.recipe().name,
        variants={name: format_settings(overrides) for name, overrides in comparison.arms.items()},
        seeds=comparison.seeds,
        state=state,
        result=result,
        charts=charts,
        budget_names=BUDGETS,
    )


def _differences(variants: list[str], result: dict[str, Any]) -> dict[str, list[Point]]:
    """Return each variant's difference from the baseline with its interval: one point for each budget that has one."""
    offsets = np.linspace(-MOST_OFFSET, MOST_OFFSET, len(variants) + 1)
    series: dict[str, list[Point]] = {name: [] for name in variants}
    for name, offset in zip(variants, offsets, strict=False):
        for position, by_slice in enumerate(result["budgets"].values()):
            row = by_slice[ALL_ROWS].get(name, {})
            if "interval" in row:
                series[name].append(Point(position + offset, row["difference"], interval=row["interval"]))
    return series


def _mean_curve(runs: list[History], budget: str, metric: str) -> list[Point]:
    """Return each epoch's validation score against its cost so far, both averaged over one variant's runs."""
    if not runs:
        return []
    costs = np.mean([spent(history, budget) for history in runs], axis=0)
    scores_by_run = [[record["metrics"][f"val/{metric}"] for record in history] for history in runs]
    scores = np.mean(scores_by_run, axis=0)
    points = zip(costs, scores, strict=True)
    return [Point(cost, score, f"epoch {epoch}") for epoch, (cost, score) in enumerate(points, start=1)]
