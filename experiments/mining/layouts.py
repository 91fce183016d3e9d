"""Reads the formats of sentence-transformers and FlagEmbedding as manifests.

A manifest has one row for each anchor and positive. `settings.INPUT_FORMATS` names the formats, and docs/mine.md shows
their columns.
"""

import re
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import ambiguity
from hardneg.experiments.data.ambiguity import as_option
from hardneg.experiments.data.inputs import SIDES
from hardneg.experiments.data.manifest import SPLITS
from hardneg.experiments.data.manifest_file import with_titles
from hardneg.experiments.io.tables import SPELLED, UNUSED
from hardneg.experiments.mining import list_cells
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.miners import InputError

ANCHOR_NAMES = ("query", "anchor", "question")
POSITIVE_NAMES = ("reference", "positive", "answer", "passage", "document")
HEADER_NAMES = (*ANCHOR_NAMES, *POSITIVE_NAMES, "negative", "negative_1", "pos", "labels")  # they mark a header
METADATA = ("id", "label", "split", "role", "site", "lat", "lon", "easting", "northing")  # never anchors or positives
SCORE_NAMES = ("score", "scores", "labels")
SAMPLED_CELLS = 100  # of a column, to tell texts from grades

TextLists = list[list[str]]  # a list of texts for each row of the file


@dataclass(frozen=True)
class ConvertedTable:
    """A table as a manifest, and what it was before.

    Attributes:
        table: One row for each anchor and positive.
        origins: For each of these rows, the file's row that it came from.
        file_rows: The number of rows in the file.
        listed_negatives: The distinct negatives that the file's training rows list.
        input_format: The file's format.
        names: What the file calls its columns of anchors and of positives.
        had_scores: Whether the file has FlagEmbedding's `neg_scores`.
    """

    table: pd.DataFrame
    origins: np.ndarray
    file_rows: int
    listed_negatives: list[str]
    input_format: str = "manifest"
    names: tuple[str, str] = ("query", "reference")
    had_scores: bool = False

    @classmethod
    def of_manifest(cls, table: pd.DataFrame) -> ConvertedTable:
        """Return a table that is a manifest already."""
        return cls(table, np.arange(len(table)), len(table), [])


def convert(table: pd.DataFrame, settings: MiningSettings, data_settings: DataSettings) -> ConvertedTable:
    """Return one row for each anchor and positive, whichever format the table is in.

    Args:
        table: As `read_table` returns it.
        settings: They name the table, and may name its format.
        data_settings: They say what its labels mean.

    Raises:
        InputError: If the table does not fit its format, or could be misread.
    """
    negative_columns = _negative_columns(table)
    text_columns = _text_columns(table)
    input_format = settings.input_format or _detect_format(table, text_columns, data_settings.labels)
    if settings.checks_input:
        grade_column = _grade_column(table, input_format, text_columns, settings, data_settings)
        if grade_column and input_format in ("triplet", "n-tuple"):  # these name their positives
            table = table.drop(columns=grade_column)
        elif grade_column:
            table = _grades_as_labels(table, grade_column, settings.manifest)
            text_columns = [name for name in text_columns if name != grade_column]
            input_format = "labeled-pair"
        if not settings.input_format and data_settings.input_format == "auto":
            table = _with_all_content(table, input_format, text_columns, negative_columns, settings.manifest)
    if input_format == "manifest":
        return ConvertedTable.of_manifest(table)

    names = ("query", "pos") if input_format == "flag-embedding" else _anchor_and_positive(text_columns)
    label_column = _label_column(table, input_format, settings.checks_input)
    if len(names) < 2 or any(name and name not in table for name in (*names, label_column)):
        raise InputError(
            f"Cannot read {settings.manifest} as {input_format}, with the columns {', '.join(table.columns)}. Name the "
            "two texts with --column query=NAME --column reference=NAME, or choose another --input-format."
        )
    negatives_by_column = [_texts_by_row(table, name, name == "neg", settings) for name in negative_columns]
    positives = _texts_by_row(table, names[1], input_format in ("flag-embedding", "labeled-list"), settings)
    if input_format == "flag-embedding":
        positives = [[text for text in texts if text] or [""] for texts in positives]
    elif label_column:
        matches = _matches(table, label_column, positives, settings, data_settings)
        negatives_by_column = [_selected(positives, matches, is_match=False)]
        positives = _selected(positives, matches, is_match=True)

    used_columns = [*names, *negative_columns, *SCORE_NAMES, "pos_scores", "neg_scores", label_column]
    pairs, origins = _one_row_per_positive(table, input_format, names[0], positives, used_columns)
    if not len(pairs):
        raise InputError(f"{settings.manifest} has no positive pair.")
    positive_name = "positive" if input_format == "flag-embedding" else _as_spelled(table, names[1])
    return ConvertedTable(
        table=pairs,
        origins=origins,
        file_rows=len(table),
        listed_negatives=_of_training_rows(table, negatives_by_column),
        input_format=input_format,
        names=(_as_spelled(table, names[0]), positive_name),
        had_scores="neg_scores" in table,
    )


