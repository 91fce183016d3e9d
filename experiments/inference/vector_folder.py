"""`hardneg embed`: writes a vector for each row of a manifest, and a record of whose they are."""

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


def embed(
    choice: trained.ModelChoice, given: dict[str, Any], out: Storage, overwrite: bool, progress: Progress = quiet
) -> dict[str, Any]:
    """Write a vector for each row and view, in the manifest's order, and return the record of how they were made.

    Args:
        choice: The model.
        given: The settings of `Data` that the user gave, with the `manifest`.
        out: The folder. If the work fails, what it held stays as it was.
        overwrite: Whether earlier vectors may be replaced.
        progress: Is told how far the work is.
    """
    folder = out.on_disk()
    taken = out.refuse_to_replace([RECORD, *VECTORS.values()], overwrite)
    embedder = trained.load_model(choice)
    data = trained.load_data(embedder, given, progress, items_only=True)
    views = [view for view in data.views if view.present.any()]
    if not views:
        raise InputError(f"{data.manifest.source} has nothing to embed: every query is empty.")
    record = _record(choice.name, given["manifest"], embedder, data, views)

    def delete_old_files() -> None:  # so that no kill leaves old vectors beside new ones
        for name in taken:
            out.delete(name)

    paths = [folder / name for name in (*record["files"], RECORD)]
    with out.locked(), replacing_together(paths, delete_old_files) as scratches:
        for view, scratch in zip(views, scratches, strict=False):
            _write_vectors(scratch, embedder, data, view, progress)
        scratches[-1].write_bytes(to_json(record))
    return record


def record_beside(vectors: str | Path) -> dict[str, Any]:
    """Return the record that `embed` left beside this file of vectors, or nothing if it did not write the file."""
    path = Path(vectors)
    if path.name not in VECTORS.values() or not path.with_name(RECORD).is_file():
        return {}
    return read_json(Storage(path.parent), RECORD, FORMAT)


def cell_hashes(manifest: Manifest, side: str) -> list[int]:
    """Return a hash of each cell's own text, be it a text or a path."""
    return [text_hash(cell) for cell in manifest.column(side)] if side in manifest else []


def _write_vectors(path: Path, embedder: Embedder, data: Dataset, view: View, progress: Progress) -> None:
    """Each row is written at its place. With a memory map, a full disk would kill the process."""
    with path.open("wb") as file:
        start = None
        for rows, vectors in embedder.embed_batches(data, view, np.arange(len(data)), progress):
            if embedder.metric == "cosine":
                vectors = normalize(vectors, dim=-1)
            array = vectors.cpu().numpy().astype("<f4")
            if start is None:
                header = {"descr": "<f4", "fortran_order": False, "shape": (len(data), *array.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
                start = file.tell()
                file.truncate(start + len(data) * array[0].nbytes)
            for row, vector in zip(rows.tolist(), array, strict=True):
                file.seek(start + row * vector.nbytes)
                file.write(vector.tobytes())


def _record(name: str, manifest: str, embedder: Embedder, data: Dataset, views: list[View]) -> dict[str, Any]:
    items = {}
    for view in views:
        items[VECTORS[view.side]] = {"cells": cell_hashes(data.manifest, view.side)}
        if view.holds_paths:
            items[VECTORS[view.side]]["files"] = view.content.tolist()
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
    return record | (_about_run(run, embedder, data) if run else {})


def _about_run(run: Run, embedder: Embedder, data: Dataset) -> dict[str, Any]:
    """What `mine` needs in order not to leak, and not to mine reviewed pairs again."""
    seen = run.splits()
    labels = data.manifest.column("label") if "label" in data.manifest else ()
    seen = seen[seen["content"].isin(data.queries.content) | seen.get("label", seen["id"]).isin(labels)]
    trained_on, held_out = (part.to_dict("list") for part in trained.parted(seen))
    settings = {"manifest", "columns", "holdout", "positive_within", "negative_beyond", *trained.MEANINGS}
    verdicts = of_run(run.verdicts(), run.splits(), embedder.inputs.files)
    return {
        "trained_on": trained_on,
        "held_out": held_out,
        "data": embedder.recipe.data.model_dump(include=settings),
        "verdicts": None if verdicts is None else verdicts.to_dict("list"),
    }
