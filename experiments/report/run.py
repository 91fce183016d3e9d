"""A run's report."""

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
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners.refresh.stopwatch import PHASES

CHARTS = {
    "Validation recall": ["val/recall_at_1", "val/recall_at_5", "val/recall_at_10"],
    "Validation localization": ["val/auc", "val/ciou", "val/centre_auc", "val/centre_ciou", "val/match_rate"],
    "Loss": ["train/loss"],
    "In-batch hardness": ["train/hardness", "train/positive_score"],
    "Share of triplets": ["train/active", "train/empty_band"],
    "Batch size": ["train/batch_size"],
    "Seconds": [f"seconds/{phase}" for phase in PHASES],
}
MOST_ROWS = 50  # of one slice's table


def conclude(
    job: TrainingJob, outcome: dict[str, Any], before_the_end: Callable[[dict[str, Any]], None] = lambda _: None
) -> dict[str, Any]:
    """Write the report of what the loop returned, and then the result, which marks the run as finished."""
    result: dict[str, Any] = {"format": folder.RESULT_FORMAT} | outcome
    job.run.storage.write(folder.REPORT, render(job, result.pop("figures"), result))
    before_the_end(result)
    job.run.storage.write(folder.RESULT, to_json(result))
    return result


def render(job: TrainingJob, figures: list[Figure], result: dict[str, Any]) -> bytes:
    state = final_state(job.run)
    history, train, inputs = state.history, job.data.dataset.split("train"), job.recipe.build("inputs")
    epochs, switches = (
        Axis.over([1, len(history)], whole=True),
        [b for a, b in pairwise(history) if a["stage"] != b["stage"]],
    )
    marks = {record["epoch"] - 0.5: f"{record['stage']} from epoch {record['epoch']}" for record in switches}

    def curve(key: str) -> list[Point]:
        return [Point(record["epoch"], record["metrics"][key], f"in epoch {record['epoch']}") for record in history]

    charts = [
        Chart.of(title, {label(key): curve(key) for key in keys}, epochs, marks=marks)
        for title, wanted in CHARTS.items()
        if (keys := [key for key in wanted if key in history[0]["metrics"]])
        and (job.recipe.growth or title != "Batch size")
    ]
    examples = [
        example | {"rows": [_example(train, inputs, *row) for row in example["rows"]]} for example in state.examples
    ]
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
        figures=[_shown(caption, preview) for caption, preview in figures],
        warnings=[record for record in history if record["warning"]],
        two_views=train.references is not None,
        most_rows=MOST_ROWS,
    )


def _example(data: Dataset, inputs: Inputs, anchor: int, *negatives: int) -> dict[str, Any]:
    def shown(view: View, row: int) -> dict[str, Any]:
        return _shown(data.manifest.id(row), inputs.preview(view.items([row], inputs)[0], view.side))

    own = [shown(view, anchor) for view in data.views]
    return {"own": own, "negatives": [shown(data.views[-1], row) for row in negatives]}


def _shown(caption: str, preview: Preview | None) -> dict[str, Any]:
    content, media_type = preview or ("", "")
    if isinstance(content, str):
        return {"id": caption, "text": content, "uri": None}
    return {"id": caption, "text": None, "uri": f"data:{media_type};base64,{base64.b64encode(content).decode()}"}
