"""Opens a table's file within the limits, and reads the kinds whose cells have types: JSON and Parquet."""

import gzip
import io
import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import pandas as pd
import pyarrow
import pyarrow.parquet

from hardneg.experiments.io import limits
from hardneg.miners.errors import InputError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in the order of preference
MOST_CHAOS = 1.0  # by charset-normalizer's measure. Another alphabet that is read as cp1252 lies above it
CHUNK_BYTES = 1 << 24
NESTED = "nested"  # the key in a table's `attrs` that lists the columns with lists or objects in them


def read_bytes(path: Path, row_marks: tuple[bytes, ...] = ()) -> bytes:
    """Return a file's bytes, unzipped, after a pass that checks the limits and keeps nothing.

    Args:
        path: The file.
        row_marks: Bytes that occur once in each row. The most frequent of them counts the rows.

    Raises:
        InputError: If the file has too many bytes or rows.
    """
    refuse_size(path.stat().st_size, path)
    size = 0
    counts = dict.fromkeys(row_marks, 0)
    with _opened(path) as file:
        for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
            size += len(chunk)
            refuse_size(size, path)
            for mark in row_marks:
                counts[mark] += chunk.count(mark)
                refuse_shape(counts[mark] - 1, 0, path)
    with _opened(path) as file:
        return file.read()


def text_lines(data: bytes, path: Path, newline: str = "") -> io.TextIOWrapper:
    """Return `data` as a stream of text, which may be in UTF-8, UTF-16 or cp1252.

    Raises:
        InputError: If it is in none of them.
    """
    matches = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf)
    chaos = {name: match.chaos for match in matches for name in match.could_be_from_charset}
    encoding = next((name for name in ENCODINGS if name in chaos), None)
    garbled = encoding == "cp1252" and chaos[encoding] > MOST_CHAOS
    if encoding is None or garbled or (encoding != "utf_16" and b"\0" in data):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save it as UTF-8 (in Excel, as CSV UTF-8).")
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig" if encoding == "utf_8" else encoding, newline=newline)


def refuse_size(size: int, path: Path) -> None:
    """Raise `InputError` if a table of `size` bytes is past the limit."""
    if size > limits.TABLE_BYTES:
        raise InputError(f"{path} holds more than the limit of {limits.TABLE_BYTES >> 30} GB. Split it.")


def refuse_shape(rows: int, columns: int, path: Path) -> None:
    """Raise `InputError` if a table of this shape is past the limits."""
    if rows > limits.ROWS or columns > limits.COLUMNS:
        raise InputError(f"{path} is past the limit of {limits.ROWS:,} rows and {limits.COLUMNS:,} columns.")


def column_name(header: Any) -> str:
    """Return the name by which a column is known: its header, stripped and in lower case."""
    return str(header).strip().lower()


def cell_text(value: Any) -> str:
    """Return a typed value as a cell's text. None and NaN are empty, and lists and objects are JSON."""
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list | dict | bool):
        return json.dumps(value, default=str)
    return str(value)


def read_json_table(path: Path) -> pd.DataFrame:
    """Read JSON Lines, or one JSON array of objects, as a table of text."""
    rows = []
    spelled = dict[str, str]()
    nested = set[str]()
    for record in _records(path):
        row = {}
        for key, value in record.items():
            name = column_name(key)
            row[spelled.setdefault(name, key)] = cell_text(value)
            if isinstance(value, list | dict):
                nested.add(name)
        rows.append(row)
        refuse_shape(len(rows), len(spelled), path)
    table = pd.DataFrame(rows, dtype=str)
    table.attrs[NESTED] = nested
    return table


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file as a table of text."""
    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(read_bytes(path)))
    refuse_shape(file.metadata.num_rows, len(file.schema_arrow), path)
    refuse_size(sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)), path)
    stored = file.read()
    kept = [at for at, name in enumerate(stored.column_names) if not name.startswith("__index_level")]
    table = pd.DataFrame({at: _column_text(stored[at]) for at in kept}, dtype=str)
    table.columns = pd.Index([stored.column_names[at] for at in kept])
    table.attrs[NESTED] = {column_name(field.name) for field in stored.schema if pyarrow.types.is_nested(field.type)}
    return table


def _opened(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _records(path: Path) -> Iterator[dict[str, Any]]:
    # Numbers stay as they were typed, so that the id 1e5 is not 100000.
    parse = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
    row_marks = (b"{",) if ".json" in (suffix.lower() for suffix in path.suffixes) else (b"\n",)
    lines = text_lines(read_bytes(path, row_marks), path, newline="\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        is_array = line.lstrip().startswith("[")
        try:
            records = parse(line + lines.read()) if is_array else [parse(line)]
        except json.JSONDecodeError as error:
            raise _not_objects(path, number + error.lineno - 1 if is_array else number) from error
        if not all(isinstance(record, dict) for record in records):
            raise _not_objects(path, number)
        yield from records


def _not_objects(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: JSON needs one whole object on each line, or one array of objects.")


def _column_text(column: Any) -> Any:
    plain = pyarrow.types.is_integer, pyarrow.types.is_string, pyarrow.types.is_large_string
    if any(test(column.type) for test in plain):
        return column.cast(pyarrow.large_string()).to_pandas()
    return [cell_text(value) for value in column.to_pylist()]
