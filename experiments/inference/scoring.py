"""`hardneg evaluate`: scores a run on its own held-out rows, or on another manifest."""

from typing import Any

import numpy as np

from hardneg.experiments.data.seen import SEEN, mark_seen
from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.evaluation import gallery_sizes, measure
from hardneg.experiments.inference.trained import ModelChoice, load_data, load_model
from hardneg.experiments.runs.folder import Run
from hardneg.miners import InputError


def evaluate(choice: ModelChoice, given: dict[str, Any], progress: Progress = quiet) -> dict[str, Any]:
    """Score a run's best weights on its own splits, or on another manifest.

    If that has no splits, its rows are `test`, apart from those whose query was trained on.

    Args:
        choice: The run.
        given: The settings of `DataSettings` that the user gave, such as `manifest` and `columns`.
        progress: Is told how far the work is.
    """
    run = Run.open(choice.name)
    embedder, known = load_model(choice), run.splits()
    data, trained_on = load_data(embedder, given, progress), known[known["split"] == "train"]
    asked, notes = embedder.recipe.data.slices, []
    slices = data.slices(asked and [name for name in asked if name.lower() in data.manifest])
    if data.digest(embedder.inputs) == run.record["data_hash"]:
        data = data.with_columns(split=known["split"].to_numpy())
    elif "manifest" not in given:
        raise InputError(f"{data.manifest.source} has changed since {run} was trained. To score it anyway, name it.")
    elif "split" not in data.manifest:
        repeated = np.isin(data.queries.content, trained_on["content"])
        data = data.with_columns(split=np.where(repeated, "train", "test"))
        notes += [f"{repeated.sum():,} rows were trained on, and are not scored."] * bool(repeated.any())
    data, seen = mark_seen(data, trained_on["content"].to_numpy())
    held_out = data.manifest.table[data.manifest.table["split"].isin(["val", "test"])]
    if held_out.empty:
        raise InputError(f"{data.manifest.source} has no val or test rows. {' '.join(notes)}")
    if seen:
        notes.append(f"{(held_out[SEEN] == 'yes').sum():,} scored queries repeat a training query: see {SEEN}.")
    if "label" in held_out and (shared := set(held_out["label"]) & set(trained_on.get("label", ())) - {""}):
        notes.append(f"{len(shared):,} of the scored labels were also trained on.")

    evaluator = embedder.recipe.build("evaluator")
    for split in held_out["split"].unique():
        evaluator.check(data, split)
    result = measure(evaluator, data, slices + seen, lambda rows: embedder.embed(rows, progress))
    return result | {"galleries": gallery_sizes(evaluator, data), "notes": notes}
