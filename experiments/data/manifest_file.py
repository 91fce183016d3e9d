"""Reads a user's table as a manifest, for `train`, `evaluate` and `embed`."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import ambiguity
from hardneg.experiments.data.ambiguity import Spelling
from hardneg.experiments.data.inputs import SIDES
from hardneg.experiments.data.manifest import COLUMNS, COMMON_NAMES, Manifest
from hardneg.experiments.io.tables import SPELLED, read_table
from hardneg.miners import InputError


def read_manifest(
    settings: DataSettings,
    spell: Spelling,
    usual_columns: Mapping[str, str] | None = None,
    items_only: bool = False,
    is_text: bool = True,
) -> Manifest:
    """Read `settings.manifest`, and refuse it if its columns would be misread.

    Args:
        settings: The file, its column names, and what its columns mean.
        spell: How the command at hand spells a setting, for messages.
        usual_columns: Further column names, which apply only where the file has that column.
        items_only: Whether only the queries and references matter, and the place of each row, as for `embed`.
        is_text: Whether the items are texts, and not paths.

    Raises:
        InputError: If the table is bad or ambiguous.
    """
    source = str(settings.manifest)
    table = read_table(
        Path(source),
        COLUMNS,
        settings.columns,
        usual_columns,
        COMMON_NAMES,
        keep_blank_cells=items_only,
        may_repeat=["label"] if items_only else [],
    )
    if settings.input_format == "auto":
        ambiguity.refuse_lists(table, SIDES if items_only else (*SIDES, "label"), source, spell)
        if not items_only:
            ambiguity.refuse_unread(table, SIDES, source, spell)
        if is_text:
            table = with_titles(table, source, spell)
    absent = ambiguity.absent_columns({**(usual_columns or {}), **settings.columns})
    if items_only:
        return Manifest.checked(source, table, {*absent, "label", "split"})
    table = ambiguity.with_missing_labels(table, source, settings.na_labels, spell)
    _refuse_grades(table, settings, spell)
    return Manifest.checked(source, table, absent)


def with_titles(table: pd.DataFrame, source: str, spell: Spelling) -> pd.DataFrame:
    """Return the table with each title before its text, if it is a corpus of titled documents.

    Args:
        table: As `read_table` returns it.
        source: The table's name, for messages.
        spell: How the command at hand spells a setting.

    Raises:
        InputError: If it is a table of pairs with titled documents.
    """
    spelled = table.attrs.get(SPELLED, {})
    if "reference" in table and "query" not in table:
        return table.assign(reference=ambiguity.titled(table, "reference"))
    if "reference" in table:
        ambiguity.refuse_unread_titles(table, spelled.get("reference", ""), source, spell)
    elif "query" in table and spelled.get("query", "").lower() in ambiguity.TITLED:
        return table.assign(query=ambiguity.titled(table, "query"))
    return table


def _refuse_grades(table: pd.DataFrame, settings: DataSettings, spell: Spelling) -> None:
    """Raise `InputError` if the table holds grades, or may hold them and the user has not said."""
    source = str(settings.manifest)
    if settings.labels == "grades":
        raise InputError(
            f"This command cannot read grades. Keep only the rows of {source} that match and leave out the grades, "
            "or write triplets with: hardneg mine --labels grades"
        )
    if settings.labels == "auto" and all(side in table for side in SIDES):
        known = {*COLUMNS, settings.holdout.lower(), *(name.lower() for name in settings.slices or ())} - {"label"}
        column = ambiguity.grade_column(table, "query", known)
        if column:
            raise InputError(
                f"{ambiguity.doubt_about_grades(source, table, column)} If it does, keep only the rows that match, "
                f"without that column. If every row is a matching pair, add {spell('labels', 'identities')}."
            )