def _negative_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in table.columns if re.fullmatch(r"negative(_\d+)?|neg", name)]


def _text_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that could hold the anchors or the positives."""
    others = (*METADATA, *_negative_columns(table), *SCORE_NAMES)
    return [name for name in table.columns if name not in others and not name.endswith(UNUSED)]


def _as_spelled(table: pd.DataFrame, column: str) -> str:
    """Return a column's name as the file wrote it."""
    return str(table.attrs.get(SPELLED, {}).get(column, column))


def _anchor_and_positive(text_columns: list[str]) -> tuple[str, ...]:
    """Return the columns of the anchors and of the positives, or none if they cannot be told.

    They are found by their usual names. Otherwise, if there are just two, by position, as the trainer takes them.
    """
    named = [next((name for name in usual if name in text_columns), None) for usual in (ANCHOR_NAMES, POSITIVE_NAMES)]
    if not all(named) and len(text_columns) != 2:
        return ()
    unnamed = [name for name in text_columns if name not in named]
    return tuple(name or unnamed.pop(0) for name in named)


def _anchor_and_positive_beside_grades(table: pd.DataFrame, text_columns: list[str]) -> tuple[str, ...]:
    """Return the two texts of a table whose third column, by any name, is not text."""
    if len(text_columns) != 3 or "query" in text_columns:
        return ()
    worded = [name for name in text_columns if ambiguity.grades(table[name].head(SAMPLED_CELLS)).isna().any()]
    return _anchor_and_positive(worded)


def _detect_format(table: pd.DataFrame, text_columns: list[str], labels: str) -> str:
    if "pos" in table and "query" in table and "reference" not in table:
        return "flag-embedding"
    negative_columns = _negative_columns(table)
    if negative_columns and len(text_columns) > 1:
        return "triplet" if negative_columns == ["negative"] else "n-tuple"
    names = _anchor_and_positive(text_columns)
    if not names:
        return "manifest"
    anchor, positive = names
    if ("labels" in table or "scores" in table) and table[positive].str.startswith("[").all():
        return "labeled-list"

    has_usual_names = anchor in ANCHOR_NAMES and positive in POSITIVE_NAMES
    holds_pairs = has_usual_names or (len(table.columns) == 2 and anchor != "query")
    is_foreign = holds_pairs and names != ("query", "reference")
    has_binary_labels = "label" in table and set(table["label"].str.removesuffix(".0")) <= {"0", "1"}
    if has_binary_labels and (holds_pairs or len(table.columns) == 3) and labels != "identities":
        # A query has one identity, so labels that differ within a query are about its pairs.
        labels_per_query = table.groupby(anchor)["label"].nunique().drop("", errors="ignore")
        if labels_per_query.max() > 1 or is_foreign:
            return "labeled-pair"
    return "pairs" if is_foreign else "manifest"


def _grade_column(
    table: pd.DataFrame,
    input_format: str,
    text_columns: list[str],
    settings: MiningSettings,
    data_settings: DataSettings,
) -> str | None:
    """Return the column that grades each pair, if any. One that only may do so is refused until the user says."""
    is_graded = data_settings.labels == "grades" or input_format == "labeled-pair"
    is_undecided = data_settings.labels == "auto" and not settings.input_format
    if input_format in ("labeled-list", "flag-embedding") or not (is_graded or is_undecided):
        return None
    names = _anchor_and_positive(text_columns)
    if input_format in ("triplet", "n-tuple"):  # these name their positives, so only a label could be misread
        exempt = set(table.columns)
    else:
        names = names or _anchor_and_positive_beside_grades(table, text_columns)
        exempt = {*names, *METADATA, data_settings.holdout.lower(), *(data_settings.slices or ())}
    column = ambiguity.grade_column(table, names[0], exempt - {"label"}) if names else None
    if column and not is_graded:
        raise InputError(
            f"{ambiguity.doubt_about_grades(settings.manifest, table, column)} If it does, add --labels grades. "
            "If every row is a matching pair, add --labels identities."
        )
    if not is_graded or (input_format == "labeled-pair" and not names):
        return None
    has_label = bool(names) and "label" in table
    if has_label and (not column or ambiguity.grades(table["label"]).notna().all()):
        return "label"
    if column:
        return column
    raise InputError(
        f"{settings.manifest} has no column of grades beside two of texts. Name it with --column label=NAME."
    )


