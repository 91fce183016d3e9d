"""A comparison's report."""

from typing import Any

import numpy as np

from hardneg.experiments.report import label, page
from hardneg.experiments.report.charts import Axis, Chart, Point
from hardneg.experiments.studies.comparison import BUDGETS, Comparison, History, spent
from hardneg.experiments.studies.ranking import described
from hardneg.experiments.studies.state import StudyState


def render(comparison: Comparison, ledger: StudyState, histories: dict[str, dict[int, History]], result: Any) -> bytes:
    def curve(runs: dict[int, History], budget: str) -> list[Point]:
        costs = np.mean([spent(history, budget) for history in runs.values()], axis=0)
        scores = np.mean([[r["metrics"][f"val/{ledger.metric}"] for r in history] for history in runs.values()], axis=0)
        return [
            Point(cost, score, f"epoch {at}") for at, (cost, score) in enumerate(zip(costs, scores, strict=True), 1)
        ]

    def differences(name: str, offset: float) -> list[Point]:
        rows = [table["all"].get(name, {}) for table in result["budgets"].values()]
        return [
            Point(at + offset, row["difference"], "", row["interval"])
            for at, row in enumerate(rows)
            if "interval" in row
        ]

    offsets = np.linspace(-0.25, 0.25, len(histories) + 1)
    gaps = {name: differences(name, offset) for name, offset in zip(histories, offsets, strict=False)}
    charts = [
        Chart.of(
            f"Validation {label(ledger.metric)} by {budget}",
            {n: curve(r, budget) if r else [] for n, r in histories.items()},
        )
        for budget in ("steps", "seconds")
    ]
    if any(gaps.values()):
        title = f"Test {label(result['metric'])}: difference from the baseline"
        charts.insert(0, Chart.of(title, gaps, Axis.named(list(BUDGETS.values())), joined=False))
    arms = {name: described(layer) for name, layer in comparison.arms.items()}
    name = comparison.request.recipe().name
    return page(
        "comparison.html",
        name=name,
        arms=arms,
        seeds=comparison.seeds,
        ledger=ledger,
        result=result,
        charts=charts,
        budgets=BUDGETS,
    )
