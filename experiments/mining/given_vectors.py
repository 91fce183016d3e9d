"""Opens the vectors that the user gives, and checks that they belong to the table's rows.

`hardneg embed` leaves a record beside its vectors, with the rows' ids and a hash of each item. The items are the best
evidence. If the record shares none with the table, another column was embedded, such as the pictures' captions. Then
the ids must vouch for the order, or that other column. A record of format 1 has no items, only the ids and a hash of
the whole table. Vectors without a record are taken on trust.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data import ambiguity
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import SIDES
from hardneg.experiments.data.manifest import COLUMNS, Manifest
from hardneg.experiments.data.views import View, read_view, text_hash
from hardneg.experiments.inference import vector_folder
from hardneg.experiments.io.table_files import column_name
from hardneg.experiments.mining.corpus import DOCUMENTS
from hardneg.experiments.mining.rows import MiningRows, inputs_for_given
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.experiments.mining.vector_files import VectorRows, open_vectors
from hardneg.miners import InputError

Record = dict[str, Any]  # as `vector_folder.record_beside` returns it


def given_vectors(rows: MiningRows, settings: MiningSettings) -> list[VectorRows]:
    """Return each view's vectors. A file has one for each of the table's rows, or for each pair that they make.

    Raises:
        InputError: If the files do not fit the table in number or width, or were made from other rows.
    """
    paths = [Path(name) for name in (settings.queries, settings.references) if name]
    corpus_paths = [Path(settings.corpus_vectors)] if settings.corpus_vectors else []
    _refuse_unequal_widths(paths + corpus_paths)
    corpus_size = len(rows.data) - rows.own_count
    for path in corpus_paths:
        count = len(open_vectors(path))
        if count != corpus_size:
            raise InputError(f"{path} has {count:,} vectors, but the corpus has {corpus_size:,} rows.")
        if settings.checks_input:
            _check_corpus_vectors(path, rows, str(settings.corpus))

    vectors_by_view = []
    for view_number, path in enumerate(paths):
        count = len(open_vectors(path))
        positions = _positions_in_file(path, count, rows, view_number)
        record = vector_folder.record_beside(path)
        _refuse_other_ids(path, record, rows)
        if settings.checks_input:
            _check_table_vectors(path, record, rows, view_number, positions)
        corpus_positions = count + np.arange(corpus_size)
        vectors_by_view.append(VectorRows.of([path, *corpus_paths], np.r_[positions, corpus_positions]))
    return vectors_by_view


def _refuse_unequal_widths(paths: list[Path]) -> None:
    widths = {path: open_vectors(path).shape[1] for path in paths}
    if len(set(widths.values())) > 1:
        listing = ", ".join(f"{width} in {path}" for path, width in widths.items())
        raise InputError(f"The vectors differ in width: {listing}.")


def _positions_in_file(path: Path, count: int, rows: MiningRows, view_number: int) -> np.ndarray:
    """Return where each of the table's own rows has its vector, in a file of `count` vectors."""
    table_name = rows.data.manifest.source
    if count not in (rows.own_count, rows.converted.file_rows):
        raise InputError(f"{path} has {count:,} vectors, but {table_name} has {rows.own_count:,} rows.")
    if count < rows.own_count and view_number > 0:
        raise InputError(f"{path} has {count:,} vectors, but {table_name} has {rows.own_count:,} positives.")
    return np.arange(count) if count == rows.own_count else rows.converted.origins


def _misplaced(path: Path) -> str:
    return f"{path} has another row's vector in its place, by {vector_folder.RECORD}. Embed this table again."


def _refuse_other_ids(path: Path, record: Record, rows: MiningRows) -> None:
    manifest = rows.data.manifest
    ids = record.get("ids")
    if ids and len(ids) == len(open_vectors(path)) == rows.own_count:
        manifest.refuse(manifest.column("id")[: rows.own_count] != np.array(ids, object), _misplaced(path))


def _check_table_vectors(path: Path, record: Record, rows: MiningRows, view_number: int, positions: np.ndarray) -> None:
    """Refuse vectors that were not made from the table's own rows, in their present order."""
    data = rows.data[np.arange(rows.own_count)]
    tables = [rows.converted.table, rows.table_as_read]
    if record.get("format") == 1:
        if "query" in rows.converted.table and not _ids_vouch(record, tables):
            renames = dict(zip(map(column_name, rows.converted.names), SIDES, strict=True))
            readings = [rows.converted.table, rows.table_as_read, rows.table_as_read.rename(columns=renames)]
            _refuse_other_data_hash(path, record, data.manifest.source, readings)
        return

    differs = _compare_items(path, record, data, data.views[view_number], positions)
    if differs is None or not differs.any():
        return
    if data.manifest.has_ids and (_ids_vouch(record, tables) or _has_embedded_column(path, record, tables)):
        return
    data.manifest.refuse(differs, _misplaced(path))


