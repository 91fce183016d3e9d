"""Loads a trained run or a hub model, and scores a run on a manifest."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from hardneg.experiments import migrations
from hardneg.experiments.config.recipe import DataSettings, Precision, Recipe
from hardneg.experiments.config.request import anchored
from hardneg.experiments.data import ambiguity
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.data.views import Progress
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.io.storage import redacted
from hardneg.experiments.runs import checkpoints
from hardneg.experiments.runs.folder import Run
from hardneg.miners import InputError, Metric
from hardneg.miners.distributed import WorkerGroup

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


def load_model(choice: ModelChoice) -> Embedder:
    """Return a run's best model, or a hub model.

    Raises:
        InputError: If there is none, or if it takes no prompts and is given some.
    """
    run = run_at(choice.name)
    recipe = run.recipe() if run else _hub_recipe(choice)
    if choice.precision:
        hardware = recipe.hardware.model_copy(update={"precision": choice.precision})
        recipe = recipe.model_copy(update={"hardware": hardware})
    embedder = Embedder(recipe, WorkerGroup.single(recipe.hardware.gpus_per_worker != 0))
    if run:
        checkpoints.load_weights(embedder.model, checkpoints.best_weights(run), run)
    else:
        embedder.metric = _published_metric(embedder, choice.name)
    given = {"query_prompt": choice.query_prompt, "reference_prompt": choice.document_prompt}
    if prompts := {key: prompt for key, prompt in given.items() if prompt is not None}:
        if not isinstance(embedder.inputs, Texts):
            raise InputError(f"Prompts go before text, which {redacted(choice.name)} does not read.")
        embedder.inputs = replace(embedder.inputs, **prompts)
    return embedder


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


def _published_metric(embedder: Embedder, name: str) -> Any:
    metric = getattr(embedder.model.towers.encoder, "similarity", "cosine")
    if metric not in get_args(Metric):
        raise InputError(f"{name} compares its vectors by {metric} distance, which hardneg does not search by.")
    return metric


def parted(splits: pd.DataFrame) -> list[pd.DataFrame]:
    """A run's training rows, and the others."""
    return [splits[(splits["split"] == "train") == side].drop(columns="split") for side in (True, False)]


def settings_for(own: DataSettings, given: dict[str, Any]) -> DataSettings:
    """Return a run's data settings with those `given`. What its own table's columns mean holds for no other table."""
    settings = own.model_dump()
    if "manifest" in given and anchored(given["manifest"]) != anchored(own.manifest or ""):
        settings = {name: value for name, value in settings.items() if name not in MEANINGS}
    return DataSettings.model_validate(settings | given)


def load_data(embedder: Embedder, given: dict[str, Any], progress: Progress, items_only: bool = False) -> Dataset:
    """Return the run's own data or another manifest, with the run's column names wherever they fit."""
    own = embedder.recipe.data
    settings = settings_for(own, {"columns": {}} | given)
    settings = settings.model_copy(update={"manifest": settings.manifest and anchored(settings.manifest)})
    return Dataset.load(
        settings, embedder.inputs, progress, not items_only, own.columns, ambiguity.as_option, items_only
    )
