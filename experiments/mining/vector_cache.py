"""Embeds the rows with a model, and caches the vectors on the disk."""

import hashlib
import json
import logging
from pathlib import Path

import numpy as np
import torch

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import Progress, View
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.io.storage import replacing
from hardneg.experiments.mining.executor import Executor
from hardneg.experiments.mining.rows import MiningRows
from hardneg.experiments.mining.vector_files import VectorRows, open_vectors
from hardneg.miners import InputError
from hardneg.miners.distributed import WorkerGroup
from hardneg.models.encoders.text import TextEncoder

CHUNK = 2048  # items that are embedded and cached together

logger = logging.getLogger(__name__)


def fingerprint(embedder: Embedder) -> str:
    """Return a hash of all that decides the vectors, apart from the items."""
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
    """Embeds chunks of items for an `Executor`. It moves the `embedder` to its own device."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        embedder.move_to(WorkerGroup.single())

    def __call__(self, data: Dataset) -> np.ndarray:
        """Return the [N, D] vectors of the only view in `data`.

        Raises:
            InputError: If the model gives more than one vector for an item.
        """
        vectors = self.embedder.embed_view(data, data.queries, np.arange(len(data)))
        if vectors.ndim != 2:
            raise InputError("This model gives a map for each query, and mining needs one vector.")
        return vectors.cpu().numpy()


def embed_rows(
    rows: MiningRows, embedder: Embedder, cache: Path, executor: Executor, progress: Progress
) -> list[VectorRows]:
    """Return each view's vectors. Each distinct item of the anchors and the candidates is embedded once.

    Args:
        rows: The rows to mine.
        embedder: The model.
        cache: The folder of the chunks. Each is named by the model and its items, and is embedded only if missing.
        executor: Does the embedding.
        progress: Is told of each finished chunk.
    """
    data = rows.data
    model_hash = fingerprint(embedder)
    needed_by_view = [rows.anchors, rows.candidates]
    if not data.references:
        needed_by_view = [np.union1d(rows.anchors, rows.candidates)]

    files_and_positions = []
    missing = {}
    for view, needed in zip(data.views, needed_by_view, strict=True):
        _, firsts, inverse = np.unique(view.index[needed], return_index=True, return_inverse=True)
        distinct_rows = needed[firsts]
        positions = np.full(len(data), -1)
        positions[needed] = inverse
        files = []
        for chunk in np.split(distinct_rows, range(CHUNK, len(distinct_rows), CHUNK)):
            file = cache / _chunk_name(model_hash, view, chunk, rows.inputs.files)
            files.append(file)
            if not _is_cached(file, len(chunk)):
                missing[file] = (view, chunk)
        files_and_positions.append((files, positions))

    logger.info("Embedding the %d chunks that are not in %s, in %s.", len(missing), cache, embedder.precision)
    tasks = (_chunk_dataset(data, view, chunk) for view, chunk in missing.values())
    results = executor(EmbeddingWorker, (embedder,), tasks)
    for done, (file, vectors) in enumerate(zip(missing, results, strict=True), 1):
        with replacing(file) as scratch, scratch.open("wb") as out:
            np.save(out, vectors)
        progress("embedding", done, len(missing))
    return [VectorRows.of(files, positions) for files, positions in files_and_positions]


def _chunk_name(model_hash: str, view: View, chunk: np.ndarray, holds_paths: bool) -> str:
    # A text's `content` folds case and spaces, which may matter to a model, so a text stands for itself.
    keys = view.content[chunk] if holds_paths else view.values[view.index[chunk]]
    digest = hashlib.sha256(json.dumps([model_hash, view.side, keys.tolist()]).encode())
    return f"{digest.hexdigest()[:32]}.npy"


def _is_cached(file: Path, count: int) -> bool:
    try:
        return len(open_vectors(file)) == count
    except InputError:
        return False


def _chunk_dataset(data: Dataset, view: View, chunk: np.ndarray) -> Dataset:
    """Return these rows of one view without the other rows' items, to be sent to a worker."""
    return Dataset(data.manifest[chunk], view.compact(chunk), None)
