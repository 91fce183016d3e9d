"""`hardneg embed`: writes a vector for each row of a manifest, and a record of how they were made."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn.functional import normalize

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.data.verdicts import of_run
from hardneg.experiments.data.views import Progress, View, quiet, text_hash
from hardneg.experiments.inference import trained
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.io.json_files import read_json, to_json
from hardneg.experiments.io.storage import Storage, redacted, replacing_together
from hardneg.experiments.runs.folder import Run
from hardneg.miners import InputError

FORMAT = 2  # of the folder. Format 1 has neither `items` nor `verdicts`
VECTORS = {"query": "queries.npy", "reference": "references.npy"}
RECORD = "embeddings.json"
DTYPE = "<f4"  # little-endian float32

# The data settings of a run that the record keeps, for `mine` to read the manifest as training did.
RECORDED_SETTINGS = {"manifest", "columns", "holdout", "positive_within", "negative_beyond", *trained.TABLE_SETTINGS}

logger = logging.getLogger(__name__)


def embed(
    choice: trained.ModelChoice, given: dict[str, Any], out: Storage, overwrite: bool, progress: Progress = quiet
) -> dict[str, Any]:
    """Write a vector for each row and view, in the manifest's order, and return the record of how they were made.

    The vectors are float32, and of unit length if the model's metric is the cosine. An empty cell gets zeros.

    Args:
        choice: The model.
        given: The settings of `DataSettings` that the user gave, with the `manifest`.
        out: The folder. If the work fails, what it held stays as it was.
        overwrite: Whether earlier vectors may be replaced.
        progress: Is told how far the work is.

    Raises:
        InputError: If the model or the data cannot be loaded, if every cell is empty, or if the folder holds vectors
            that may not be replaced.
    """
    folder = out.on_disk()
    old_files = out.refuse_to_replace([RECORD, *VECTORS.values()], overwrite)
    embedder = trained.load_model(choice)
    data = trained.load_data(embedder, given, progress, items_only=True)
    views = [view for view in data.views if view.present.any()]
    if not views:
        raise InputError(f"{data.manifest.source} has nothing to embed: every query is empty.")
    record = _make_record(choice.name, given["manifest"], embedder, data, views)

    def delete_old_files() -> None:  # so that no kill leaves old vectors beside new ones
        for name in old_files:
            out.delete(name)

    paths = [folder / name for name in (*record["files"], RECORD)]
    with out.locked(), replacing_together(paths, delete_old_files) as scratch_paths:
        *vector_paths, record_path = scratch_paths
        for view, path in zip(views, vector_paths, strict=True):
            logger.info("Embedding the %s column of %d rows.", view.side, len(data))
            _write_vectors(path, embedder, data, view, progress)
        record_path.write_bytes(to_json(record))
    return record


def record_beside(vectors: str | Path) -> dict[str, Any]:
    """Return the record that `embed` left beside this file of vectors, or {} if it did not write the file."""
    path = Path(vectors)
    if path.name not in VECTORS.values() or not path.with_name(RECORD).is_file():
        return {}
    return read_json(Storage(path.parent), RECORD, FORMAT)


def cell_hashes(manifest: Manifest, side: str) -> list[int]:
    """Return a hash of each cell in the column `side`, or [] if there is no such column.

    For a cell that holds a path, this is a hash of the path and not of the file.
    """
    if side not in manifest:
        return []
    return [text_hash(cell) for cell in manifest.column(side)]


def _write_vectors(path: Path, embedder: Embedder, data: Dataset, view: View, progress: Progress) -> None:
    """Write one view's vectors as an .npy file, without holding them all in memory.

    Batches do not come in the rows' order, so each row is written at its own offset. A memory map would be simpler,
    but with one a full disk would kill the process.
    """
    with path.open("wb") as file:
        header_size = None
        for rows, vectors in embedder.embed_batches(data, view, np.arange(len(data)), progress):
            if embedder.metric == "cosine":
                vectors = normalize(vectors, dim=-1)
            array = vectors.cpu().numpy().astype(DTYPE)
            if header_size is None:
                header = {"descr": DTYPE, "fortran_order": False, "shape": (len(data), *array.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
                header_size = file.tell()
                file.truncate(header_size + len(data) * array[0].nbytes)  # this gives empty cells their zeros
            for row, vector in zip(rows.tolist(), array, strict=True):
                file.seek(header_size + row * vector.nbytes)
                file.write(vector.tobytes())


def _make_record(name: str, manifest: str, embedder: Embedder, data: Dataset, views: list[View]) -> dict[str, Any]:
    """Return the content of `embeddings.json`. Its hashes let `mine` check that the vectors fit a manifest."""
    items = {}
    for view in views:
        hashes = {"cells": cell_hashes(data.manifest, view.side)}
        if view.holds_paths:
            hashes["files"] = view.content.tolist()
        items[VECTORS[view.side]] = hashes
    record = {
        "format": FORMAT,
        "model": redacted(name),
        "manifest": manifest,
        "data_hash": data.digest(embedder.inputs),
        "metric": embedder.metric,
        "precision": embedder.precision,
        "files": [VECTORS[view.side] for view in views],
        "empty_cells": sum(int((~view.present).sum()) for view in views),
        "ids": data.manifest.column("id").tolist(),
        "items": items,
    }
    run = trained.run_at(name)
    if run:
        record |= _describe_run(run, embedder, data)
    return record


def _describe_run(run: Run, embedder: Embedder, data: Dataset) -> dict[str, Any]:
    """Return what `mine` must know of a run, so that it leaks no held-out row and mines no reviewed pair again."""
    run_rows = run.splits()
    labels = data.manifest.column("label") if "label" in data.manifest else ()
    shares_query = run_rows["content"].isin(data.queries.content)
    shares_label = run_rows.get("label", run_rows["id"]).isin(labels)
    trained_on, held_out = trained.parted(run_rows[shares_query | shares_label])
    verdicts = of_run(run.verdicts(), run_rows, embedder.inputs.files)
    return {
        "trained_on": trained_on.to_dict("list"),
        "held_out": held_out.to_dict("list"),
        "data": embedder.recipe.data.model_dump(include=RECORDED_SETTINGS),
        "verdicts": None if verdicts is None else verdicts.to_dict("list"),
    }
