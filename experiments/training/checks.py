"""Refuses, before any training, whatever would stop a job later. Each check raises `InputError`."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hardneg.experiments.config.recipe import HardwareSettings
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.verdicts import as_list, read_verdicts
from hardneg.experiments.data.views import View
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.inference.loader import load_batches
from hardneg.experiments.runs.folder import VERDICTS
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners import InputError
from hardneg.miners.distributed import WorkerGroup

TRIED_ROWS = 2


def check_job(job: TrainingJob) -> None:
    """Try the evaluator, the planner and the model on the job's data."""
    dataset = job.data.dataset
    train = dataset.split("train")
    for view in train.views:
        train.manifest.refuse(~view.present, f"a training row needs a {view.side}.")
    evaluator = job.recipe.build("evaluator")
    for split in ("val", "test"):
        evaluator.check(dataset, split)
    check_settings(job)
    check_model(Embedder(job.recipe, WorkerGroup.single(use_gpu=False)), train)


def check_settings(job: TrainingJob) -> None:
    """Do the quick part of `check_job`, which builds no model."""
    recipe = job.recipe
    dataset = job.data.dataset
    if dataset.references is None and not recipe.shared_encoder:
        raise InputError("The manifest has no reference column, so set shared_encoder=true.")
    if dataset.references is None and recipe.batch_size < 4:
        raise InputError("With one view, a batch holds pairs, so batch_size must be at least 4.")
    if dataset.manifest.places is None and (recipe.data.positive_within or recipe.data.negative_beyond):
        raise InputError(f"The recipe sets a radius, but {dataset.manifest.source} has no positions.")
    recipe.build("planner").check(job.first_epoch())


def check_same_verdicts(job: TrainingJob) -> None:
    """Refuse a resume whose recipe names other verdicts than those that the run began with."""
    path = job.recipe.data.verdicts
    if path and not Path(path).exists() and path == job.run.recipe().data.verdicts:
        return
    named = read_verdicts(Path(path), job.data.dataset) if path else None
    if as_list(named) != as_list(job.data.verdicts):
        own = "none" if job.data.verdicts is None else f"{job.run}/{VERDICTS}"
        raise InputError(
            f"{job.run} began with other verdicts than data.verdicts={path or 'none'} holds. To train with "
            f"these, choose another --out. To go on with its own, add data.verdicts={own}"
        )


def check_model(embedder: Embedder, data: Dataset) -> None:
    """Encode a few rows, to see that the encoder fits its inputs and the objective. Lazy layers take shape here."""
    model = embedder.model
    name = embedder.recipe.encoder["use"]
    if not any(parameter.requires_grad for parameter in model.towers.parameters()):
        raise InputError(f"The encoder {name} has no parameters to train.")
    for key, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"A checkpoint holds tensors only, but {key} of the encoder {name} is none.")

    few = data[np.arange(min(TRIED_ROWS, len(data)))]
    shapes = [tuple(_encoded(embedder, view).shape) for view in few.views]
    wanted_axes = [4 if model.objective.takes_maps else 2, 2]
    for shape, axes in zip(shapes, wanted_axes, strict=False):
        if len(shape) != axes or shape[0] != len(few) or shape[-1:] != shapes[0][-1:]:
            wanted = "one vector per item"
            if model.objective.takes_maps:
                wanted = "an [H, W, D] map per query and a vector per reference"
            given = " and ".join(map(str, shapes))
            raise InputError(f"The encoder {name} must give {wanted}, but {len(few)} items gave {given}.")
    embedder.embed(few)  # refuses NaN


def _encoded(embedder: Embedder, view: View) -> Tensor:
    name = embedder.recipe.encoder["use"]
    collated = embedder.inputs.collate(view.items(slice(None), embedder.inputs), view.side)
    (batch,) = load_batches(lambda step: collated, 1, HardwareSettings(loader_workers=0), embedder.workers.device)
    try:
        with torch.no_grad():
            output = embedder.model.eval().towers(batch, view.side)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        given = tuple(batch.shape) if isinstance(batch, Tensor) else type(batch).__name__
        raise InputError(f"The encoder {name} fails on {view.side} inputs of {given}: {error}") from error
    if not isinstance(output, Tensor):
        raise InputError(f"The encoder {name} must return a tensor, not {type(output).__name__}.")
    return output
