"""Reads the formats of sentence-transformers and FlagEmbedding as manifests."""

import re
from dataclasses import dataclass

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

ANCHORS, POSITIVES = ("query", "anchor", "question"), ("reference", "positive", "answer", "passage", "document")
NAMES = (*ANCHORS, *POSITIVES, "negative", "negative_1", "pos", "labels")  # mark a header
OWN = ("id", "label", "split", "role", "site", "lat", "lon", "easting", "northing")  # never an anchor or a positive


@dataclass(frozen=True)
class ConvertedTable:
    """A manifest's table. Row i came from the file's row `origins[i]`, out of `file_rows`. `spare` are its negatives."""

    table: pd.DataFrame
    origins: np.ndarray
    file_rows: int
    spare: list[str]
    kind: str = "manifest"
    names: tuple[str, str] = ("query", "reference")
    had_scores: bool = False


def convert(table: pd.DataFrame, order: MiningSettings, settings: DataSettings) -> ConvertedTable:
    """Return one row for each anchor and positive, whichever format the table is in.

    Raises:
        InputError: If the table does not fit its format, or could be misread.
    """
    source = order.manifest
    negatives = [name for name in table.columns if re.fullmatch(r"negative(_\d+)?|neg", name)]
    others = (*OWN, *negatives, "score", "scores", "labels")
    texts = [name for name in table.columns if name not in others and not name.endswith(UNUSED)]
    kind = order.input_format or _kind(table, texts, negatives, settings.labels)
    if order.checks_input:
        table, kind = _with_grades(table, kind, texts, order, settings)
        if not order.input_format and settings.input_format == "auto":
            table = _with_all_content(table, kind, texts, negatives, source)
    origins = np.arange(len(table))
    if kind == "manifest":
        return ConvertedTable(table, origins, len(table), [])
    names = ("query", "pos") if kind == "flag-embedding" else _two_texts(texts)
    by_scores = "scores" in table and not (order.checks_input and "labels" in table)
    needed = {"labeled-pair": "label", "labeled-list": "scores" if by_scores else "labels"}.get(kind)
    if len(names) < 2 or any(name and name not in table for name in (*names, needed)):
        raise InputError(
            f"Cannot read {source} as {kind}, with the columns {', '.join(table.columns)}. Name the two texts with "
            "--column query=NAME --column reference=NAME, or choose another --input-format."
        )

    listed = [
        table[name].map(
            lambda c, name=name: list_cells.read_texts(c, source, order.checks_input) if name == "neg" else [c]
        )
        for name in negatives
    ]
    positives: list[list[str]] = [[cell] for cell in table[names[1]]]
    if kind == "flag-embedding":
        positives = [
            [text for text in list_cells.read_texts(cell, source, order.checks_input) if text] or [""]
            for cell in table["pos"]
        ]
    elif needed:
        documents = (
            positives
            if kind == "labeled-pair"
            else [list_cells.read_texts(cell, source, order.checks_input) for cell in table[names[1]]]
        )
        counts = [len(row) for row in documents]
        if needed == "scores":
            labels = settings.labels if order.checks_input else "identities"
            marks = list_cells.matches_by_score(table[needed], counts, labels, source)
        else:
            cells = zip(table[needed], counts, strict=True)
            marks = [list_cells.matches_by_label(cell, count, needed, source) for cell, count in cells]
        pairs = [list(zip(*row, strict=True)) for row in zip(documents, marks, strict=True)]
        positives = [[text for text, positive in row if positive] for row in pairs]
        listed = [pd.Series([[text for text, positive in row if not positive] for row in pairs])]

    origins = np.repeat(origins, [len(row) for row in positives])
    stale = [*names, *negatives, "score", "scores", "labels", "pos_scores", "neg_scores", needed]
    rows = table.drop(columns=stale, errors="ignore").iloc[origins].reset_index(drop=True)
    rows = rows.assign(query=table[names[0]].to_numpy()[origins], reference=[t for row in positives for t in row])
    if "id" in rows and kind in ("flag-embedding", "labeled-list"):
        place = pd.Series(origins).groupby(origins).cumcount()
        rows["id"] = rows["id"].where(place == 0, rows["id"] + "#" + (place + 1).astype(str))
    keep = ~rows.duplicated().to_numpy() | (kind != "triplet")  # a triplet file repeats a pair for each negative
    spelled = [table.attrs.get(SPELLED, {}).get(name, name) for name in names]
    if not keep.any():
        raise InputError(f"{source} has no positive pair.")
    own = (spelled[0], "positive" if kind == "flag-embedding" else spelled[1])
    training = table["split"].str.lower().map(SPLITS) == "train" if "split" in table else slice(None)
    spare = list(dict.fromkeys(text for column in listed for row in column[training] for text in row if text))
    return ConvertedTable(
        rows[keep].reset_index(drop=True), origins[keep], len(table), spare, kind, own, "neg_scores" in table
    )


