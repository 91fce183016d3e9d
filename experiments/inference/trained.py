"""Loads a trained run or a hub model, and the data that it is to embed."""

import logging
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

TABLE_SETTINGS = tuple(migrations.DATA_OF_FORMAT_1)  # the data settings that say what one table's columns mean

# The `batch_size` in the recipe of a hub model. `Embedder` encodes several such batches at once.
HUB_IMAGE_BATCH_SIZE = 8
HUB_TEXT_BATCH_SIZE = 16

logger = logging.getLogger(__name__)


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
    """Return a run's best model, or a hub model, in this process and on a GPU if there is one.

    Raises:
        InputError: If there is no such model, or if it takes no prompts and is given some.
    """
    run = run_at(choice.name)
    logger.info("Loading %s as a %s.", redacted(choice.name), "run" if run else "hub model")
    recipe = run.recipe() if run else _hub_recipe(choice)
    if choice.precision:
        hardware = recipe.hardware.model_copy(update={"precision": choice.precision})
        recipe = recipe.model_copy(update={"hardware": hardware})

    may_use_gpu = recipe.hardware.gpus_per_worker != 0
    embedder = Embedder(recipe, WorkerGroup.single(may_use_gpu))
    if run:
        checkpoints.load_weights(embedder.model, checkpoints.best_weights(run), run)
    else:
        embedder.metric = _published_metric(embedder, choice.name)
    _replace_prompts(embedder, choice)
    return embedder


def run_at(name: str) -> Run | None:
    """Return the run that a model's `name` stands for, or None if it is a hub model, by name or in a folder.

    Raises:
        InputError: If it names a folder or a URI that holds neither.
    """
    folder = Path(name).expanduser()
    is_hub_folder = (folder / "config.json").exists() or (folder / "modules.json").exists()
    if "://" in name or (folder.is_dir() and not is_hub_folder):
        return Run.open(name)
    return None


def parted(splits: pd.DataFrame) -> list[pd.DataFrame]:
    """Divide the table of `Run.splits` into its training rows and all the others, each without the `split` column."""
    is_training = splits["split"] == "train"
    rows = splits.drop(columns="split")
    return [rows[is_training], rows[~is_training]]


def settings_for(run_settings: DataSettings, given: dict[str, Any]) -> DataSettings:
    """Return a run's data settings, overridden by those that the user has `given`.

    If they name another manifest, the run's `TABLE_SETTINGS` are dropped, because they describe its own table only.
    """
    settings = run_settings.model_dump()
    if "manifest" in given and anchored(given["manifest"]) != anchored(run_settings.manifest or ""):
        settings = {name: value for name, value in settings.items() if name not in TABLE_SETTINGS}
    return DataSettings.model_validate(settings | given)


def load_data(embedder: Embedder, given: dict[str, Any], progress: Progress, items_only: bool = False) -> Dataset:
    """Return the run's own data or another manifest, with the run's column names wherever they fit.

    Args:
        embedder: The model. Its recipe has the run's data settings, and its inputs read the items.
        given: The settings of `DataSettings` that the user gave, such as `manifest` and `columns`.
        progress: Is told how far the reading of files is.
        items_only: True if the items will only be embedded. Leaks and empty cells are then let through.

    Raises:
        InputError: If the manifest, or a file that it names, cannot be read or could be misread.
    """
    run_settings = embedder.recipe.data
    settings = settings_for(run_settings, {"columns": {}} | given)
    if settings.manifest:
        settings = settings.model_copy(update={"manifest": anchored(settings.manifest)})
    return Dataset.load(
        settings,
        embedder.inputs,
        progress,
        strict=not items_only,
        usual_columns=run_settings.columns,
        spell=ambiguity.as_option,
        items_only=items_only,
    )


def _hub_recipe(choice: ModelChoice) -> Recipe:
    """Return a recipe whose encoder is the hub model."""
    name = choice.name
    folder = Path(name).expanduser()
    if not folder.is_dir():
        looks_like_path = name.startswith((".", "/", "~")) or ("/" in name and folder.parent.is_dir())
        if looks_like_path:
            raise InputError(f"There is no folder {name}.")

    settings: dict[str, Any]
    if name.startswith("timm/"):
        settings = {"encoder": {"use": "timm", "name": name.removeprefix("timm/")}, "batch_size": HUB_IMAGE_BATCH_SIZE}
        # The model's own size is written out, so that the migration below does not fill in another.
        size = Recipe.resolve(settings).build("inputs").shape("reference")
        settings["inputs"] = {"use": "images", "size": size}
    else:
        encoder = {"use": "text", "name": str(folder), "trust_remote_code": choice.trust_remote_code}
        settings = {"inputs": {"use": "text"}, "encoder": encoder, "batch_size": HUB_TEXT_BATCH_SIZE}
    if not choice.as_published:
        settings = migrations.recipe(settings, 1)
    return Recipe.resolve(settings)


def _published_metric(embedder: Embedder, name: str) -> Any:
    """Return the metric that a hub model was published with."""
    metric = getattr(embedder.model.towers.encoder, "similarity", "cosine")
    if metric not in get_args(Metric):
        raise InputError(f"{name} compares its vectors by {metric} distance, which hardneg does not search by.")
    return metric


def _replace_prompts(embedder: Embedder, choice: ModelChoice) -> None:
    """Put the prompts that the user gave in place of the model's own."""
    prompts = {}
    if choice.query_prompt is not None:
        prompts["query_prompt"] = choice.query_prompt
    if choice.document_prompt is not None:
        prompts["reference_prompt"] = choice.document_prompt
    if not prompts:
        return
    if not isinstance(embedder.inputs, Texts):
        raise InputError(f"Prompts go before text, which {redacted(choice.name)} does not read.")
    embedder.inputs = replace(embedder.inputs, **prompts)
