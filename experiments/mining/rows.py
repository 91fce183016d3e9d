"""Reads the rows that `mine` works on, and chooses the anchors and the candidates among them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import ambiguity, splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.images import Images
from hardneg.experiments.data.inputs import SIDES, Inputs, Texts
from hardneg.experiments.data.manifest import COLUMNS, COMMON_NAMES, Manifest
from hardneg.experiments.data.views import ABSENT, Progress, names_files, read_view
from hardneg.experiments.io.tables import read_table
from hardneg.experiments.mining import corpus, layouts
from hardneg.experiments.mining.run_splits import RunSplits
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.experiments.mining.vector_files import open_vectors
from hardneg.miners import InputError


class UndecodedFiles(Inputs):
    """Files whose vectors are given. Only their bytes matter, to tell copies apart."""

    def read(self, cell: str, side: Any) -> Any:
        """Return None, since no model will see the item."""
        return None


def inputs_for_given(manifest: Manifest, side: str) -> Inputs:
    """Return how to read the column `side`, whose vectors are given: as files if it holds paths, else as texts."""
    return UndecodedFiles() if names_files(manifest, side) else Texts()


class _Tables(NamedTuple):
    """The fields of `MiningRows` that come from the files."""

    data: Dataset
    inputs: Inputs
    converted: layouts.ConvertedTable
    table_as_read: pd.DataFrame
    corpus_as_read: pd.DataFrame | None


@dataclass(frozen=True)
class MiningRows:
    """The rows of one `hardneg mine`.

    Attributes:
        data: The table's own rows, then the corpus's, and then the negatives that the table lists.
        inputs: How the items are read.
        converted: The table's own rows as a manifest, and the format that they had.
        table_as_read: The table before that conversion.
        corpus_as_read: The corpus with its own columns, or None.
        own_count: The number of the table's own rows.
        anchors: The rows that get negatives. They are training rows only.
        candidates: The rows that may be negatives. They are training rows only.
        held_out: A mask of the rows that take no part.
    """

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
        settings: MiningSettings,
        data_settings: DataSettings,
        inputs: Inputs | None,
        progress: Progress,
        run: RunSplits | None,
    ) -> MiningRows:
        """Read the table and the corpus.

        Args:
            settings: They name the files. If the vectors are given, they also say whether there are two views.
            data_settings: They say what the labels mean, and what a split holds out.
            inputs: How the model reads items, or None if the vectors are given.
            progress: Is told how many files are checked.
            run: The run behind the vectors, if any. The rows that it held out take no part, unless the settings say so.

        Raises:
            InputError: If a table is bad, leaks between its splits, or has no training rows to mine.
        """
        load_tables = _load_built_in if settings.built_in else _load_files
        tables = load_tables(settings, data_settings, inputs, progress)
        data = tables.data
        own_count = len(tables.converted.table)
        has_splits = settings.built_in or "split" in tables.converted.table
        if run and has_splits:
            _, _, held_out = _choose_rows(data, own_count, data_settings)
            run.refuse_seen(data, held_out & (np.arange(len(data)) < own_count), data_settings, tables.inputs.files)
        if run and (settings.held_out == "leave-out" or (settings.held_out == "mine-if-split" and not has_splits)):
            split = data.manifest.table.get("split", "train")
            leave_out = run.holds_out(data, own_count, data_settings) & (split == "train")
            data = data.with_columns(split=np.where(leave_out, "test", split))
        anchors, candidates, held_out = _choose_rows(data, own_count, data_settings)
        return cls(
            data=data,
            inputs=tables.inputs,
            converted=tables.converted,
            table_as_read=tables.table_as_read,
            corpus_as_read=tables.corpus_as_read,
            own_count=own_count,
            anchors=anchors,
            candidates=candidates,
            held_out=held_out,
        )


def _load_built_in(
    settings: MiningSettings, data_settings: DataSettings, inputs: Inputs | None, progress: Progress
) -> _Tables:
    if settings.corpus:
        raise InputError(f"{settings.manifest} takes no --corpus.")
    inputs = inputs or Images()
    data = Dataset.load(data_settings, inputs, progress)
    if settings.queries and not settings.references:
        data = replace(data, references=None)
    table = data.manifest.table
    return _Tables(data, inputs, layouts.ConvertedTable.of_manifest(table), table, None)


def _load_files(
    settings: MiningSettings, data_settings: DataSettings, inputs: Inputs | None, progress: Progress
) -> _Tables:
    table_as_read = _read_manifest_table(settings, data_settings)
    converted = layouts.convert(table_as_read, settings, data_settings)
    na_labels = data_settings.na_labels
    table = ambiguity.with_missing_labels(converted.table, settings.manifest, na_labels, ambiguity.as_option)
    absent = ambiguity.absent_columns(data_settings.columns | settings.columns)
    manifest = Manifest.checked(settings.manifest, table, absent)
    splits.refuse_leaks(manifest, data_settings, "--holdout")
    if settings.model and "query" not in manifest:
        raise InputError(f"{settings.manifest} has no column 'query'. Name yours with --column query=NAME.")
    two_views = bool(settings.references or (settings.model and "reference" in manifest))
    sides = SIDES if two_views else SIDES[:1]
    candidate_side = sides[-1]
    inputs = inputs or inputs_for_given(manifest, candidate_side)

    further = []
    corpus_as_read = _read_corpus_table(settings)
    if corpus_as_read is not None:
        further.append(corpus.corpus_rows(corpus_as_read, settings, manifest, candidate_side, inputs.files, na_labels))
    if settings.model and converted.listed_negatives:  # without a model, they have no vectors
        further.append(corpus.listed_rows(converted.listed_negatives, candidate_side))
    manifest = corpus.with_candidates(manifest, further)

    views = []
    for side in sides:
        side_inputs = inputs if settings.model else inputs_for_given(manifest, side)
        views.append(read_view(manifest, side, side_inputs, progress))
    data = Dataset(manifest, views[0], views[1] if two_views else None)
    return _Tables(data, inputs, converted, table_as_read, corpus_as_read)


def _read_manifest_table(settings: MiningSettings, data_settings: DataSettings) -> pd.DataFrame:
    path = Path(settings.manifest)
    header_names = (*layouts.HEADER_NAMES, *COMMON_NAMES)
    table = read_table(path, COLUMNS, settings.columns, data_settings.columns, header_names, keep_blank_cells=True)
    return _without_unembedded_blanks(table, settings.queries)


def _read_corpus_table(settings: MiningSettings) -> pd.DataFrame | None:
    if not settings.corpus:
        return None
    table = read_table(Path(settings.corpus), COLUMNS, other_names=[*corpus.DOCUMENTS, "_id"], keep_blank_cells=True)
    return _without_unembedded_blanks(table, settings.corpus_vectors)


def _without_unembedded_blanks(table: pd.DataFrame, vectors: str | None) -> pd.DataFrame:
    """Drop the blank lines, unless `embed` gave them vectors, as it does in a table of one column."""
    is_blank = (table == "").all(axis=1)
    if not is_blank.any() or (vectors and len(open_vectors(Path(vectors))) == len(table)):
        return table
    return table[~is_blank].reset_index(drop=True)


def _choose_rows(
    data: Dataset, own_count: int, data_settings: DataSettings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the anchors' rows, the candidates' rows, and a mask of the held-out rows."""
    manifest = data.manifest
    candidate_view = data.views[-1]
    held_out = _held_out(data, own_count, data_settings)
    role = manifest.table["role"]
    is_anchor = (role != "gallery").to_numpy()
    if "query" in manifest:
        is_anchor = is_anchor & data.queries.present
    if candidate_view.side == "reference" and "reference" in manifest:  # a row's reference serves whatever its role
        is_candidate = candidate_view.present
    elif candidate_view.side in manifest:
        is_candidate = (role != "query").to_numpy() & candidate_view.present
    else:
        is_candidate = (role != "query").to_numpy()
    anchors = np.flatnonzero(is_anchor & ~held_out)
    candidates = np.flatnonzero(is_candidate & ~held_out)
    if not len(anchors):
        raise InputError(f"{manifest.source} has no training rows to mine for.")
    if not len(candidates):
        raise InputError(f"{manifest.source} has no training rows to mine from.")
    return anchors, candidates, held_out


def _held_out(data: Dataset, own_count: int, data_settings: DataSettings) -> np.ndarray:
    """Return a mask of the rows outside the training split, and of their copies: a corpus often holds them too."""
    manifest = data.manifest
    held_out = manifest.column("split") != "train" if "split" in manifest else np.zeros(len(data), bool)
    if own_count == len(data):
        return held_out
    is_added = np.arange(len(data)) >= own_count
    contents = np.stack([view.content for view in data.views])
    training_contents = np.append(contents[:, ~held_out & ~is_added], ABSENT)
    held_out_contents = np.setdiff1d(contents[:, held_out], training_contents)
    unit = splits.held_out_unit(manifest, data_settings)
    radius = data_settings.positive_within
    held_out_twins = splits.twins(manifest, unit, np.flatnonzero(is_added), np.flatnonzero(held_out), radius)
    held_out |= is_added & np.isin(data.views[-1].content, held_out_contents)
    held_out[own_count:] |= held_out_twins >= 0
    return held_out