def _grades_as_labels(table: pd.DataFrame, column: str, table_name: str) -> pd.DataFrame:
    """Return the table with a `label` of 1 or 0 in place of its grades."""
    grades = ambiguity.grades(table[column])
    bad_cells = table[column][grades.isna() | (grades != grades.round())]
    if len(bad_cells):
        raise InputError(
            f"{table_name}: {column} must hold a whole number for each pair, above 0 for a match, or true or false, "
            f"not {bad_cells.iloc[0][: list_cells.QUOTED_CHARACTERS]!r}."
        )
    return table.drop(columns=column).assign(label=np.where(grades > 0, "1", "0"))


def _with_all_content(
    table: pd.DataFrame, input_format: str, text_columns: list[str], negative_columns: list[str], table_name: str
) -> pd.DataFrame:
    """Refuse a table of which this format would drop or garble a part. A manifest is returned with its titles."""
    if input_format == "flag-embedding":
        ambiguity.refuse_lists(table, ["query"], table_name, as_option)
        return table
    names = SIDES if input_format == "manifest" else _anchor_and_positive(text_columns)
    read_columns = names if input_format in ("manifest", "pairs") else (*names, *negative_columns)
    ambiguity.refuse_unread(table, read_columns, table_name, as_option)
    list_columns = {"neg", *names[1:]} if input_format == "labeled-list" else {"neg"}
    single_columns = [name for name in (*read_columns, "label") if name not in list_columns]
    ambiguity.refuse_lists(table, single_columns, table_name, as_option)
    if input_format == "manifest":
        return with_titles(table, table_name, as_option)

    def with_this_format(setting: str, value: str) -> str:
        return as_option(setting, input_format)

    if names:
        ambiguity.refuse_unread_titles(table, _as_spelled(table, names[1]), table_name, with_this_format)
    return table


def _label_column(table: pd.DataFrame, input_format: str, checks_input: bool) -> str | None:
    """Return the column that tells positives from negatives, in a format that has both in one column."""
    if input_format == "labeled-pair":
        return "label"
    if input_format != "labeled-list":
        return None
    if checks_input and "labels" in table:
        return "labels"
    return "scores" if "scores" in table else "labels"


def _texts_by_row(table: pd.DataFrame, column: str, holds_lists: bool, settings: MiningSettings) -> TextLists:
    if holds_lists:
        return [list_cells.read_texts(cell, settings.manifest, settings.checks_input) for cell in table[column]]
    return [[cell] for cell in table[column]]


def _matches(
    table: pd.DataFrame, column: str, documents: TextLists, settings: MiningSettings, data_settings: DataSettings
) -> list[list[bool]]:
    """Return whether each document is a positive, by the labels or the scores in `column`."""
    counts = [len(texts) for texts in documents]
    if column == "scores":
        labels = data_settings.labels if settings.checks_input else "identities"
        return list_cells.matches_by_score(table[column], counts, labels, settings.manifest)
    return [
        list_cells.matches_by_label(cell, count, column, settings.manifest)
        for cell, count in zip(table[column], counts, strict=True)
    ]


def _selected(documents: TextLists, matches: list[list[bool]], is_match: bool) -> TextLists:
    return [
        [text for text, match in zip(texts, row_matches, strict=True) if match == is_match]
        for texts, row_matches in zip(documents, matches, strict=True)
    ]


def _one_row_per_positive(
    table: pd.DataFrame, input_format: str, anchor_column: str, positives: TextLists, used_columns: list[str | None]
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a `query` and a `reference` in place of the used columns, and the file's row that each pair came from."""
    origins = np.repeat(np.arange(len(table)), [len(texts) for texts in positives])
    pairs = table.drop(columns=used_columns, errors="ignore").iloc[origins].reset_index(drop=True)
    pairs = pairs.assign(
        query=table[anchor_column].to_numpy()[origins],
        reference=[text for texts in positives for text in texts],
    )
    if "id" in pairs and input_format in ("flag-embedding", "labeled-list"):  # a row's later positives need ids too
        numbers = pd.Series(origins).groupby(origins).cumcount() + 1
        pairs["id"] = pairs["id"].where(numbers == 1, pairs["id"] + "#" + numbers.astype(str))
    if input_format != "triplet":
        return pairs, origins
    is_first = ~pairs.duplicated().to_numpy()  # a file of triplets repeats a pair for each negative
    return pairs[is_first].reset_index(drop=True), origins[is_first]


def _of_training_rows(table: pd.DataFrame, negatives_by_column: list[TextLists]) -> list[str]:
    """Return the distinct negatives of the training rows, in the order of their first appearance."""
    is_training = np.ones(len(table), bool)
    if "split" in table:
        is_training = (table["split"].str.lower().map(SPLITS) == "train").to_numpy()
    texts = (text for column in negatives_by_column for row in compress(column, is_training) for text in row)
    return list(dict.fromkeys(text for text in texts if text))
