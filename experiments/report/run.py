"""Ends a run: writes its report, and then its result."""

import base64
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from hardneg.experiments.config.yaml_files import to_yaml
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Inputs, Preview
from hardneg.experiments.data.views import View
from hardneg.experiments.evaluation import Figure
from hardneg.experiments.io.json_files import to_json
from hardneg.experiments.report import label, page
from hardneg.experiments.report.charts import Axis, Chart, Point
from hardneg.experiments.runs import folder
from hardneg.experiments.runs.checkpoints import final_state
from hardneg.experiments.runs.state import EpochRecord
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners.refresh.stopwatch import PHASES

BATCH_SIZE_CHART = "Batch size"
# The metrics of each chart, by its title. A chart is left out if the run has none of them.
CHARTS = {
    "Validation recall": ["val/recall_at_1", "val/recall_at_5", "val/recall_at_10"],
    "Validation localization": ["val/auc", "val/ciou", "val/centre_auc", "val/centre_ciou", "val/match_rate"],
    "Loss": ["train/loss"],
    "In-batch hardness": ["train/hardness", "train/positive_score"],
    "Share of triplets": ["train/active", "train/empty_band"],
    BATCH_SIZE_CHART: ["train/batch_size"],
    "Seconds": [f"seconds/{phase}" for phase in PHASES],
}
MOST_SLICES = 50  # in the table of one column's slices


def conclude(
    job: TrainingJob, outcome: dict[str, Any], on_result: Callable[[dict[str, Any]], None] | None = None
) -> dict[str, Any]:
    """Write a run's `report.html` and then its `result.json`, which marks the run as finished.

    Args:
        job: The job, whose training has ended.
        outcome: What its routine returned: the best epoch, its metrics, and the `figures` for the report.
        on_result: Is called with the result between the two writes. If the process dies in it, a resume calls it again.

    Returns:
        The content of `result.json`.
    """
    result: dict[str, Any] = {"format": folder.RESULT_FORMAT} | outcome
    figures = result.pop("figures")
    job.run.storage.write(folder.REPORT, render(job, figures, result))
    if on_result:
        on_result(result)
    job.run.storage.write(folder.RESULT, to_json(result))
    return result


def render(job: TrainingJob, figures: list[Figure], result: dict[str, Any]) -> bytes:
    """Return a run's `report.html`. The curves and the examples come from its last checkpoint.

    Args:
        job: The job, whose training has ended.
        figures: The evaluator's pictures, each with its caption.
        result: The content of `result.json`.
    """
    state = final_state(job.run)
    train_data = job.data.dataset.split("train")
    inputs = job.recipe.build("inputs")
    charts = _charts(state.history, batch_grows=job.recipe.growth is not None)
    examples = []
    for example in state.examples:
        rows = [_example_row(train_data, inputs, anchor, negatives) for anchor, *negatives in example["rows"]]
        examples.append(example | {"rows": rows})
    return page(
        "run.html",
        name=job.recipe.name,
        recipe=job.recipe,
        settings=to_yaml(job.recipe),
        counts=job.data.counts(),
        galleries=job.galleries(),
        result=result,
        charts=charts,
        examples=examples,
        figures=[_inline_preview(caption, preview) for caption, preview in figures],
        warnings=[record for record in state.history if record["warning"]],
        two_views=train_data.references is not None,
        most_slices=MOST_SLICES,
    )


def _charts(history: list[EpochRecord], batch_grows: bool) -> list[Chart]:
    """Return the charts of metrics by epoch, with a mark wherever the planner's stage changed."""
    epoch_axis = Axis.over([1, len(history)], integers=True)
    marks = {}
    for before, after in pairwise(history):
        if before["stage"] != after["stage"]:
            between_the_epochs = after["epoch"] - 0.5
            marks[between_the_epochs] = f"{after['stage']} from epoch {after['epoch']}"

    charts = []
    for title, metrics in CHARTS.items():
        if title == BATCH_SIZE_CHART and not batch_grows:
            continue
        series = {label(metric): _curve(history, metric) for metric in metrics if metric in history[0]["metrics"]}
        if series:
            charts.append(Chart.of(title, series, epoch_axis, marks=marks))
    return charts


def _curve(history: list[EpochRecord], metric: str) -> list[Point]:
    return [Point(record["epoch"], record["metrics"][metric], f"in epoch {record['epoch']}") for record in history]


def _example_row(data: Dataset, inputs: Inputs, anchor: int, negatives: list[int]) -> dict[str, Any]:
    """Return the previews of a training row's own items, and of the references that were its negatives."""

    def preview(view: View, row: int) -> dict[str, Any]:
        caption = data.manifest.id(row)
        item = view.items([row], inputs)[0]
        return _inline_preview(caption, inputs.preview(item, view.side))

    reference_view = data.views[-1]
    return {
        "own": [preview(view, anchor) for view in data.views],
        "negatives": [preview(reference_view, row) for row in negatives],
    }


def _inline_preview(caption: str, preview: Preview | None) -> dict[str, Any]:
    """Return a preview as the page holds it: a `caption`, with a `text` or with a picture's data `uri`."""
    if preview is None:
        return {"caption": caption, "text": "", "uri": None}
    content, media_type = preview
    if isinstance(content, str):
        return {"caption": caption, "text": content, "uri": None}
    encoded = base64.b64encode(content).decode()
    return {"caption": caption, "text": None, "uri": f"data:{media_type};base64,{encoded}"}
