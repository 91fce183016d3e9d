"""Finds the header and the separator of a CSV file or a sheet, which may have a title above its table."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hardneg.experiments.io.table_files import column_name
from hardneg.miners.errors import InputError

HEADER_WITHIN = 30  # rows
SAMPLE_ROWS = 200  # that are looked at, the title and the header included

Cells = list[list[str]]


@dataclass(frozen=True)
class Header:
    """A row that holds a known name, and so may be the header.

    Attributes:
        rows: The file's first rows, split by `separator`.
        at: The header's place in `rows`.
        known: How many of its cells are known names.
    """

    separator: str
    rows: Cells
    at: int
    known: int

    @property
    def names(self) -> list[str]:
        """Its cells, without the empty ones at the end."""
        return trimmed(self.rows[self.at])

    @property
    def body(self) -> Cells:
        """The rows under it that are not blank."""
        return [row for row in self.rows[self.at + 1 :] if trimmed(row)]

    @property
    def all_known(self) -> bool:
        """Whether every cell is a known name."""
        return self.known == len(self.names)

    @property
    def stands_apart(self) -> bool:
        """Whether a blank row follows it, as one often follows a title."""
        return self.at + 1 < len(self.rows) and not trimmed(self.rows[self.at + 1])

    def fits_body(self) -> bool:
        """Return True if it has several columns, and so have most of the rows under it."""
        width = len(self.names)
        fitting = sum(len(row) > 1 and len(trimmed(row)) <= width for row in self.body)
        return width > 1 and 2 * fitting >= len(self.body)


def trimmed(row: list[str]) -> list[str]:
    """Return `row` without the empty cells at its end."""
    end = len(row)
    while end and not row[end - 1].strip():
        end -= 1
    return row[:end]


def find_header(readings: dict[str, Cells], known: Collection[str], path: Path) -> Header:
    """Return the header: the first row with a known name whose columns the rows under it share.

    A row of data may hold known names too, so a later row wins only where the earlier one looks like a title.

    Args:
        readings: For each possible separator, the file's first rows as it splits them.
        known: Column names, in lower case.
        path: The file, for messages.

    Raises:
        InputError: If no row is a header, or if two could be.
    """
    candidates = _candidates(readings, known)
    if not candidates:
        raise _no_header(readings, known, path)
    fitting = [header for header in candidates if header.fits_body()]
    first = candidates[0]
    if len(first.names) == 1 and _is_one_column(first, fitting, path):
        same_row = [header for header in candidates if header.at == first.at]
        return min(same_row, key=lambda header: sum(len(trimmed(row)) > 1 for row in header.body))

    header = fitting[0] if fitting else first
    for later in fitting[1:]:
        if later.separator == header.separator and later.known > header.known and not header.all_known:
            between = header.rows[header.at + 1 : later.at]
            if not _looks_like_data(header.rows[header.at], header) and len(between) < 3 and later.all_known:
                return later
            if header.stands_apart and not any(map(trimmed, between)):
                return later
            if not between and later.all_known:
                raise _two_headers(header, later, path)
    above = header.rows[header.at - 1] if header.at else []
    if _looks_like_data(above, header) and not header.all_known:
        raise _no_header(readings, known, path)
    return header


def _candidates(readings: dict[str, Cells], known: Collection[str]) -> list[Header]:
    """The earliest first and, of one row's readings, that with the most known names."""
    found = []
    for separator, rows in readings.items():
        for at, row in enumerate(rows[:HEADER_WITHIN]):
            if count := sum(column_name(cell) in known for cell in row):
                found.append(Header(separator, rows, at, count))
    return sorted(found, key=lambda header: (header.at, -header.known, -len(header.names)))


def _is_one_column(first: Header, fitting: list[Header], path: Path) -> bool:
    """Whether a row that holds one known name and nothing else is a header, and not a title."""
    for later in fitting:
        if later.body and all(len(row) == len(later.rows[later.at]) for row in later.body):
            padded = len(later.rows[first.at]) > 1
            if first.stands_apart or padded:
                return False
            if later.known > 1:
                raise _two_headers(first, later, path)
    return True


def _looks_like_data(row: list[str], header: Header) -> bool:
    """Whether `row` fills the header's columns. A title does not, or has a space after its commas as prose does."""
    cells = trimmed(row)
    return len(cells) == len(header.names) > 1 and not any(cell.startswith(" ") for cell in cells)


def _no_header(readings: dict[str, Cells], known: Collection[str], path: Path) -> InputError:
    separator, rows = next(iter(readings.items()))
    start = next((separator.join(row) for row in rows if trimmed(row)), None)
    if start is None:
        return InputError(f"{path} is empty.")
    return InputError(
        f"{path} has no header with any of {', '.join(sorted(known))}; it begins {start[:80]!r}. "
        "Other names can be mapped, as in --column query=question."
    )


def _two_headers(first: Header, later: Header, path: Path) -> InputError:
    return InputError(
        f"{path}: either row {first.at + 1} or row {later.at + 1} could be the header. If row {first.at + 1} is a "
        "title, put a blank line under it. If it is the header, put another row of data first."
    )
