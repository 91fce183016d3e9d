"""The rows that `mine` works on: the manifest, the negatives that it already lists, and an extra corpus."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import ambiguity, splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.images import Images
from hardneg.experiments.data.inputs import SIDES, Inputs, Texts
from hardneg.experiments.data.manifest import COLUMNS, COMMON_NAMES, Manifest
from hardneg.experiments.data.verdicts import CORPUS
from hardneg.experiments.data.views import ABSENT, Progress, names_files, read_view
from hardneg.experiments.io.tables import read_table
from hardneg.experiments.mining import layouts
from hardneg.experiments.mining.run_splits import RunSplits
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.experiments.mining.vector_files import mapped
from hardneg.miners import InputError

DOCUMENTS = ("reference", "text", "document", "passage", "positive", "answer", "query")  # a corpus's column


class UndecodedFiles(Inputs):
    """Files whose vectors are given. Only their bytes matter, to tell copies apart."""

    def read(self, cell: str, side: Any) -> Any:
        return None


def inputs_for_given(manifest: Manifest, side: str) -> Inputs:
    """How to read a column whose vectors are given."""
    return UndecodedFiles() if names_files(manifest, side) else Texts()


@dataclass(frozen=True)
class MiningRows:
    """The manifest's `own` rows come first. `anchors` and `candidates` are training rows only."""

    data: Dataset
    inputs: Inputs
    converted: layouts.ConvertedTable
    table_as_read: pd.DataFrame
    corpus_as_read: pd.DataFrame | None
    own_count: int
    anchors: np.ndarray
    candidates: np.ndarray
    held_out: np.ndarray

    @classmethod
    def load(
        cls,
        order: MiningSettings,
        settings: DataSettings,
        inputs: Inputs | None,
        progress: Progress,
        run: RunSplits | None,
    ) -> MiningRows:
        """Without `inputs` the vectors are given, and the order says whether there are two views.

        `run` is the one behind the vectors, if any. The rows that it held out take no part, unless the order says so.
        """
        unsplit = False
        corpus = None
        if order.built_in:
            if order.corpus:
                raise InputError(f"{order.manifest} takes no --corpus.")
            data = Dataset.load(settings, inputs := inputs or Images(), progress)
            data = replace(data, references=None) if order.queries and not order.references else data
            converted, own = layouts.ConvertedTable(data.manifest.table, np.arange(len(data)), len(data), []), len(data)
            as_read = converted.table
        else:
            as_read = _read(order, settings)
            converted = layouts.convert(as_read, order, settings)
            table = ambiguity.with_missing_labels(
                converted.table, order.manifest, settings.na_labels, ambiguity.as_option
            )
            absent = ambiguity.absent_columns(settings.columns | order.columns)
            manifest = Manifest.checked(order.manifest, table, absent)
            splits.refuse_leaks(manifest, settings, "--holdout")
            sides = SIDES[: 2 if order.references or (order.model and "reference" in manifest) else 1]
            if order.model and "query" not in manifest:
                raise InputError(f"{order.manifest} has no column 'query'. Name yours with --column query=NAME.")
            inputs = inputs or inputs_for_given(manifest, sides[-1])
            own, unsplit = len(manifest), "split" not in manifest
            spare = converted.spare if order.model else []
            corpus = _read_corpus(order)
            manifest = _extended(manifest, order, corpus, spare, sides[-1], inputs.files, settings.na_labels)
            kinds = [inputs if order.model else inputs_for_given(manifest, side) for side in sides]
            views = [read_view(manifest, side, kind, progress) for side, kind in zip(sides, kinds, strict=True)]
            data = Dataset(manifest, views[0], views[1] if views[1:] else None)
        if run and not unsplit:
            held_out = _roles(data, own, settings)[2]
            run.refuse_seen(data, held_out & (np.arange(len(data)) < own), settings, inputs.files)
        if run and order.held_out != "mine" and (unsplit or order.held_out == "leave-out"):
            split = data.manifest.table.get("split", "train")
            leave_out = run.holds_out(data, own, settings) & (split == "train")
            data = data.with_columns(split=np.where(leave_out, "test", split))
        return cls(data, inputs, converted, as_read, corpus, own, *_roles(data, own, settings))


def _read(order: MiningSettings, settings: DataSettings) -> pd.DataFrame:
    """In a table of one column, a blank line is a row if `embed` gave it a vector."""
    names = (*layouts.NAMES, *COMMON_NAMES)
    table = read_table(Path(order.manifest), COLUMNS, order.columns, settings.columns, names, keep_blank_cells=True)
    return _as_embedded(table, order.queries)