def _check_corpus_vectors(path: Path, rows: MiningRows, corpus_name: str) -> None:
    """Refuse vectors that were not made from the corpus's rows, in their present order."""
    record = vector_folder.record_beside(path)
    corpus = rows.corpus_as_read
    if not record or corpus is None:
        return
    data = rows.data[np.arange(rows.own_count, len(rows.data))]
    differs = _compare_items(path, record, data, data.views[-1], np.arange(len(data)))
    if differs is not None and not differs.any():
        return

    recorded_ids = record.get("ids", [])
    if "id" not in corpus and "_id" in corpus and not _only_count_rows(recorded_ids):
        corpus = corpus.rename(columns={"_id": "id"})  # as `embed --column id=_id` read it
    if "id" in corpus and len(recorded_ids) == len(corpus):
        data.manifest.refuse(corpus["id"].to_numpy(object) != np.array(recorded_ids, object), _misplaced(path))
    if _ids_vouch(record, [corpus]):
        return
    if record["format"] == 1:
        _refuse_other_data_hash(path, record, corpus_name, _readings_of_corpus(corpus))
    elif differs is not None and not _has_embedded_column(path, record, [corpus]):
        data.manifest.refuse(differs, _misplaced(path))


def _compare_items(path: Path, record: Record, data: Dataset, view: View, positions: np.ndarray) -> np.ndarray | None:
    """Return which rows' items are not those that were embedded: none or all. None means that it cannot be told.

    Raises:
        InputError: If only some differ, or the items are in another order.
    """
    items = record.get("items", {}).get(path.name)
    if not items or view.side not in data.manifest or len(items["cells"]) != len(open_vectors(path)):
        return None
    embedded, current = _comparable_hashes(items, data.manifest, view)
    differs = embedded[positions] != current
    if not differs.any():
        return differs
    if data.references is None:  # the vectors of the references may serve as the only view
        other_side = "reference" if view.side == "query" else "query"
        if np.array(items["cells"])[positions].tolist() == vector_folder.cell_hashes(data.manifest, other_side):
            return np.zeros_like(differs)
    if np.isin(current, embedded).any():
        data.manifest.refuse(differs, _misplaced(path))
    return differs


def _comparable_hashes(items: dict[str, Any], manifest: Manifest, view: View) -> tuple[np.ndarray, np.ndarray]:
    """Return the record's hashes and the view's. Files are known by their bytes if both have them, else by path."""
    if not view.holds_paths:
        return np.array(items["cells"]), view.content
    if "files" in items:
        return np.array(items["files"]), view.content
    return np.array(items["cells"]), np.array(vector_folder.cell_hashes(manifest, view.side))


def _ids_vouch(record: Record, tables: Iterable[pd.DataFrame]) -> bool:
    """Return whether one of the tables has the record's ids, and these say more than where a row stands."""
    ids = record.get("ids", [])
    return not _only_count_rows(ids) and any("id" in table and table["id"].tolist() == ids for table in tables)


def _only_count_rows(ids: Sequence[str]) -> bool:
    """Return whether the ids are 0, 1, 2 or 1, 2, 3, padded or not. Such ids may have been refilled after a sort."""
    return any(
        all(cell.lstrip("0") == str(number).lstrip("0") for number, cell in enumerate(ids, first)) for first in (0, 1)
    )


def _has_embedded_column(path: Path, record: Record, tables: Iterable[pd.DataFrame]) -> bool:
    """Return whether some column, with or without its titles, holds the cells that were embedded, in their order."""
    embedded = record["items"][path.name]["cells"]
    for table in tables:
        if len(table) != len(embedded):
            continue
        for name in table.columns.drop("id", errors="ignore"):
            for cells in (table[name], ambiguity.titled(table, name)):
                if all(text_hash(cell) == hashed for cell, hashed in zip(cells, embedded, strict=True)):
                    return True
    return False


def _readings_of_corpus(corpus: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield the corpus under each naming of its columns that `embed` may have been given. Format 1 does not say."""
    for table in (corpus, corpus.rename(columns={"_id": "id"})):
        yield table
        for name in corpus.columns.intersection(list(DOCUMENTS)):
            for side in SIDES:
                yield table.rename(columns={name: side})


def _refuse_other_data_hash(path: Path, record: Record, table_name: str, readings: Iterable[pd.DataFrame]) -> None:
    """Refuse unless one reading of the table has the hash in a record of format 1."""
    for table in readings:
        has_items = any(side in table for side in SIDES)
        if has_items and table.columns.is_unique and _data_hash(table_name, table) == record["data_hash"]:
            return
    raise InputError(
        f"{table_name} has changed since {path} was made from it, and has no ids to tell whether its rows "
        "are still in order. Embed it again."
    )


def _data_hash(table_name: str, table: pd.DataFrame) -> str:
    manifest = Manifest.checked(table_name, table, COLUMNS)
    queries = read_view(manifest, "query", inputs_for_given(manifest, "query"))
    references = None
    if "reference" in manifest:
        references = read_view(manifest, "reference", inputs_for_given(manifest, "reference"))
    inputs = inputs_for_given(manifest, "query" if "query" in manifest else "reference")
    return Dataset(manifest, queries, references).digest(inputs)
