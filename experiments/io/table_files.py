"""Opens a table's file within the limits, and reads the kinds whose cells have types: JSON and Parquet."""

import gzip
import io
import json
import logging
import math
import re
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

logger = logging.getLogger(__name__)

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in the order of preference
MOST_CHAOS = 1.0  # by charset-normalizer's measure. Another alphabet that is read as cp1252 lies above it
UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# In cp1252, an accented letter before one of these marks is valid UTF-8 by chance, as the end of “CAFÉ” is.
MARKS_AFTER_A_WORD = "…‘’“”«»–—™®°¹²³\N{NO-BREAK SPACE}".encode("cp1252")
LATIN_LEAD_BYTES = b"\xc2\xc3"  # begin ° and é in UTF-8. As cp1252 they are Â and Ã, which seldom end a word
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

    Args:
        data: A file's bytes.
        path: The file, for messages.
        newline: What ends a line, as for `open`.

    Raises:
        InputError: If it is in none of them, or mixes UTF-8 with other bytes.
    """
    matches = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf)
    chaos = {name: match.chaos for match in matches for name in match.could_be_from_charset}
    encoding = next((name for name in ENCODINGS if name in chaos), None)
    garbled = encoding == "cp1252" and chaos[encoding] > MOST_CHAOS
    if encoding is None or garbled or (encoding != "utf_16" and b"\0" in data):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save it as UTF-8 (in Excel, as CSV UTF-8).")
    if encoding == "cp1252" and _holds_utf8_characters(data):
        raise InputError(
            f"{path} mixes UTF-8 with bytes of another encoding. Correct the characters that an editor shows wrongly, "
            "and save it as UTF-8."
        )
    if encoding != "utf_8":
        logger.info("Reading %s as %s.", path, encoding)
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
    """Read JSON Lines, or one JSON array of objects, as a table of text.

    Returns:
        The table. Its `attrs[NESTED]` names the columns that held lists or objects.

    Raises:
        InputError: If the file holds anything but objects, or is past the limits.
    """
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
    """Read a Parquet file as a table of text, without the index that pandas may have stored in it.

    Returns:
        The table. Its `attrs[NESTED]` names the columns that held lists or objects.

    Raises:
        InputError: If the file is past the limits.
    """
    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(read_bytes(path)))
    refuse_shape(file.metadata.num_rows, len(file.schema_arrow), path)
    refuse_size(sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)), path)
    stored = file.read()
    kept = [index for index, name in enumerate(stored.column_names) if not name.startswith("__index_level")]
    table = pd.DataFrame({index: _column_text(stored[index]) for index in kept}, dtype=str)
    table.columns = pd.Index([stored.column_names[index] for index in kept])
    table.attrs[NESTED] = {column_name(field.name) for field in stored.schema if pyarrow.types.is_nested(field.type)}
    return table


def _holds_utf8_characters(data: bytes) -> bool:
    """Whether `data` has a character of several bytes in UTF-8 that text in cp1252 would not have by chance."""
    for match in UTF8_CHARACTER.finditer(data):
        lead, *rest = match.group()
        if lead in LATIN_LEAD_BYTES or any(byte not in MARKS_AFTER_A_WORD for byte in rest):
            return True
    return False


def _opened(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """The objects of a JSON or JSON Lines file."""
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
    """An Arrow column's cells as text. Arrow converts integers and strings itself, which is much faster."""
    plain = pyarrow.types.is_integer, pyarrow.types.is_string, pyarrow.types.is_large_string
    if any(test(column.type) for test in plain):
        return column.cast(pyarrow.large_string()).to_pandas()
    return [cell_text(value) for value in column.to_pylist()]