def _with_grades(
    table: pd.DataFrame, kind: str, texts: list[str], order: MiningSettings, settings: DataSettings
) -> tuple[pd.DataFrame, str]:
    """The table and its format. Grades become a `label` of 1 or 0, and a column that may hold them is refused."""
    source = order.manifest
    names = _two_texts(texts)
    graded = settings.labels == "grades" or kind == "labeled-pair"
    undecided = settings.labels == "auto" and not order.input_format
    if kind in ("labeled-list", "flag-embedding") or not (graded or undecided):
        return table, kind
    if kind in ("triplet", "n-tuple"):  # these name their positives, so only a label could be misread
        exempt = set(table.columns) - {"label"}
    else:
        names = names or _first_two_texts(table, texts)
        exempt = {*names, *OWN, settings.holdout.lower(), *(settings.slices or ())} - {"label"}
    column = ambiguity.grade_column(table, names[0], exempt) if names else None
    if column and not graded:
        raise InputError(
            f"{ambiguity.doubt_about_grades(source, table, column)} If it does, add --labels grades. "
            "If every row is a matching pair, add --labels identities."
        )
    if not graded or (kind == "labeled-pair" and not names):
        return table, kind
    column = column or ("label" if "label" in table and names else None)
    if column is None:
        raise InputError(f"{source} has no column of grades beside two of texts. Name it with --column label=NAME.")
    if kind in ("triplet", "n-tuple"):
        return table.drop(columns=column), kind
    grades = ambiguity.grades(table[column])
    for cell in table[column][grades.isna() | (grades != grades.round())].head(1):
        raise InputError(
            f"{source}: {column} must hold a whole number for each pair, above 0 for a match, or true or false, "
            f"not {cell[:60]!r}."
        )
    if column in texts:
        texts.remove(column)
    return table.drop(columns=column).assign(label=np.where(grades > 0, "1", "0")), "labeled-pair"


def _with_all_content(
    table: pd.DataFrame, kind: str, texts: list[str], negatives: list[str], source: str
) -> pd.DataFrame:
    """Refuses a table of which this format would drop or garble a part."""
    if kind == "flag-embedding":
        ambiguity.refuse_lists(table, ["query"], source, as_option)
        return table
    names = SIDES if kind == "manifest" else _two_texts(texts)
    read = names if kind in ("manifest", "pairs") else (*names, *negatives)
    ambiguity.refuse_unread(table, read, source, as_option)
    lists = {"neg", *names[1:]} if kind == "labeled-list" else {"neg"}
    ambiguity.refuse_lists(table, [name for name in (*read, "label") if name not in lists], source, as_option)
    if kind == "manifest":
        return with_titles(table, source, as_option)
    for name in names[1:]:
        ambiguity.refuse_unread_titles(table, table.attrs.get(SPELLED, {}).get(name, name), source, _keeping(kind))
    return table


def _keeping(kind: str) -> ambiguity.Spelling:
    return lambda name, value: as_option(name, kind)


def _first_two_texts(table: pd.DataFrame, texts: list[str]) -> tuple[str, ...]:
    """The two texts of a table whose third column, by any name, is not text."""
    words = [name for name in texts if ambiguity.grades(table[name].head(100)).isna().any()]
    return _two_texts(words) if len(texts) == 3 and "query" not in texts else ()


def _two_texts(texts: list[str]) -> tuple[str, ...]:
    """By name if they have the usual ones. Else by position, as the trainer takes them, if there are just two."""
    named = [next((name for name in usual if name in texts), None) for usual in (ANCHORS, POSITIVES)]
    rest = [name for name in texts if name not in named]
    return tuple(name or rest.pop(0) for name in named) if all(named) or len(texts) == 2 else ()


def _kind(table: pd.DataFrame, texts: list[str], negatives: list[str], labels: str) -> str:
    if "pos" in table and "query" in table and "reference" not in table:
        return "flag-embedding"
    if negatives and len(texts) > 1:
        return "triplet" if negatives == ["negative"] else "n-tuple"
    if not (names := _two_texts(texts)):
        return "manifest"
    if ("labels" in table or "scores" in table) and table[names[1]].str.startswith("[").all():
        return "labeled-list"
    own, bare = names == ("query", "reference"), len(table.columns) == 3
    named = (names[0] in ANCHORS and names[1] in POSITIVES) or (len(table.columns) == 2 and names[0] != "query")
    binary = "label" in table and set(table["label"].str.removesuffix(".0")) <= {"0", "1"}
    if binary and (named or bare) and labels != "identities":
        mixed = table.groupby(names[0])["label"].nunique().drop("", errors="ignore").max() > 1
        if mixed or (named and not own):
            return "labeled-pair"
    return "pairs" if named and not own else "manifest"
