"""One column of inputs, read through once so that no bad file surprises a run later."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data.inputs import Inputs, Side
from hardneg.experiments.data.manifest import Manifest
from hardneg.miners import InputError
from hardneg.miners.relations.labels import normalise_text

KEEP_BYTES = 1 << 30  # a column that decodes to less than this stays in memory
ABSENT = 0
SAMPLED_CELLS = 200  # of a column, to tell whether it holds paths
FEWEST_PATHS = 0.9  # the share of them that must name files

Progress = Callable[[str, int, int], None]  # what is being done, how much is done, and of how much


def quiet(task: str, done: int, total: int) -> None:
    """Shows no progress."""


@dataclass(frozen=True)
class View:
    """Row i is `values[index[i]]`: an item if `decoded`, else a cell to read. Rows may share one.

    `content` is a hash of a file's bytes, or of text after folding case and spaces. It is `ABSENT`
    where the cell is empty. If the cells are paths, each value has its file in `paths`, and in `owners` the id
    of a row of `source` that names it.
    """

    side: Side
    values: np.ndarray
    index: np.ndarray
    content: np.ndarray
    decoded: bool
    source: str = ""
    paths: np.ndarray = field(default_factory=lambda: np.empty(0, object))
    owners: np.ndarray = field(default_factory=lambda: np.empty(0, object))

    @property
    def holds_paths(self) -> bool:
        return len(self.paths) > 0

    def __getitem__(self, rows: np.ndarray) -> View:
        return replace(self, index=self.index[rows], content=self.content[rows])

    @property
    def present(self) -> np.ndarray:
        return self.content != ABSENT

    def only(self, keep: np.ndarray) -> View:
        """This view with the other rows' cells empty, so that they are not embedded."""
        return replace(self, content=np.where(keep, self.content, ABSENT))

    def compact(self, rows: np.ndarray) -> View:
        """These rows, without the values of the others."""
        at = self.index[rows]
        part = replace(self[rows], values=self.values[at], index=np.arange(len(at)))
        return replace(part, paths=self.paths[at], owners=self.owners[at]) if self.holds_paths else part

    def items(self, rows: Any, inputs: Inputs) -> Any:
        """These rows' items, read now if they were not kept.

        Raises:
            InputError: Naming the file and its row, if one can no longer be read.
        """
        if self.decoded:
            return self.values[self.index[rows]]
        return [self._read(at, inputs) for at in self.index[rows]]

    def _read(self, at: int, inputs: Inputs) -> Any:
        try:
            return inputs.read(self.values[at], self.side)
        except Exception as error:  # decoders raise every kind
            if not self.holds_paths or isinstance(error, InputError):
                raise
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"{self.source}, row {self.owners[at]!r}: cannot read {self.values[at]}: {cause}"
            ) from error

    def any_item(self, inputs: Inputs) -> Any:
        """A batch of one item, for a worker that has no rows but must know the embeddings' shape."""
        return replace(self, index=np.zeros(1, int)).items([0], inputs)


def read_view(manifest: Manifest, side: Side, inputs: Inputs, progress: Progress = quiet) -> View:
    cells = manifest.table.assign(**{side: manifest.table.get(side, "")})[side]
    (codes, names), folder = cells.mask(cells == "").factorize(), Path(manifest.source).absolute().parent
    files: dict[str, Any] = {}
    if inputs.files:
        values = np.array([str(folder / Path(name.replace("\\", "/")).expanduser()) for name in names], object)
        _, first_rows = np.unique(codes[codes >= 0], return_index=True)
        owners = np.flatnonzero(codes >= 0)[first_rows]
        hashes, items = _read_files(values, owners, manifest, side, inputs, progress)
        files = {"source": manifest.source, "paths": values, "owners": manifest.column("id")[owners]}
    elif names_files(manifest, side):
        raise InputError(f"{manifest.source}: {side} names files, such as {names[0]}, but this model reads text.")
    else:
        values, items = np.array(names, object), None
        hashes = [text_hash(text) for text in values]
    content = np.array([*hashes, ABSENT], np.int64)[codes]
    return View(side, values if items is None else _stacked(items), codes, content, items is not None, **files)


def names_files(manifest: Manifest, side: str) -> bool:
    """Whether the column holds paths: nearly all of its distinct cells, in a sample, name files that exist."""
    folder = Path(manifest.source).absolute().parent
    cells = manifest.table.get(side, pd.Series([], dtype=str))
    cells = cells[cells != ""]
    sample = cells.iloc[:: 1 + len(cells) // SAMPLED_CELLS].unique()
    found = sum("." in cell and _is_file(str(folder / cell.replace("\\", "/"))) for cell in sample)
    return len(sample) > 0 and found >= FEWEST_PATHS * len(sample)


def text_hash(text: str) -> int:
    """The `content` of a text."""
    return _hash(normalise_text(text).encode()) if text else ABSENT


def view_of(side: Side, arrays: Any, inputs: Inputs) -> View:
    """A view of built-in data, which is made in memory."""
    content = np.array([_hash(array.tobytes()) for array in arrays], np.int64)
    return View(side, _stacked([inputs.read(array, side) for array in arrays]), np.arange(len(arrays)), content, True)


def _read_files(
    paths: np.ndarray, rows: np.ndarray, manifest: Manifest, side: Side, inputs: Inputs, progress: Progress
) -> tuple[list[int], list[np.ndarray] | None]:
    for path, row in zip(paths, rows, strict=True):
        if not _is_file(path):
            hint = "" if Path(path).suffix[1:].isalnum() else " If the column holds text, use the text recipe."
            raise manifest.error(row, f"the {side} file {path[:300]} does not exist.{hint}")

    def read(at: int) -> tuple[int, np.ndarray]:
        try:
            return _hash(Path(paths[at]).read_bytes()), inputs.read(paths[at], side)
        except InputError:
            raise
        except Exception as error:  # decoders raise every kind
            raise manifest.error(rows[at], f"cannot read {paths[at]}: {error}") from error

    hashes, items, size = [], [], 0
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), 256):
            for digest, item in pool.map(read, range(start, min(start + 256, len(paths)))):
                hashes.append(digest)
                size += getattr(item, "nbytes", KEEP_BYTES)
                if size * len(paths) < KEEP_BYTES * len(hashes):
                    items.append(item)
            progress(f"checking {side} files", len(hashes), len(paths))
    return hashes, items if len(items) == len(paths) else None


def _is_file(path: str) -> bool:
    try:
        return Path(path).is_file()
    except OSError, ValueError:  # no name at all
        return False


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True) | 1


def _stacked(items: list[np.ndarray]) -> np.ndarray:
    return np.stack(items) if len({item.shape for item in items}) == 1 else np.fromiter(items, object)
