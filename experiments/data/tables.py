"""The one reader of users' tables. Every cell comes back as text, so `007`, `NA` and `1e5` stay as typed."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from hardneg.experiments import limits
from hardneg.miners.errors import InputError, choices

SEPARATORS = ",;\t"
HEADER_WITHIN = 30  # lines


def read_table(
    path: Path,
    known: Collection[str],
    renames: Mapping[str, str] | None = None,
    usual: Mapping[str, str] | None = None,
    other_names: Collection[str] = (),
    may_be_empty: bool = False,
) -> pd.DataFrame:
    """Read CSV, TSV, Parquet or JSON Lines, gzipped or not.

    Names are in lower case, cells are stripped, an empty cell is "", and blank rows are gone. The header is
    the early line that holds most of the `known` and `other_names`. `renames` maps our names to the file's.
    So does `usual`, but only where the file has such a column. `attrs["spelled"]` has each name as the file wrote it.
    """
    renames, usual = ({_name(k): _name(v) for k, v in (names or {}).items()} for names in (renames, usual))
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV, in UTF-8.")
    try:
        data = _bytes(path)
        if suffix == ".parquet":
            table = _parquet(data, path)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            table = _json_lines(data.decode("utf-8-sig"), path)
        else:
            table = _delimited(
                data.decode("utf-8-sig"), {*known, *other_names, *renames.values(), *usual.values()}, path
            )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8 (in Excel, as CSV UTF-8)."
        ) from error
    except UnicodeEncodeError as error:
        raise InputError(f"{path} holds half of a character, in {error.object[: error.end][-40:]!a}.") from error
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error

    _refuse_shape(*table.shape, path)
    spelled = {_name(name): str(name).strip() for name in table.columns} | table.attrs
    table.columns = pd.Index([_name(name) for name in table.columns])
    table = table.loc[:, table.columns != ""]
    if table.columns.has_duplicates:
        raise InputError(f"{path} has two columns named {table.columns[table.columns.duplicated()][0]!r}.")
    table = pd.DataFrame({name: table[name].fillna("").astype(str).str.strip() for name in table})
    table = table[(table != "").any(axis=1)].reset_index(drop=True)
    if table.empty and not may_be_empty:
        raise InputError(f"{path} has no rows.")
    renames = {k: v for k, v in usual.items() if v in table and v not in renames.values()} | renames
    for ours, theirs in renames.items():
        if ours not in known:
            raise InputError(f"A column cannot be mapped to {ours!r}. {choices(ours, known)}")
        if theirs not in table:
            raise InputError(f"{path} has no column {theirs!r}. {choices(theirs, table.columns)}")
    table = table.drop(columns=list(renames.values())).assign(**{k: table[v] for k, v in renames.items()})
    table.attrs["spelled"] = spelled | {ours: spelled[theirs] for ours, theirs in renames.items()}
    return table


def _bytes(path: Path) -> bytes:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        parts, size = list[bytes](), path.stat().st_size
        while max(size, sum(map(len, parts))) <= limits.TABLE_BYTES:
            if not (part := file.read(1 << 24)):
                return b"".join(parts)
            parts.append(part)
    raise InputError(f"{path} holds more than the limit of {limits.TABLE_BYTES >> 30} GB. Split it.")


def _refuse_shape(rows: int, columns: int, path: Path) -> None:
    if rows > limits.ROWS or columns > limits.COLUMNS:
        raise InputError(f"{path} is past the limit of {limits.ROWS:,} rows and {limits.COLUMNS:,} columns.")


def _name(header: Any) -> str:
    return str(header).strip().lower()


def _delimited(text: str, known: set[str], path: Path) -> pd.DataFrame:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text, newline="")
    headers = [
        (len(known & set(map(_name, cells))), len(cells), -at, separator)
        for at, line in enumerate(islice(lines, HEADER_WITHIN))
        for separator in SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    if not text.strip():
        raise InputError(f"{path} is empty.")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save the file as UTF-8 (in Excel, as CSV UTF-8).")
    found, _, skip, separator = max(headers, key=lambda header: (header[0], header[2], header[1]))
    if not found:
        raise InputError(
            f"{path} has no header with any of {', '.join(sorted(known))}; it begins "
            f"{text.strip().splitlines()[0][:80]!r}. Other names can be mapped, as in --column query=question."
        )
    lines.seek(0)
    body = list(islice(lines, -skip, None))
    if separator == "\t" and len({line.count("\t") for line in body if line.strip()}) == 1:
        # Each line is a whole row, so a quotation mark is text unless it encloses its cell: TSV is seldom quoted.
        body = ["\t".join(map(_quoted, line.rstrip("\r\n").split("\t"))) for line in body]
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)

    def rows(width: int) -> Iterator[tuple[str, ...]]:
        for cells in reader:
            if len(cells) > width and any(cell.strip() for cell in cells[width:]):
                raise csv.Error(f"{len(cells)} cells under {width} names. Quote any cell that holds {separator!r}")
            yield tuple(cells if len(cells) == width else (cells + [""] * width)[:width])

    try:
        header = next(reader)
        while not header[-1].strip():
            header.pop()
        _refuse_shape(len(body) - 1, len(header), path)
        # In pieces, since Arrow holds a cell in a fraction of the memory that Python needs.
        pieces = iter(partial(_next_rows, rows(len(header))), [])
        tables = [pd.DataFrame(piece, columns=header, dtype=str) for piece in chain([[]], pieces)]
        return pd.concat(tables, ignore_index=True)
    except csv.Error as error:
        hint = "" if "cells" in str(error) else ". Look for a stray quotation mark at or above it"
        raise InputError(f"{path}, line {reader.line_num - skip}: {error}{hint}.") from error


def _next_rows(rows: Iterator[Any]) -> list[Any]:
    return list(islice(rows, 16_384))


def _quoted(cell: str) -> str:
    return cell if '"' not in cell or re.fullmatch(r'"([^"]|"")*"', cell) else '"' + cell.replace('"', '""') + '"'


def _json_lines(text: str, path: Path) -> pd.DataFrame:
    records, spelled = [], dict[str, str]()
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line.strip() or "{}", parse_int=str, parse_float=str, parse_constant=lambda _: None)
            records.append({_name(key): _text(value) for key, value in record.items()})
            spelled = spelled or {_name(key): key.strip() for key in record}
        except (ValueError, AttributeError) as error:
            raise InputError(f"{path}, line {number}: JSON Lines needs one whole object on each line.") from error
    table = pd.DataFrame(records, dtype=str)
    table.attrs.update(spelled.items())
    return table


def _parquet(data: bytes, path: Path) -> pd.DataFrame:
    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
    _refuse_shape(file.metadata.num_rows, len(file.schema_arrow), path)
    table = file.read()
    names = [name for name in table.column_names if not name.startswith("__index_level")]
    return pd.DataFrame({name: _texts(table[name]) for name in names}, dtype=str)


def _texts(column: Any) -> Any:
    plain = pyarrow.types.is_integer, pyarrow.types.is_string, pyarrow.types.is_large_string
    if any(test(column.type) for test in plain):
        return column.cast(pyarrow.large_string()).to_pandas()
    return [_text(value) for value in column.to_pylist()]


def _text(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return json.dumps(value, default=str) if isinstance(value, list | dict | bool) else str(value)