def _read_corpus(order: MiningSettings) -> pd.DataFrame | None:
    if not order.corpus:
        return None
    table = read_table(Path(order.corpus), COLUMNS, other_names=[*DOCUMENTS, "_id"], keep_blank_cells=True)
    return _as_embedded(table, order.corpus_vectors)


def _as_embedded(table: pd.DataFrame, vectors: str | None) -> pd.DataFrame:
    blank = (table == "").all(axis=1)
    if blank.any() and not (vectors and len(mapped(Path(vectors))) == len(table)):
        return table[~blank].reset_index(drop=True)
    return table


def _extended(
    manifest: Manifest,
    order: MiningSettings,
    table: pd.DataFrame | None,
    spare: list[str],
    side: str,
    files: bool,
    na_labels: str,
) -> Manifest:
    """The manifest with further candidates. A column that they lack says nothing about them."""
    parts = [pd.DataFrame({"id": _content_ids(pd.Series(spare), f"{CORPUS}listed-"), side: spare})] if spare else []
    if order.corpus and table is not None:
        path = Path(order.corpus)
        name = next((name for name in DOCUMENTS if name in table), None)
        if order.checks_input and name:
            ambiguity.refuse_lists(table, [name], order.corpus, None)
        table = ambiguity.with_missing_labels(table, order.corpus, na_labels, ambiguity.as_option)
        corpus = Manifest.checked(order.corpus, table.rename(columns={} if "id" in table else {"_id": "id"}), COLUMNS)
        table = corpus.table
        if name:
            table = table if corpus.has_ids else table.assign(id=_content_ids(table[name], ""))
            if files:
                cells = table[name].map(lambda cell: cell and str(path.absolute().parent / cell))
            else:
                cells = ambiguity.titled(table, name) if order.corpus_titles else table[name]
            table = table.drop(columns=list(SIDES), errors="ignore").assign(**{side: cells})
        elif side in manifest:
            raise InputError(f"{path} needs its items in a column named one of {', '.join(DOCUMENTS)}.")
        parts.insert(0, table.assign(id=CORPUS + table["id"]))
    if not parts:
        return manifest
    own = manifest.table.assign(split=manifest.table.get("split", "train"))
    if manifest.places is not None:
        own = own.assign(site=own.get("site", CORPUS + "manifest"))
    for at, part in enumerate(parts):
        neutral: dict[str, Any] = {"split": "train", "label": part["id"], "site": CORPUS + "manifest"}
        if manifest.places is not None and not {"lat", "easting"} & set(part):  # far from everything
            neutral |= dict.fromkeys(["lat", "lon", "easting", "northing"], "0") | {"site": CORPUS}
        parts[at] = part.assign(**{k: v for k, v in neutral.items() if k not in part}).assign(role="gallery")
    table = pd.concat([own, *(part.reindex(columns=own.columns, fill_value="") for part in parts)], ignore_index=True)
    return replace(Manifest.checked(manifest.source, table, COLUMNS), has_ids=manifest.has_ids)


def _content_ids(cells: pd.Series, prefix: str) -> pd.Series:
    """Ids that stay with an item wherever it moves in its file, as verdicts need."""
    ids = cells.map(lambda cell: prefix + hashlib.sha256(cell.encode()).hexdigest()[:12])
    return ids + ids.groupby(ids).cumcount().map(lambda copy: f"#{copy + 1}" if copy else "")


def _roles(data: Dataset, own: int, settings: DataSettings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    manifest, last = data.manifest, data.views[-1]
    held_out = manifest.column("split") != "train" if "split" in manifest else np.zeros(len(data), bool)
    if own < len(data):  # a corpus often holds the held-out rows' items too
        extra, unit = np.arange(len(data)) >= own, splits.held_out_unit(manifest, settings)
        contents = np.stack([view.content for view in data.views])
        theirs = np.setdiff1d(contents[:, held_out], np.append(contents[:, ~held_out & ~extra], ABSENT))
        twins = (
            splits.twins(manifest, unit, np.flatnonzero(extra), np.flatnonzero(held_out), settings.positive_within) >= 0
        )
        held_out |= extra & np.isin(last.content, theirs)
        held_out[own:] |= twins
    role = manifest.table["role"]
    asks = (role != "gallery").to_numpy() & (data.queries.present | ("query" not in manifest))
    serves = last.present if last.side == "reference" and last.side in manifest else (role != "query").to_numpy()
    serves = serves & (last.present | (last.side not in manifest))
    anchors, candidates = np.flatnonzero(asks & ~held_out), np.flatnonzero(serves & ~held_out)
    if not len(anchors) or not len(candidates):
        raise InputError(f"{manifest.source} has no training rows to mine {'from' if len(anchors) else 'for'}.")
    return anchors, candidates, held_out
