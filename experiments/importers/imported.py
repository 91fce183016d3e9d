"""What an importer returns, and how it reads a benchmark's own files."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from hardneg.miners import InputError

Row = dict[str, Any]
PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")


@dataclass
class ImportedData:
    """A manifest's rows, with files as `Path`s, and the settings that turn a built-in recipe into the benchmark's."""

    extends: str
    settings: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)  # one file of each row that was left out
    notes: list[str] = field(default_factory=list)

    def add(self, **row: Any) -> None:
        absent = [value for value in row.values() if isinstance(value, Path) and not value.is_file()]
        if re.search("[\udc80-\udcff]", "".join(map(str, row.values()))):
            raise InputError(f"A file's name is not UTF-8. Rename it: {row.get('query') or row.get('reference')!a}")
        if absent:
            self.missing.append(absent[0])
        else:
            self.rows.append(row)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns whatever goes wrong with one of the benchmark's files into a message that names it."""
    try:
        yield path
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"This layout needs {path}: {error.strerror or error}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, NotImplementedError, ParseError) as error:
        raise InputError(f"{path} is not as this layout has it ({type(error).__name__}: {error}).") from error


def headerless(path: Path) -> list[list[str]]:
    """The rows of one of the benchmarks' lists, which have no header."""
    rows = csv.reader(path.read_text("utf-8-sig").splitlines())
    return [[cell.strip() for cell in row] for row in rows if any(row)]


def entries(folder: Path) -> list[Path]:
    """A folder's entries in order, without hidden ones."""
    with reading(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def pictures(folder: Path) -> list[Path]:
    """The pictures in a folder and below it."""
    found = [path for path in entries(folder) if path.suffix.lower() in PICTURES and path.is_file()]
    return found + [path for below in subfolders(folder) for path in pictures(below)]
