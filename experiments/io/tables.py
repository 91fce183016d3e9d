"""The one reader of users' tables. Every cell comes back as text, so `007`, `NA` and `1e5` stay as typed."""

import logging
import re
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import pandas as pd
import pyarrow

from hardneg.experiments.io import sheets, table_files
from hardneg.experiments.io.table_files import NESTED, column_name
from hardneg.miners.errors import InputError, choices

logger = logging.getLogger(__name__)

SPELLED = "spelled"  # the key in a table's `attrs` that has each name as the file wrote it
UNUSED = " (unused)"  # ends the name of a column that has one of our names, but not its meaning
OFTEN_THE_USERS_OWN = ("role",)  # only the cells tell whether such a column is ours, so `Manifest` checks its copies


def read_table(
    path: Path,
    known: Collection[str],
    renames: Mapping[str, str] | None = None,
    usual: Mapping[str, str] | None = None,
    other_names: Collection[str] = (),
    may_be_empty: bool = False,
    keep_blank_cells: bool = False,
    may_repeat: Collection[str] = (),
) -> pd.DataFrame:
    """Read CSV, TSV, JSON, JSON Lines, Parquet or a spreadsheet, gzipped or not.

    Args:
        path: The file. Its suffix tells its kind.
        known: The names of the columns that the caller uses.
        renames: For some of `known`, the file's name for it. An empty name says that the file has no such column.
        usual: More of the same, which apply only where the file has that column.
        other_names: Further names that mark a row as the header.
        may_be_empty: Whether a table without rows is allowed.
        keep_blank_cells: Whether, in a table of one column, an empty cell is a row.
        may_repeat: Those of `known` that several columns may be named. The later ones are marked `UNUSED`.

    Returns:
        A table of stripped text, with names in lower case and without blank rows. An empty cell is "".

    Raises:
        InputError: If the file cannot be read, is past the limits, or is ambiguous.
    """
    renames = _normalised(renames)
    usual = _normalised(usual)
    mapped = {*renames.values(), *usual.values()} - {""}
    logger.info("Reading the table %s.", path)
    table = _parsed(path, {*known, *other_names, *mapped})
    table_files.refuse_shape(*table.shape, path)
    nested = table.attrs.get(NESTED, set())
    spelled = {column_name(name): str(name).strip() for name in table.columns}

    table = _cleaned(table, {*known, *mapped}, {*may_repeat, *OFTEN_THE_USERS_OWN} - mapped, path)
    if not (keep_blank_cells and len(table.columns) == 1):
        table = table[(table != "").any(axis=1)].reset_index(drop=True)
    if table.empty and not may_be_empty:
        raise InputError(f"{path} has no rows.")

    unclaimed = {"", *table.columns} - (set(renames.values()) - {""})
    fitting = {ours: theirs for ours, theirs in usual.items() if theirs in unclaimed}
    renames = fitting | renames
    table = _renamed(table, renames, known, path)
    table.attrs[SPELLED] = spelled | {ours: spelled[theirs] for ours, theirs in renames.items() if theirs}
    table.attrs[NESTED] = [name for name in table.columns if renames.get(name, name) in nested]
    return table


def later_copies(table: pd.DataFrame, name: str) -> list[str]:
    """Return the further columns of `table` that its file also called `name`, where `read_table` allowed that."""
    return [column for column in table.columns if re.fullmatch(rf"{name} \d+{re.escape(UNUSED)}", column)]


def _normalised(renames: Mapping[str, str] | None) -> dict[str, str]:
    return {column_name(ours): column_name(theirs) for ours, theirs in (renames or {}).items()}


def _parsed(path: Path, known: set[str]) -> pd.DataFrame:
    """The file's table as it stands, from the reader that its suffix calls for."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet":
            return table_files.read_parquet(path)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return table_files.read_json_table(path)
        if suffix in sheets.WORKBOOKS:
            return sheets.read_workbook(path, known)
        return sheets.read_delimited(path, known)
    except UnicodeError as error:
        raise InputError(f"{path} holds half of a character: {error}.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in this machine's memory. Split it.") from error
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _cleaned(table: pd.DataFrame, used: set[str], may_repeat: set[str], path: Path) -> pd.DataFrame:
    """The table with stripped cells and distinct names. A second `notes` becomes `notes_2`."""
    names = [column_name(name) for name in table.columns]
    columns: dict[str, pd.Series] = {}
    copies = Counter[str]()
    for index, name in enumerate(names):
        cells = table.iloc[:, index].fillna("").astype(str).str.strip()
        if name in columns and name in used and name in may_repeat:
            copies[name] += 1
            columns[f"{name} {copies[name] + 1}{UNUSED}"] = cells
            continue
        if name in columns and name in used:
            raise InputError(f"{path} has two columns named {name!r}.")
        free_name = name
        while free_name in columns or (free_name != name and free_name in names):
            copies[name] += 1
            free_name = f"{name}_{copies[name] + 1}"
        if name:
            columns[free_name] = cells
    return pd.DataFrame(columns)


def _renamed(table: pd.DataFrame, renames: dict[str, str], known: Collection[str], path: Path) -> pd.DataFrame:
    """The table with our names for the mapped columns. A column that is mapped to nothing is marked `UNUSED`."""
    for ours, theirs in renames.items():
        if ours not in known:
            raise InputError(f"A column cannot be mapped to {ours!r}. {choices(ours, known)}")
        if theirs and theirs not in table:
            raise InputError(f"{path} has no column {theirs!r}. {choices(theirs, table.columns)}")
    columns = {ours: table[theirs] for ours, theirs in renames.items() if theirs}
    table = table.drop(columns=[theirs for theirs in renames.values() if theirs])
    table = table.rename(columns={ours: ours + UNUSED for ours, theirs in renames.items() if not theirs})
    return table.assign(**columns)
