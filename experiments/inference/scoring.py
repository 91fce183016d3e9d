"""`hardneg evaluate`: scores a run on its own held-out rows, or on another manifest."""

from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.seen import SEEN, mark_seen
from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.evaluation import HELD_OUT_SPLITS, gallery_sizes, measure
from hardneg.experiments.inference.trained import ModelChoice, load_data, load_model
from hardneg.experiments.runs.folder import Run
from hardneg.miners import InputError


def evaluate(choice: ModelChoice, given: dict[str, Any], progress: Progress = quiet) -> dict[str, Any]:
    """Score a run's best weights on its own splits, or on another manifest.

    If that manifest has no splits, its rows are `test`, apart from those whose query was trained on.

    Args:
        choice: The run.
        given: The settings of `DataSettings` that the user gave, such as `manifest` and `columns`.
        progress: Is told how far the work is.

    Returns:
        What `measure` returns, with each split's gallery size under `galleries`. `notes` has sentences for the user
        on how the scored rows overlap with the training rows.

    Raises:
        InputError: If the run's own manifest has changed and is not named in `given`, or if nothing can be scored.
    """
    run = Run.open(choice.name)
    embedder = load_model(choice)
    run_rows = run.splits()
    trained_on = run_rows[run_rows["split"] == "train"]
    data = load_data(embedder, given, progress)
    slices = _slice_columns(data, embedder.recipe.data.slices)

    notes = []
    if data.digest(embedder.inputs) == run.record["data_hash"]:
        data = data.with_columns(split=run_rows["split"].to_numpy())
    elif "manifest" not in given:
        raise InputError(f"{data.manifest.source} has changed since {run} was trained. To score it anyway, name it.")
    elif "split" not in data.manifest:
        was_trained_on = np.isin(data.queries.content, trained_on["content"])
        data = data.with_columns(split=np.where(was_trained_on, "train", "test"))
        if was_trained_on.any():
            notes.append(f"{was_trained_on.sum():,} rows were trained on, and are not scored.")

    data, seen_slices = mark_seen(data, trained_on["content"].to_numpy())
    table = data.manifest.table
    held_out = table[table["split"].isin(HELD_OUT_SPLITS)]
    if held_out.empty:
        raise InputError(f"{data.manifest.source} has no val or test rows. {' '.join(notes)}")
    if seen_slices:
        notes.append(f"{(held_out[SEEN] == 'yes').sum():,} scored queries repeat a training query: see {SEEN}.")
    shared_labels = _shared_labels(held_out, trained_on)
    if shared_labels:
        notes.append(f"{len(shared_labels):,} of the scored labels were also trained on.")

    evaluator = embedder.recipe.build("evaluator")
    for split in held_out["split"].unique():
        evaluator.check(data, split)
    result = measure(evaluator, data, slices + seen_slices, lambda rows: embedder.embed(rows, progress))
    return result | {"galleries": gallery_sizes(evaluator, data), "notes": notes}


def _slice_columns(data: Dataset, requested: list[str] | None) -> list[str]:
    """Return the columns to slice by. Another manifest need not have all of those that the run's recipe names."""
    if requested is not None:
        requested = [name for name in requested if name.lower() in data.manifest]
    return data.slices(requested)


def _shared_labels(held_out: pd.DataFrame, trained_on: pd.DataFrame) -> set[str]:
    if "label" not in held_out or "label" not in trained_on:
        return set()
    return (set(held_out["label"]) & set(trained_on["label"])) - {""}
