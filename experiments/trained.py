"""Loads a trained run or a hub model, and scores a run on a manifest."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from hardneg.experiments import migrations
from hardneg.experiments.data import meanings
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.evaluation import gallery_sizes, measure
from hardneg.experiments.job import SEEN, mark_seen
from hardneg.experiments.overrides import anchored
from hardneg.experiments.recipe import Data, Precision, Recipe
from hardneg.experiments.runs import Run
from hardneg.experiments.storage import redacted
from hardneg.experiments.training import checkpoints
from hardneg.experiments.training.model import Model
from hardneg.miners import InputError, Metric
from hardneg.miners.peers import Peers

MEANINGS = tuple(migrations.DATA_OF_FORMAT_1)  # the settings that say what one table's columns mean


@dataclass(frozen=True)
class ModelChoice:
    """A model, and how to run it.

    Attributes:
        name: A run's folder, `timm/NAME` for pictures, or any other hub name or folder for text.
        query_prompt: Replaces the model's own prompt for queries.
        document_prompt: Replaces its prompt for references.
        precision: By default, that of the run's recipe, or `auto`.
        trust_remote_code: Whether a hub model may run the Python code that comes with it.
        as_published: False runs a hub model as hardneg did when it wrote records of format 1.
    """

    name: str
    query_prompt: str | None = None
    document_prompt: str | None = None
    precision: Precision | None = None
    trust_remote_code: bool = False
    as_published: bool = True


def load_model(choice: ModelChoice) -> Model:
    """Return a run's best model, or a hub model.

    Raises:
        InputError: If there is none, or if it takes no prompts and is given some.
    """
    run = run_at(choice.name)
    recipe = run.recipe() if run else _hub_recipe(choice)
    if choice.precision:
        hardware = recipe.hardware.model_copy(update={"precision": choice.precision})
        recipe = recipe.model_copy(update={"hardware": hardware})
    model = Model(recipe, Peers.alone(recipe.hardware.gpus_per_worker != 0))
    if run:
        checkpoints.load_weights(model, checkpoints.best_weights(run), run)
    else:
        model.objective.metric = _published_metric(model, choice.name)
    given = {"query_prompt": choice.query_prompt, "reference_prompt": choice.document_prompt}
    if prompts := {key: prompt for key, prompt in given.items() if prompt is not None}:
        if not isinstance(model.inputs, Texts):
            raise InputError(f"Prompts go before text, which {redacted(choice.name)} does not read.")
        model.inputs = replace(model.inputs, **prompts)
    return model


def run_at(name: str) -> Run | None:
    """None for a hub model, by name or in a folder."""
    folder = Path(name).expanduser()
    is_model = (folder / "config.json").exists() or (folder / "modules.json").exists()
    return Run.open(name) if "://" in name or (folder.is_dir() and not is_model) else None


def _hub_recipe(choice: ModelChoice) -> Recipe:
    name = choice.name
    folder = Path(name).expanduser()
    if not folder.is_dir() and (name.startswith((".", "/", "~")) or ("/" in name and folder.parent.is_dir())):
        raise InputError(f"There is no folder {name}.")
    settings: dict[str, Any]
    if name.startswith("timm/"):
        settings = {"encoder": {"use": "timm", "name": name.removeprefix("timm/")}, "batch_size": 8}
        settings["inputs"] = {"use": "images", "size": Recipe.resolve(settings).build("inputs").shape("reference")}
    else:
        encoder = {"use": "text", "name": str(folder), "trust_remote_code": choice.trust_remote_code}
        settings = {"inputs": {"use": "text"}, "encoder": encoder, "batch_size": 16}
    return Recipe.resolve(settings if choice.as_published else migrations.recipe(settings, 1))


def _published_metric(model: Model, name: str) -> Any:
    metric = getattr(model.towers.encoder, "similarity", "cosine")
    if metric not in get_args(Metric):
        raise InputError(f"{name} compares its vectors by {metric} distance, which hardneg does not search by.")
    return metric


def evaluate(choice: ModelChoice, given: dict[str, Any], progress: Progress = quiet) -> dict[str, Any]:
    """Score a run's best weights on its own splits, or on another manifest.

    If that has no splits, its rows are `test`, apart from those whose query was trained on.

    Args:
        choice: The run.
        given: The settings of `Data` that the user gave, such as `manifest` and `columns`.
        progress: Is told how far the work is.
    """
    run = Run.open(choice.name)
    model, known = load_model(choice), run.splits()
    data, trained_on = load_data(model, given, progress), known[known["split"] == "train"]
    asked, notes = model.recipe.data.slices, []
    slices = data.slices(asked and [name for name in asked if name.lower() in data.manifest])
    if data.digest(model.inputs) == run.record["data_hash"]:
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

    evaluator = model.recipe.build("evaluator")
    for split in held_out["split"].unique():
        evaluator.check(data, split)
    result = measure(evaluator, data, slices + seen, lambda rows: model.embed(rows, progress))
    return result | {"galleries": gallery_sizes(evaluator, data), "notes": notes}


def parted(splits: pd.DataFrame) -> list[pd.DataFrame]:
    """A run's training rows, and the others."""
    return [splits[(splits["split"] == "train") == side].drop(columns="split") for side in (True, False)]


def settings_for(own: Data, given: dict[str, Any]) -> Data:
    """Return a run's data settings with those `given`. What its own table's columns mean holds for no other table."""
    settings = own.model_dump()
    if "manifest" in given and anchored(given["manifest"]) != anchored(own.manifest or ""):
        settings = {name: value for name, value in settings.items() if name not in MEANINGS}
    return Data.model_validate(settings | given)


def load_data(model: Model, given: dict[str, Any], progress: Progress, items_only: bool = False) -> Dataset:
    """Return the run's own data or another manifest, with the run's column names wherever they fit."""
    own = model.recipe.data
    settings = settings_for(own, {"columns": {}} | given)
    settings = settings.model_copy(update={"manifest": settings.manifest and anchored(settings.manifest)})
    return Dataset.load(settings, model.inputs, progress, not items_only, own.columns, meanings.as_option, items_only)
