"""Further candidates beside a table's own rows: a corpus, and the negatives that the table lists."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from hardneg.experiments.data import ambiguity
from hardneg.experiments.data.inputs import SIDES
from hardneg.experiments.data.manifest import COLUMNS, Manifest
from hardneg.experiments.data.verdicts import CORPUS
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.miners import InputError

DOCUMENTS = ("reference", "text", "document", "passage", "positive", "answer", "query")  # a corpus's column, best first
DEFAULT_SITE = CORPUS + "manifest"  # of the rows that have a position but name no site
ID_DIGITS = 12  # of an id that is made from an item's hash


def corpus_rows(
    table: pd.DataFrame, settings: MiningSettings, manifest: Manifest, side: str, holds_paths: bool, na_labels: str
) -> pd.DataFrame:
    """Return a corpus as rows for a manifest, with `corpus:` before each id.

    Args:
        table: The corpus, as it was read.
        settings: They name its file.
        manifest: The table that it adds candidates to.
        side: The manifest's column of candidates.
        holds_paths: Whether the items are files. Their paths then become absolute.
        na_labels: What labels such as `NA` mean.

    Raises:
        InputError: If the corpus has a bad row, could be misread, or lacks the items that the manifest has.
    """
    corpus_name = str(settings.corpus)
    column = next((name for name in DOCUMENTS if name in table), None)
    if settings.checks_input and column:
        ambiguity.refuse_lists(table, [column], corpus_name, None)
    table = ambiguity.with_missing_labels(table, corpus_name, na_labels, ambiguity.as_option)
    if "id" not in table:
        table = table.rename(columns={"_id": "id"})  # BEIR's name
    corpus = Manifest.checked(corpus_name, table, COLUMNS)
    table = corpus.table
    if column:
        items = table[column]
        if not corpus.has_ids:
            table = table.assign(id=_content_ids(items, prefix=""))
        if holds_paths:
            folder = Path(corpus_name).absolute().parent
            items = items.map(lambda cell: str(folder / cell) if cell else "")
        elif settings.corpus_titles:
            items = ambiguity.titled(table, column)
        table = table.drop(columns=list(SIDES), errors="ignore").assign(**{side: items})
    elif side in manifest:
        raise InputError(f"{Path(corpus_name)} needs its items in a column named one of {', '.join(DOCUMENTS)}.")
    return table.assign(id=CORPUS + table["id"])


def listed_rows(negatives: list[str], side: str) -> pd.DataFrame:
    """Return the `negatives` that a table lists as rows for a manifest, in its column `side`."""
    return pd.DataFrame({"id": _content_ids(pd.Series(negatives), f"{CORPUS}listed-"), side: negatives})


def with_candidates(manifest: Manifest, tables: list[pd.DataFrame]) -> Manifest:
    """Return the manifest with the rows of these `tables` after its own. They are candidates, and never anchors."""
    if not tables:
        return manifest
    own = manifest.table.assign(split=manifest.table.get("split", "train"))
    has_positions = manifest.places is not None
    if has_positions:
        own = own.assign(site=own.get("site", DEFAULT_SITE))
    added = [
        _with_neutral_columns(table, has_positions).reindex(columns=own.columns, fill_value="") for table in tables
    ]
    extended = Manifest.checked(manifest.source, pd.concat([own, *added], ignore_index=True), COLUMNS)
    return replace(extended, has_ids=manifest.has_ids)


def _with_neutral_columns(table: pd.DataFrame, needs_positions: bool) -> pd.DataFrame:
    """Fill the columns that the table lacks with values that make its rows nobody's positives."""
    neutral: dict[str, Any] = {"split": "train", "label": table["id"], "site": DEFAULT_SITE}
    if needs_positions and "lat" not in table and "easting" not in table:
        neutral |= dict.fromkeys(["lat", "lon", "easting", "northing"], "0")
        neutral["site"] = CORPUS  # a site of their own is far from everything
    lacking = {name: value for name, value in neutral.items() if name not in table}
    return table.assign(**lacking, role="gallery")


def _content_ids(cells: pd.Series, prefix: str) -> pd.Series:
    """Return ids that stay with an item wherever it moves in its file, as verdicts need. Copies are numbered."""
    ids = cells.map(lambda cell: prefix + hashlib.sha256(cell.encode()).hexdigest()[:ID_DIGITS])
    earlier_copies = ids.groupby(ids).cumcount()
    return ids + earlier_copies.map(lambda count: f"#{count + 1}" if count else "")
