"""The vectors that the user gives, checked against the rows that they are said to be of."""

from pathlib import Path
from typing import Any

import numpy as np

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import SIDES
from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.data.views import View, read_view
from hardneg.experiments.inference import vector_folder
from hardneg.experiments.mining.rows import MiningRows, inputs_for_given
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.experiments.mining.vector_files import VectorRows, mapped
from hardneg.miners import InputError


def given_vectors(source: MiningRows, order: MiningSettings) -> list[VectorRows]:
    """Return each view's vectors. A file has one for each of the table's rows, or for each pair that they make.

    Raises:
        InputError: If the files do not fit the table in number or width, or were made from other rows.
    """
    manifest = source.data.manifest
    paths = [Path(name) for name in (order.queries, order.references) if name]
    corpus = [Path(order.corpus_vectors)] if order.corpus_vectors else []
    widths = {path: mapped(path).shape[1] for path in paths + corpus}
    if len(set(widths.values())) > 1:
        raise InputError(f"The vectors differ in width: {', '.join(f'{n} in {path}' for path, n in widths.items())}.")
    extra = np.arange(len(manifest) - source.own)
    for path in corpus:
        if (count := len(mapped(path))) != len(extra):
            raise InputError(f"{path} has {count:,} vectors, but the corpus has {len(extra):,} rows.")
        if order.checks_input:
            _refuse_other_items(path, source.data[source.own + extra], -1, extra)

    views = []
    for number, path in enumerate(paths):
        count = len(mapped(path))
        if count not in (source.own, source.converted.records):
            raise InputError(f"{path} has {count:,} vectors, but {manifest.source} has {source.own:,} rows.")
        if count < source.own and number:
            raise InputError(f"{path} has {count:,} vectors, but {manifest.source} has {source.own:,} positives.")
        places = np.arange(count) if count == source.own else source.converted.origins
        _refuse_other_ids(path, source)
        if order.checks_input:
            _refuse_other_items(path, source.data[np.arange(source.own)], number, places)
            _refuse_other_table(path, source)
        views.append(VectorRows.of([path, *corpus], np.r_[places, count + extra]))
    return views


def _misplaced(path: Path) -> str:
    return f"{path} has another row's vector in its place, by {vector_folder.RECORD}. Embed this table again."


def _refuse_other_ids(path: Path, source: MiningRows) -> None:
    manifest = source.data.manifest
    ids = vector_folder.record_beside(path).get("ids")
    if ids and len(ids) == len(mapped(path)) == source.own:
        manifest.refuse(manifest.column("id")[: source.own] != np.array(ids, object), _misplaced(path))


def _refuse_other_items(path: Path, rows: Dataset, number: int, places: np.ndarray) -> None:
    """Compares the items that were embedded with those of view `number`, or with the table's other column."""
    items = vector_folder.record_beside(path).get("items", {}).get(path.name)
    view = rows.views[number]
    if not items or view.side not in rows.manifest or len(items["cells"]) != len(mapped(path)):
        return
    then, now = _comparable(items, rows.manifest, view)
    differs = then[places] != now
    if not differs.any():
        return
    other_side = SIDES[view.side == "query"]
    if rows.references is None and np.array(items["cells"])[places].tolist() == vector_folder.cell_hashes(
        rows.manifest, other_side
    ):
        return
    # Where no item is shared, another column was embedded, such as the pictures' captions. Only ids can vouch for it.
    if np.isin(now, then).any() or not rows.manifest.has_ids:
        rows.manifest.refuse(differs, _misplaced(path))


def _comparable(items: dict[str, Any], manifest: Manifest, view: View) -> tuple[np.ndarray, np.ndarray]:
    """Files are known by their bytes, if both sides have seen them, and else by their paths."""
    if not view.holds_paths:
        return np.array(items["cells"]), view.content
    if "files" in items:
        return np.array(items["files"]), view.content
    return np.array(items["cells"]), np.array(vector_folder.cell_hashes(manifest, view.side))


def _refuse_other_table(path: Path, source: MiningRows) -> None:
    """A record of format 1 has no items. Without ids, only the hash of the whole table can vouch for it."""
    record = vector_folder.record_beside(path)
    if record.get("format") != 1 or source.data.manifest.has_ids or "query" not in source.converted.table:
        return
    manifest = Manifest.checked(source.data.manifest.source, source.converted.table)
    views = [read_view(manifest, side, inputs_for_given(manifest, side)) for side in SIDES if side in manifest]
    data = Dataset(manifest, views[0], views[1] if views[1:] else None)
    if data.digest(inputs_for_given(manifest, "query")) != record["data_hash"]:
        raise InputError(
            f"{manifest.source} has changed since {path} was made from it, and has no ids to tell whether its rows "
            "are still in order. Embed it again."
        )
