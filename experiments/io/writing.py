"""Writes tables as CSV, TSV, JSON Lines or Parquet, and keeps spreadsheets from running their cells."""

import gzip
import json
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet

from hardneg.experiments.io.storage import replacing
from hardneg.miners.errors import InputError, choices

FORMULA = r"'*(?:[=+@\t\r]|-(?![\d.e-]+$))"  # a cell that a spreadsheet would run, or one that looks escaped
LIST_ITEM = r"(?s)(?:[-+] |-\d[\d.,]* +[^\W\d])(?!.*(?:\w\(|\|.*!))"  # prose, with no function call or link in it
SHEETS = {".csv": ",", ".tsv": "\t"}  # the formats that people open in a spreadsheet, with their separators
SUFFIXES = (*SHEETS, ".jsonl", ".parquet")
GZIP_LEVEL = 6
NEEDS_QUOTES = '[,;"\t\r\n]'


def suffix_of(path: Path) -> str:
    """Return the suffix that tells the format of `path`, in lower case and without any `.gz`.

    Raises:
        InputError: If no table can be written under that suffix.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in SUFFIXES or path.name.lower().endswith(".parquet.gz"):
        raise InputError(f"Cannot tell from its suffix how to write {path}. {choices(suffix, SUFFIXES)}")
    return suffix


def formulas(cells: pd.Series) -> pd.Series:
    """Return True for each cell that a spreadsheet would run as a formula, or that looks like an escaped one."""
    found = cells.str.slice(0, 1).isin(list("'=+@\t\r-"))
    found[found] = cells[found].str.match(FORMULA)
    return found


def harmful(cells: pd.Series) -> pd.Series:
    """Return True for each cell that must not reach a spreadsheet as it is. `- two eggs` does no harm there."""
    found = formulas(cells)
    return found & ~cells.isin([cell for cell in cells[found] if re.match(LIST_ITEM, cell)])


def escaped(cells: pd.Series) -> pd.Series:
    """Return the cells with an apostrophe before each one that a spreadsheet would run."""
    found = formulas(cells)
    return cells.mask(found, "'" + cells) if found.any() else cells


def unescaped(cells: pd.Series) -> pd.Series:
    """Return the cells without the apostrophes that `escaped` added."""
    return cells.mask(cells.str.startswith("'") & formulas(cells), cells.str.slice(1))


def write_table(path: Path, blocks: Iterable[dict[str, Any]]) -> int:
    """Write a table, whole or not at all. In CSV and TSV, the cells are `escaped`.

    Args:
        path: The file. Its suffix tells the format.
        blocks: Consecutive blocks of rows. Each maps the same column names to their cells.

    Returns:
        The number of rows written.

    Raises:
        InputError: If the suffix is unknown, or the file cannot be written.
    """
    with replacing(path) as scratch:
        return write_into(scratch, path, blocks)


def write_into(scratch: Path, path: Path, blocks: Iterable[dict[str, Any]], escape: bool = True) -> int:
    """Write a table into a scratch file, which the caller then renames.

    Args:
        scratch: The file to write.
        path: The name that it will have, whose suffix tells the format.
        blocks: Consecutive blocks of rows. Each maps the same column names to their cells.
        escape: Whether the cells of CSV and TSV are `escaped`. If not, the caller must see that none is `harmful`.

    Returns:
        The number of rows written.
    """
    suffix = suffix_of(path)
    rows = 0
    with ExitStack() as stack:
        file: Any = stack.enter_context(scratch.open("wb"))
        if path.suffix.lower() == ".gz":  # with no name and no time, so that equal tables give equal files
            file = stack.enter_context(gzip.GzipFile("", "wb", GZIP_LEVEL, file, mtime=0))
        parquet = None
        for number, columns in enumerate(blocks):
            arrays = {name: _arrow_column(cells, suffix in SHEETS, escape) for name, cells in columns.items()}
            table = pyarrow.table(arrays)
            rows += len(table)
            if suffix == ".parquet":
                if parquet is None:
                    parquet = stack.enter_context(pyarrow.parquet.ParquetWriter(file, table.schema))
                parquet.write_table(table)
            elif suffix in SHEETS:
                _write_sheet(table, file, SHEETS[suffix], header=number == 0)
            else:
                _write_json_lines(table, file)
    return rows


def _arrow_column(cells: Any, for_sheet: bool, escape: bool) -> Any:
    column = pyarrow.array(cells, from_pandas=True)
    is_text = pyarrow.types.is_string(column.type) or pyarrow.types.is_large_string(column.type)
    if not (for_sheet and is_text):
        return column
    if escape:
        return pyarrow.array(escaped(column.to_pandas()))
    return column.cast(pyarrow.large_string())


def _write_sheet(table: Any, file: IO[bytes], separator: str, header: bool) -> None:
    """Append an Arrow table's rows as CSV or TSV. Arrow quotes either every text or none."""
    if header:
        names = escaped(pd.Series(table.column_names))
        file.write(pd.DataFrame(columns=names).to_csv(sep=separator, index=False).encode())
    texts = [column for column in table.columns if pyarrow.types.is_large_string(column.type)]
    style = "needed" if any(map(_needs_quotes, texts)) else "none"
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=style)
    pyarrow.csv.write_csv(table, file, options)


def _needs_quotes(column: Any) -> bool:
    matches = pyarrow.compute.match_substring_regex(column, NEEDS_QUOTES)
    return bool(pyarrow.compute.any(matches).as_py())


def _write_json_lines(table: Any, file: IO[bytes]) -> None:
    columns = [_without_float32(column) for column in table.columns]
    records = pyarrow.table(columns, table.column_names).to_pylist()
    encode = json.JSONEncoder(ensure_ascii=False).encode
    file.write("".join(encode(record) + "\n" for record in records).encode())


def _without_float32(column: Any) -> Any:
    """A float32 column as float64, converted through text so that 0.1 does not become 0.10000000149011612."""
    if column.type != pyarrow.float32():
        return column
    return column.cast("string").cast("float64")
