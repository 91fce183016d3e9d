"""`report.html`: one file with no script and no link to anything outside it."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Inputs
from hardneg.experiments.data.views import View
from hardneg.experiments.job import Job
from hardneg.experiments.overrides import to_yaml
from hardneg.experiments.report.charts import Chart
from hardneg.experiments.training.checkpoints import state_of

CHARTS = {
    "Validation recall": ["val/recall_at_1", "val/recall_at_5", "val/recall_at_10"],
    "Loss": ["train/loss"],
    "In-batch hardness": ["train/hardness", "train/positive_score"],
    "Seconds": [f"seconds/{phase}" for phase in ("training", "embedding", "search", "packing", "validation")],
}
LABELS = {
    "hardness": "hardest negative",
    "positive_score": "positive",
    "mrr": "MRR",
    "recall_at_1_percent": "R@1%",
}
MOST_ROWS = 50  # of one slice's table


def label(metric: str) -> str:
    """A metric's name as people write it."""
    name = metric.rpartition("/")[2]
    return LABELS.get(name) or name.replace("recall_at_", "R@").replace("_", " ")


def render(job: Job, result: dict[str, Any]) -> str:
    state = state_of(job.run)
    assert state is not None
    environment = Environment(loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined)
    environment.filters["label"] = label
    history, train, inputs = state.history, job.data.split("train"), job.recipe.build("inputs")
    stages = [(now["epoch"], now["stage"]) for now, last in zip(history, [None, *history], strict=False)
              if not last or now["stage"] != last["stage"]]  # fmt: skip
    charts = [
        Chart.of(title, {label(key): [record["metrics"][key] for record in history] for key in keys})
        for title, wanted in CHARTS.items()
        if (keys := [key for key in wanted if key in history[0]["metrics"]])
    ]
    examples = [
        example | {"rows": [_example(train, inputs, *row) for row in example["rows"]]} for example in state.examples
    ]
    return environment.get_template("run.html").render(
        recipe=job.recipe,
        settings=to_yaml(job.recipe),
        counts=job.counts(),
        result=result,
        stages=stages,
        charts=charts,
        examples=examples,
        two_views=train.references is not None,
        most_rows=MOST_ROWS,
    )


def _example(data: Dataset, inputs: Inputs, anchor: int, *negatives: int) -> dict[str, Any]:
    def shown(view: View, row: int) -> dict[str, Any]:
        item = {"id": data.manifest.id(row), "text": None, "uri": None}
        if preview := inputs.preview(view.items([row], inputs)[0], view.side):
            if isinstance(preview.content, str):
                return item | {"text": preview.content}
            return item | {"uri": f"data:{preview.media_type};base64,{base64.b64encode(preview.content).decode()}"}
        return item

    own = [shown(view, anchor) for view in data.views]
    return {"own": own, "negatives": [shown(data.views[-1], row) for row in negatives]}
