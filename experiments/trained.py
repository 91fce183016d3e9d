"""Uses a trained run, or a hub model, on a manifest."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn.functional import normalize

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.evaluation import measure
from hardneg.experiments.job import mark_seen
from hardneg.experiments.overrides import anchored
from hardneg.experiments.recipe import Data, Recipe
from hardneg.experiments.runs import Run, to_json
from hardneg.experiments.storage import Storage, redacted, replacing
from hardneg.experiments.training import checkpoints
from hardneg.experiments.training.model import Model
from hardneg.experiments.training.peers import Peers
from hardneg.miners import InputError

FORMAT = 1  # of the folder that `embed` writes
VECTORS = {"query": "queries.npy", "reference": "references.npy"}
RECORD = "embeddings.json"


def load_model(name: str) -> Model:
    """A run's best model, or a hub model: `timm/…` for pictures, and any other name for text."""
    folder = Path(name).expanduser()
    if "://" in name or (folder.is_dir() and not (folder / "config.json").exists()):
        run = Run.open(name)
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
    """Score a run's best weights: on its own splits, or on another manifest, whose rows are test unless it says."""
    model, known = load_model(run.storage.location), run.splits()
    settings = _settings(model.recipe.data, manifest, columns)
    data = Dataset.load(settings, model.inputs, progress)
    slices = data.slices(settings.slices and [name for name in settings.slices if name.lower() in data.manifest])
    if data.digest(model.inputs) == run.record["data_hash"]:
        data = data.with_columns(split=known["split"].to_numpy())
    elif manifest is None:
        raise InputError(f"{settings.manifest} has changed since {run} was trained. To score it anyway, name it.")
    elif "split" not in data.manifest:
        data = data.with_columns(split="test")
    data, seen = mark_seen(data, known["content"][known["split"] == "train"].to_numpy())
    evaluator = model.recipe.build("evaluator")
    if not (held_out := [name for name in ("val", "test") if len(data.split(name))]):
        raise InputError(f"{settings.manifest} has no val or test rows.")
    for name in held_out:
        evaluator.check(data.split(name), name)
    return measure(evaluator, data, slices + seen, lambda rows: model.embed(rows, progress))


def embed(
    name: str, manifest: str, columns: dict[str, str], out: Path, overwrite: bool, progress: Progress = quiet
) -> dict[str, Any]:
    """Write a vector for each row and view, in the manifest's order, and a record of how they were made."""
    storage = Storage(out)
    taken = [file for file in (RECORD, *VECTORS.values()) if file in storage.names()]
    if taken and not overwrite:
        raise InputError(f"{out / taken[0]} exists. Choose another --out, or add --overwrite.")
    model = load_model(name)
    data = Dataset.load(_settings(model.recipe.data, manifest, columns), model.inputs, progress, check_leaks=False)
    metric, rows = model.objective.metric, np.arange(len(data))
    with storage.locked(), ExitStack() as finish:
        for view in data.views:
            scratch, file = finish.enter_context(replacing(out / VECTORS[view.side])), None
            for at, vectors in model.embed_rows(data, view, rows, progress):
                if file is None:
                    file = np.lib.format.open_memmap(scratch, "w+", np.float32, (len(data), *vectors.shape[1:]))
                file[at] = (normalize(vectors) if metric == "cosine" else vectors).cpu().numpy()
        for stale in taken:
            storage.delete(stale)
    record = {
        "format": FORMAT,
        "model": redacted(name),
        "manifest": manifest,
        "data_hash": data.digest(model.inputs),
    }
    record |= {"metric": metric, "files": [VECTORS[view.side] for view in data.views]}
    record |= {"ids": data.manifest.column("id").tolist()}
    storage.write(RECORD, to_json(record))
    return record


def _settings(trained_on: Data, manifest: str | None, columns: dict[str, str]) -> Data:
    """The run's data settings, for another manifest if one is named."""
    if manifest is None:
        return trained_on
    return trained_on.model_copy(update={"manifest": anchored(manifest), "columns": columns or trained_on.columns})
