"""Finds the header and the separator of a CSV file or a sheet, which may have a title above its table."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hardneg.experiments.io.table_files import column_name
from hardneg.miners.errors import InputError

HEADER_WITHIN = 30  # rows
SAMPLE_ROWS = 200  # that are looked at, the title and the header included
TITLE_ROWS = 3  # the most rows that a title with a known name in it takes, blank ones included
ITEM_COLUMNS = ("query", "reference")  # surer signs of a header than common words such as `text`

Cells = list[list[str]]


@dataclass(frozen=True)
class Header:
    """A row that holds a known name, and so may be the header.

    Attributes:
        separator: The character between cells.
        rows: The file's first rows, split by `separator`.
        index: The header's place in `rows`.
        known: How many of its cells are known names.
    """

    separator: str
    rows: Cells
    index: int
    known: int

    @property
    def names(self) -> list[str]:
        """Its cells, without the empty ones at the end."""
        return trimmed(self.rows[self.index])

    @property
    def body(self) -> Cells:
        """The rows under it that are not blank."""
        return [row for row in self.rows[self.index + 1 :] if trimmed(row)]

    @property
    def all_known(self) -> bool:
        """Whether every cell is a known name."""
        return self.known == len(self.names)

    @property
    def stands_apart(self) -> bool:
        """Whether a blank row follows it, as one often follows a title."""
        return self.index + 1 < len(self.rows) and not trimmed(self.rows[self.index + 1])

    @property
    def names_items(self) -> bool:
        """Whether it holds one of the `ITEM_COLUMNS`."""
        return any(column_name(cell) in ITEM_COLUMNS for cell in self.names)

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
        same_row = [header for header in candidates if header.index == first.index]
        return min(same_row, key=lambda header: sum(len(trimmed(row)) > 1 for row in header.body))

    header = fitting[0] if fitting else first
    for later in fitting[1:]:
        is_rival = later.separator == header.separator and later.known > header.known and not header.all_known
        if is_rival and _is_title_above(header, later, path):
            return later
    above = header.rows[header.index - 1] if header.index else []
    if _looks_like_data(above, header) and not header.all_known:
        raise _no_header(readings, known, path)
    return header


def _candidates(readings: dict[str, Cells], known: Collection[str]) -> list[Header]:
    """The rows with a known name: the earliest first and, of one row's readings, that with the most known names."""
    found = []
    for separator, rows in readings.items():
        for index, row in enumerate(rows[:HEADER_WITHIN]):
            count = sum(column_name(cell) in known for cell in row)
            if count:
                found.append(Header(separator, rows, index, count))
    return sorted(found, key=lambda header: (header.index, -header.known, -len(header.names)))


def _is_title_above(first: Header, later: Header, path: Path) -> bool:
    """Whether `first` is a title, and the header is `later`, which has more known names. Raises if either could be."""
    between = first.rows[first.index + 1 : later.index]
    is_next = not any(map(trimmed, between))
    is_prose = not _looks_like_data(first.rows[first.index], first)
    reads_as_title = is_prose and len(between) < TITLE_ROWS and later.all_known
    if first.names_items and not later.names_items:
        if reads_as_title and first.known == 1:
            raise _two_headers(first, later, path)
        return False
    if reads_as_title or (is_next and _is_set_off(first, later)):
        return True
    if is_next and later.all_known:
        raise _two_headers(first, later, path)
    return False


def _is_set_off(first: Header, later: Header) -> bool:
    """Whether a blank row marks `first` as a title above `later`."""
    if first.names_items != later.names_items:
        return first.stands_apart and later.names_items
    # On Windows, Python's csv module may write a blank row under every row, and then one says nothing.
    return first.stands_apart and not later.stands_apart


def _is_one_column(first: Header, fitting: list[Header], path: Path) -> bool:
    """Whether a row that holds one known name and nothing else is a header, and not a title."""
    for later in fitting:
        if later.body and all(len(row) == len(later.rows[later.index]) for row in later.body):
            padded = len(later.rows[first.index]) > 1
            if padded or _is_set_off(first, later):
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
    remedy = "delete it" if first.stands_apart else "put a blank line under it"
    return InputError(
        f"{path}: either row {first.index + 1} or row {later.index + 1} could be the header. "
        f"If row {first.index + 1} is a title, {remedy}. If it is the header, put another row of data first."
    )
