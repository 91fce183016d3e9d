"""Reads the tables whose header must be found: CSV, TSV and spreadsheets."""

import csv
import io
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import batched, islice
from pathlib import Path

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from hardneg.experiments.io.headers import SAMPLE_ROWS, Cells, Header, find_header, trimmed
from hardneg.experiments.io.table_files import cell_text, read_bytes, refuse_shape, refuse_size, text_lines
from hardneg.miners.errors import InputError

SEPARATORS = ",;\t"
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
LONGEST_CELL = 2**31 - 1  # characters: the most that the csv module allows on every platform
ROWS_AT_ONCE = 16_384  # Arrow holds a cell in a fraction of the memory that Python needs


def read_delimited(path: Path, known: Collection[str]) -> pd.DataFrame:
    """Read CSV or TSV as a table of text.

    Args:
        path: The file.
        known: The column names, in lower case, that mark its header.

    Raises:
        InputError: If it has no clear header, has a malformed row, or is past the limits.
    """
    csv.field_size_limit(LONGEST_CELL)
    lines = text_lines(read_bytes(path, row_marks=(b"\n", b"\r")), path)
    sample = list(islice(lines, SAMPLE_ROWS))
    first_line = next((line for line in sample if line.strip()), "")
    refuse_shape(0, max(map(first_line.count, SEPARATORS)), path)
    header = find_header({separator: _split(sample, separator) for separator in SEPARATORS}, known, path)
    skipped = _lines_above(sample, header)

    def body() -> Iterator[str]:
        lines.seek(0)
        return islice(lines, skipped, None)

    # Where each line is a whole row, a quotation mark is text unless it encloses its cell: TSV is seldom quoted.
    unquoted = header.separator == "\t" and len({line.count("\t") for line in body() if line.strip()}) == 1
    source = map(_with_literal_quotes, body()) if unquoted else body()
    reader = csv.reader(source, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        return _table(trimmed(next(reader)), reader, path, f"Quote any cell that holds {header.separator!r}")
    except csv.Error as error:
        hint = "" if "cells" in str(error) else ". Look for a stray quotation mark at or above it"
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}{hint}.") from error


def read_workbook(path: Path, known: Collection[str]) -> pd.DataFrame:
    """Read the one sheet of a workbook that has a header, as a table of text.

    Args:
        path: The file.
        known: The column names, in lower case, that mark a header.

    Raises:
        InputError: If the file is no workbook or is past the limits, or if no sheet or several have a header.
    """
    data = io.BytesIO(read_bytes(path))
    with suppress(zipfile.BadZipFile):  # .xls is not zipped
        refuse_size(sum(member.file_size for member in zipfile.ZipFile(data).infolist()), path)
    data.seek(0)
    try:
        workbook = CalamineWorkbook.from_filelike(data)
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in workbook.sheet_names
        }
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a spreadsheet: {error}.") from error

    headers = {}
    failures = []
    for name, rows in sheets.items():
        try:
            headers[name] = find_header({",": list(_as_text(rows[:SAMPLE_ROWS]))}, known, path)
        except InputError as error:
            failures.append(error)
    if not headers:
        raise failures[0]
    if len(headers) > 1:
        raise InputError(f"{path} has a table on each of the sheets {', '.join(headers)}. Save one of them alone.")
    name, header = headers.popitem()
    try:
        return _table(header.names, _as_text(sheets[name][header.index + 1 :]), path, "Give that column a name")
    except csv.Error as error:
        raise InputError(f"{path}, sheet {name}: {error}.") from error


def _as_text(rows: list[list]) -> Iterator[list[str]]:
    return ([cell_text(value) for value in row] for row in rows)


def _split(lines: list[str], separator: str) -> Cells:
    """The cells of `lines`, if `separator` is what divides them."""
    return list(csv.reader(map(_with_closed_quotes, lines) if separator == "\t" else lines, delimiter=separator))


def _with_closed_quotes(line: str) -> str:
    """A line of TSV whose quotation marks cannot swallow the lines under it."""
    return _with_literal_quotes(line) if line.count('"') % 2 else line


def _lines_above(sample: list[str], header: Header) -> int:
    """How many lines the rows above the header take. A quoted title may take several."""
    if header.separator == "\t":
        return header.index
    reader = csv.reader(sample, delimiter=header.separator)
    list(islice(reader, header.index))
    return reader.line_num


def _with_literal_quotes(line: str) -> str:
    """A line of TSV, rewritten so that the csv module reads a quotation mark as text unless it encloses its cell."""

    def quoted(cell: str) -> str:
        if '"' not in cell or re.fullmatch(r'"([^"]|"")*"', cell):
            return cell
        return '"' + cell.replace('"', '""') + '"'

    return "\t".join(map(quoted, line.rstrip("\r\n").split("\t")))


def _table(names: list[str], rows: Iterable[list[str]], path: Path, remedy: str) -> pd.DataFrame:
    """The rows under the header. Empty lines at the end are no rows, but an empty cell in quotation marks is one."""
    width = len(names)
    refuse_shape(0, width, path)

    def padded_rows() -> Iterator[list[str]]:
        empty_lines = 0
        for cells in rows:
            if not cells:
                empty_lines += 1
                continue
            if empty_lines:
                yield from [[""] * width] * empty_lines
                empty_lines = 0
            if len(cells) > width and len(trimmed(cells)) > width:
                raise csv.Error(f"{len(cells)} cells under {width} names. {remedy}")
            yield cells if len(cells) == width else (cells + [""] * width)[:width]

    batches = batched(padded_rows(), ROWS_AT_ONCE, strict=False)
    pieces = [pd.DataFrame(batch, columns=names, dtype=str) for batch in batches]
    return pd.concat(pieces, ignore_index=True) if pieces else pd.DataFrame(columns=names, dtype=str)
