"""Uses a trained run, or a hub model, on a manifest."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch.nn.functional import normalize

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.evaluation import measure
from hardneg.experiments.job import SEEN, mark_seen
from hardneg.experiments.overrides import anchored
from hardneg.experiments.recipe import Recipe
from hardneg.experiments.runs import Run, to_json
from hardneg.experiments.storage import Storage, redacted, replacing
from hardneg.experiments.training import checkpoints
from hardneg.experiments.training.model import Model
from hardneg.miners import InputError
from hardneg.miners.peers import Peers

FORMAT = 1  # of the folder that `embed` writes
VECTORS = {"query": "queries.npy", "reference": "references.npy"}
RECORD = "embeddings.json"


def load_model(name: str, query_prompt: str | None = None, document_prompt: str | None = None) -> Model:
    """A run's best model, or a hub model: `timm/…` for pictures, and any other name for text."""
    model = _model(name)
    given = {"query_prompt": query_prompt, "reference_prompt": document_prompt}
    if prompts := {key: prompt for key, prompt in given.items() if prompt is not None}:
        if not isinstance(model.inputs, Texts):
            raise InputError(f"Prompts go before text, which {redacted(name)} does not read.")
        model.inputs = replace(model.inputs, **prompts)
    return model


def run_at(name: str) -> Run | None:
    """None for a hub model, by name or in a folder."""
    folder = Path(name).expanduser()
    return Run.open(name) if "://" in name or (folder.is_dir() and not (folder / "config.json").exists()) else None


def _model(name: str) -> Model:
    folder = Path(name).expanduser()
    if run := run_at(name):
        model = Model(run.recipe(), Peers.alone())
        checkpoints.load_weights(model, checkpoints.best_weights(run), run)
        return model
    if not folder.is_dir() and (name.startswith((".", "/", "~")) or ("/" in name and folder.parent.is_dir())):
        raise InputError(f"There is no folder {name}.")
    if not name.startswith("timm/"):
        settings = {"inputs": {"use": "text"}, "encoder": {"use": "text", "name": name}, "batch_size": 16}
        return Model(Recipe.resolve(settings), Peers.alone())
    model = Model(Recipe.resolve({"encoder": {"use": "timm", "name": name[5:]}, "batch_size": 8}), Peers.alone())
    model.inputs = type(model.inputs)(size=model.towers.encoder.size)  # type: ignore[call-arg]
    return model


def evaluate(run: Run, manifest: str | None, columns: dict[str, str], progress: Progress = quiet) -> dict[str, Any]:
    """Score a run's best weights on its own splits, or on another manifest.

    If that has no splits, its rows are `test`, apart from those whose query was trained on.
    """
    model, known = load_model(run.storage.location), run.splits()
    data, trained_on = _load(model, manifest, columns, progress, strict=True), known[known["split"] == "train"]
    asked, notes = model.recipe.data.slices, []
    slices = data.slices(asked and [name for name in asked if name.lower() in data.manifest])
    if data.digest(model.inputs) == run.record["data_hash"]:
        data = data.with_columns(split=known["split"].to_numpy())
    elif manifest is None:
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

    evaluator = model.recipe.build("evaluator")
    for split in held_out["split"].unique():
        evaluator.check(data, split)
    return measure(evaluator, data, slices + seen, lambda rows: model.embed(rows, progress)) | {"notes": notes}


def embed(
    name: str,
    manifest: str,
    columns: dict[str, str],
    out: Storage,
    overwrite: bool,
    progress: Progress = quiet,
    prompts: tuple[str | None, str | None] = (None, None),
) -> dict[str, Any]:
    """Write a vector for each row and view, in the manifest's order, and a record of how they were made."""
    folder, taken = out.on_disk(), out.refuse_to_replace([RECORD, *VECTORS.values()], overwrite)
    model = load_model(name, *prompts)
    data = _load(model, manifest, columns, progress, strict=False)
    if not (views := [view for view in data.views if view.present.any()]):
        raise InputError(f"{data.manifest.source} has nothing to embed: every query is empty.")
    metric, rows = model.objective.metric, np.arange(len(data))
    with out.locked(), ExitStack() as finish:
        for view in views:
            scratch, file = finish.enter_context(replacing(folder / VECTORS[view.side])), None
            for at, vectors in model.embed_rows(data, view, rows, progress):
                if file is None:
                    file = np.lib.format.open_memmap(scratch, "w+", np.float32, (len(data), *vectors.shape[1:]))
                file[at] = (normalize(vectors, dim=-1) if metric == "cosine" else vectors).cpu().numpy()
        for stale in taken:
            out.delete(stale)
    record: dict[str, Any] = {
        "format": FORMAT,
        "model": redacted(name),
        "manifest": manifest,
        "data_hash": data.digest(model.inputs),
        "metric": metric,
        "files": [VECTORS[view.side] for view in views],
        "empty_cells": sum(int((~view.present).sum()) for view in views),
        "ids": data.manifest.column("id").tolist(),
    }
    if run := run_at(name):  # what `mine` needs in order not to leak
        seen, labels = run.splits(), data.manifest.column("label") if "label" in data.manifest else ()
        seen = seen[seen["content"].isin(data.queries.content) | seen.get("label", seen["id"]).isin(labels)]
        record["trained_on"], record["held_out"] = (part.to_dict("list") for part in parted(seen))
        record["data"] = model.recipe.data.model_dump(
            include={"columns", "holdout", "positive_within", "negative_beyond"}
        )
    out.write(RECORD, to_json(record))
    return record


def parted(splits: pd.DataFrame) -> list[pd.DataFrame]:
    """A run's training rows, and the others."""
    return [splits[(splits["split"] == "train") == side].drop(columns="split") for side in (True, False)]


def _load(model: Model, manifest: str | None, columns: dict[str, str], progress: Progress, strict: bool) -> Dataset:
    """The run's own data or another manifest, with the run's column names wherever they fit."""
    own = model.recipe.data
    settings = own.model_copy(update={"manifest": anchored(manifest) if manifest else own.manifest, "columns": columns})
    return Dataset.load(settings, model.inputs, progress, strict, usual_columns=own.columns)
