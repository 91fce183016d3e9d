"""What an importer returns, and the functions with which it reads a benchmark's own files."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from hardneg.miners import InputError

Row = dict[str, Any]  # one row of a manifest, by column

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")
HIDDEN_PREFIXES = (".", "__MACOSX")
UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")  # how Python holds a byte of a file's name that is not UTF-8


@dataclass
class ImportedData:
    """What an importer found in a data set's folder.

    Attributes:
        extends: The built-in recipe that the benchmark's recipe extends.
        settings: The recipe keys that the benchmark's protocol changes, with their values.
        rows: The manifest's rows, in which files are `Path`s.
        missing: One missing file for each row that was left out.
        notes: Remarks for the user.
    """

    extends: str
    settings: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, **row: Any) -> None:
        """Add a row with these columns or, if one of its files does not exist, note that file as missing.

        Raises:
            InputError: If a file's name is not UTF-8.
        """
        absent = [value for value in row.values() if isinstance(value, Path) and not value.is_file()]
        if UNDECODABLE_BYTE.search("".join(map(str, row.values()))):
            raise InputError(f"A file's name is not UTF-8. Rename it: {row.get('query') or row.get('reference')!a}")
        if absent:
            self.missing.append(absent[0])
        else:
            self.rows.append(row)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Yield `path`, and turn whatever goes wrong while it is read or parsed into an `InputError` that names it."""
    try:
        yield path
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"This layout needs {path}: {error.strerror or error}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, NotImplementedError, ParseError) as error:
        raise InputError(f"{path} is not as this layout has it ({type(error).__name__}: {error}).") from error


def read_headerless_csv(path: Path) -> list[list[str]]:
    """Return the rows of a CSV file that has no header, without blank rows and without spaces around the cells."""
    rows = csv.reader(path.read_text("utf-8-sig").splitlines())
    return [[cell.strip() for cell in row] for row in rows if any(row)]


def entries(folder: Path) -> list[Path]:
    """Return the files and folders in a `folder`, sorted, without hidden ones.

    Raises:
        InputError: If the folder cannot be listed.
    """
    with reading(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith(HIDDEN_PREFIXES))


def subfolders(folder: Path) -> list[Path]:
    """Return those `entries` of a `folder` that are folders."""
    return [path for path in entries(folder) if path.is_dir()]


def pictures(folder: Path) -> list[Path]:
    """Return the picture files among a `folder`'s `entries`, followed by those at any depth below it."""
    found = [path for path in entries(folder) if path.suffix.lower() in PICTURE_SUFFIXES and path.is_file()]
    for subfolder in subfolders(folder):
        found.extend(pictures(subfolder))
    return found
