"""A model's vectors, which are cached on the disk."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import Progress, View
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.io.storage import replacing
from hardneg.experiments.mining.executor import Executor
from hardneg.experiments.mining.rows import MiningRows
from hardneg.experiments.mining.vector_files import VectorRows, mapped
from hardneg.miners import InputError
from hardneg.miners.distributed import WorkerGroup
from hardneg.models.encoders.text import TextEncoder

CHUNK = 2048  # items that are embedded and cached together


def fingerprint(embedder: Embedder) -> str:
    """A hash of all that decides the vectors, apart from the items."""
    encoder = embedder.model.towers.encoder
    described = [
        {key: value for key, value in embedder.recipe.encoder.items() if key not in ("name", "trust_remote_code")},
        repr(embedder.inputs),
        repr(embedder.model.towers),
        embedder.precision,
        encoder.settings() if isinstance(encoder, TextEncoder) else None,
    ]
    digest = hashlib.sha256(json.dumps(described, default=str).encode())
    for weights in embedder.model.towers.state_dict().values():
        digest.update(weights.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


class EmbeddingWorker:
    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        embedder.move_to(WorkerGroup.single())

    def __call__(self, data: Dataset) -> np.ndarray:
        vectors = self.embedder.embed_view(data, data.queries, np.arange(len(data)))
        if vectors.ndim != 2:
            raise InputError("This model gives a map for each query, and mining needs one vector.")
        return vectors.cpu().numpy()


def embedded(
    source: MiningRows, embedder: Embedder, cache: Path, spread: Executor, progress: Progress
) -> list[VectorRows]:
    """Each distinct item of the training rows is embedded once. Chunks are named by the model and their items."""
    data, name, views, missing = source.data, fingerprint(embedder), [], {}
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
    for done, (file, vectors) in enumerate(zip(missing, spread(EmbeddingWorker, (embedder,), tasks), strict=True), 1):
        with replacing(file) as scratch, scratch.open("wb") as out:
            np.save(out, vectors)
        progress("embedding", done, len(missing))
    return [VectorRows.of(*view) for view in views]


def _holds(file: Path, count: int) -> bool:
    try:
        return len(mapped(file)) == count
    except InputError:
        return False


def _alone(data: Dataset, view: View, rows: np.ndarray) -> Dataset:
    """These rows of one view, without the others' items, to be sent to a worker."""
    return Dataset(data.manifest[rows], view.compact(rows), None)
