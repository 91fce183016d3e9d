"""A model's vectors, which are cached on the disk."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import Progress, View
from hardneg.experiments.mining.source import Source
from hardneg.experiments.mining.spread import Spread
from hardneg.experiments.mining.vector_files import Rows, mapped
from hardneg.experiments.storage import replacing
from hardneg.experiments.training.model import Model
from hardneg.miners import InputError
from hardneg.miners.peers import Peers
from hardneg.models.text import TextEncoder

CHUNK = 2048  # items that are embedded and cached together


def fingerprint(model: Model) -> str:
    """A hash of all that decides the vectors, apart from the items."""
    encoder = model.towers.encoder
    described = [
        {key: value for key, value in model.recipe.encoder.items() if key not in ("name", "trust_remote_code")},
        repr(model.inputs),
        repr(model.towers),
        model.precision,
        encoder.settings() if isinstance(encoder, TextEncoder) else None,
    ]
    digest = hashlib.sha256(json.dumps(described, default=str).encode())
    for weights in model.towers.state_dict().values():
        digest.update(weights.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


class Embedder:
    def __init__(self, model: Model) -> None:
        model.peers = Peers.alone()
        self.model = model.to(model.peers.device)

    def __call__(self, data: Dataset) -> np.ndarray:
        vectors = self.model.embed_share(data)[0]
        if vectors.ndim != 2:
            raise InputError("This model gives a map for each query, and mining needs one vector.")
        return vectors.cpu().numpy()


def embedded(source: Source, model: Model, cache: Path, spread: Spread, progress: Progress) -> list[Rows]:
    """Each distinct item of the training rows is embedded once. Chunks are named by the model and their items."""
    data, name, views, missing = source.data, fingerprint(model), [], {}
    needs = [source.anchors, source.candidates]
    for view, rows in zip(data.views, needs if data.references else [np.union1d(*needs)], strict=True):
        _, firsts, place = np.unique(view.index[rows], return_index=True, return_inverse=True)
        items, places, files = rows[firsts], np.full(len(data), -1), []
        places[rows] = place
        for chunk in np.split(items, range(CHUNK, len(items), CHUNK)):
            keys = (view.content[chunk] if source.inputs.files else view.values[view.index[chunk]]).tolist()
            files.append(cache / f"{hashlib.sha256(json.dumps([name, view.side, keys]).encode()).hexdigest()[:32]}.npy")
            if not _holds(files[-1], len(chunk)):
                missing[files[-1]] = view, chunk
        views.append((files, places))
    tasks = (_alone(data, *chunk) for chunk in missing.values())
    for done, (file, vectors) in enumerate(zip(missing, spread(Embedder, (model,), tasks), strict=True), 1):
        with replacing(file) as scratch, scratch.open("wb") as out:
            np.save(out, vectors)
        progress("embedding", done, len(missing))
    return [Rows.of(*view) for view in views]


def _holds(file: Path, count: int) -> bool:
    try:
        return len(mapped(file)) == count
    except InputError:
        return False


def _alone(data: Dataset, view: View, rows: np.ndarray) -> Dataset:
    """These rows of one view, without the others' items, to be sent to a worker."""
    return Dataset(data.manifest[rows], view.compact(rows), None)
