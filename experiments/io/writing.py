"""The one writer of tables."""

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
SHEETS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*SHEETS, ".jsonl", ".parquet")


def suffix_of(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in SUFFIXES or path.name.lower().endswith(".parquet.gz"):
        raise InputError(f"Cannot tell from its suffix how to write {path}. {choices(suffix, SUFFIXES)}")
    return suffix


def formulas(cells: pd.Series) -> pd.Series:
    found = cells.str.slice(0, 1).isin(list("'=+@\t\r-"))
    found[found] = cells[found].str.match(FORMULA)
    return found


def harmful(cells: pd.Series) -> pd.Series:
    """Which cells must not reach a spreadsheet as they are. A line such as `- two eggs` does nothing there."""
    found = formulas(cells)
    return found & ~cells.isin([cell for cell in cells[found] if re.match(LIST_ITEM, cell)])


def escaped(cells: pd.Series) -> pd.Series:
    """With an apostrophe before each cell that a spreadsheet would run."""
    return cells.mask(found, "'" + cells) if (found := formulas(cells)).any() else cells


def unescaped(cells: pd.Series) -> pd.Series:
    return cells.mask(cells.str.startswith("'") & formulas(cells), cells.str.slice(1))


def write_table(path: Path, blocks: Iterable[dict[str, Any]]) -> int:
    """Write blocks of columns as one table, whole or not at all, and count its rows. Sheets are `escaped`."""
    with replacing(path) as scratch:
        return write_into(scratch, path, blocks)


def write_into(scratch: Path, path: Path, blocks: Iterable[dict[str, Any]], escape: bool = True) -> int:
    """Write the table that is to become `path`, and count its rows. Without `escape`, no cell may be `harmful`."""
    suffix, rows = suffix_of(path), 0
    with ExitStack() as stack:
        file: Any = stack.enter_context(scratch.open("wb"))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        parquet = None
        for number, columns in enumerate(blocks):
            table = pyarrow.table({name: _column(cells, suffix in SHEETS, escape) for name, cells in columns.items()})
            rows += len(table)
            if suffix == ".parquet":
                parquet = parquet or stack.enter_context(pyarrow.parquet.ParquetWriter(file, table.schema))
                parquet.write_table(table)
            elif suffix in SHEETS:
                _write_sheet(table, file, SHEETS[suffix], header=number == 0)
            else:
                _write_lines(table, file)
    return rows


def _column(cells: Any, for_sheet: bool, escape: bool) -> Any:
    column = pyarrow.array(cells, from_pandas=True)
    if for_sheet and (pyarrow.types.is_string(column.type) or pyarrow.types.is_large_string(column.type)):
        return pyarrow.array(escaped(column.to_pandas())) if escape else column.cast(pyarrow.large_string())
    return column


def _write_sheet(table: Any, file: IO[bytes], separator: str, header: bool) -> None:
    if header:
        file.write(
            pd.DataFrame(columns=escaped(pd.Series(table.column_names))).to_csv(sep=separator, index=False).encode()
        )
    texts = [column for column in table.columns if pyarrow.types.is_large_string(column.type)]
    quoted = any(pyarrow.compute.any(pyarrow.compute.match_substring_regex(c, '[,;"\t\r\n]')).as_py() for c in texts)
    style = "needed" if quoted else "none"
    pyarrow.csv.write_csv(
        table, file, pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=style)
    )


def _write_lines(table: Any, file: IO[bytes]) -> None:
    # Through text, so that float32 keeps its short spelling.
    short = [c.cast("string").cast("float64") if c.type == pyarrow.float32() else c for c in table.columns]
    encode = json.JSONEncoder(ensure_ascii=False).encode
    file.write("".join(encode(row) + "\n" for row in pyarrow.table(short, table.column_names).to_pylist()).encode())
