"""A view is one column of items: the queries or the references. Its files are all checked before a run starts."""

import hashlib
import logging
from collections.abc import Callable, Iterable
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

logger = logging.getLogger(__name__)

KEEP_BYTES = 1 << 30  # a column that decodes to less than this stays in memory
ABSENT = 0  # the content of an empty cell. Every hash is odd
FILES_AT_ONCE = 256  # that are read between two reports of progress
LONGEST_SHOWN_PATH = 300  # characters in a message, since the cell may be a whole text
SAMPLED_CELLS = 200  # of a column, to tell whether it holds paths
FEWEST_PATHS = 0.9  # the share of them that must name files

Progress = Callable[[str, int, int], None]  # what is being done, how much is done, and of how much


def quiet(task: str, done: int, total: int) -> None:
    """Show no progress. This is the default `Progress`."""


@dataclass(frozen=True)
class View:
    """The queries or the references of N rows. Rows with the same cell share one of the V distinct values.

    Attributes:
        side: Whether these are queries or references.
        values: [V] the items if `decoded`, and otherwise the texts or absolute paths to read them from.
        index: [N] each row's place in `values`, or -1 for an empty cell.
        content: [N] a hash of each row's file, or of its text after folding case and spaces. Copies have the same
            hash, and an empty cell has `ABSENT`.
        decoded: Whether `values` holds the items themselves.
        source: The manifest's name, for messages.
        paths: [V] each value's file. Empty unless the cells are paths.
        row_ids: [V] the id of a row that names each file, for messages. Empty unless the cells are paths.
    """

    side: Side
    values: np.ndarray
    index: np.ndarray
    content: np.ndarray
    decoded: bool
    source: str = ""
    paths: np.ndarray = field(default_factory=lambda: np.empty(0, object))
    row_ids: np.ndarray = field(default_factory=lambda: np.empty(0, object))

    @property
    def holds_paths(self) -> bool:
        """Whether the manifest's cells name files."""
        return len(self.paths) > 0

    def __getitem__(self, rows: np.ndarray) -> View:
        """Return the view of these `rows`. It shares all the values with this one."""
        return replace(self, index=self.index[rows], content=self.content[rows])

    @property
    def present(self) -> np.ndarray:
        """[N] True for each row whose cell is not empty."""
        return self.content != ABSENT

    def only(self, keep: np.ndarray) -> View:
        """Return this view with an empty cell wherever the [N] mask `keep` is False, so that it is not embedded."""
        return replace(self, content=np.where(keep, self.content, ABSENT))

    def compact(self, rows: np.ndarray) -> View:
        """Return the view of these `rows` without the other rows' values, which is cheaper to send to a worker."""
        kept = self.index[rows]
        part = replace(self[rows], values=self.values[kept], index=np.arange(len(kept)))
        if not self.holds_paths:
            return part
        return replace(part, paths=self.paths[kept], row_ids=self.row_ids[kept])

    def items(self, rows: Any, inputs: Inputs) -> Any:
        """Return the items of some rows, as an array or a list.

        Args:
            rows: The numbers of rows whose cells are not empty.
            inputs: Reads the items, unless they were kept in memory.

        Raises:
            InputError: Naming the file and its row, if one can no longer be read.
        """
        if self.decoded:
            return self.values[self.index[rows]]
        return [self._read(value_index, inputs) for value_index in self.index[rows]]

    def _read(self, value_index: int, inputs: Inputs) -> Any:
        try:
            return inputs.read(self.values[value_index], self.side)
        except Exception as error:  # decoders raise every kind
            if not self.holds_paths or isinstance(error, InputError):
                raise
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"{self.source}, row {self.row_ids[value_index]!r}: cannot read {self.values[value_index]}: {cause}"
            ) from error

    def any_item(self, inputs: Inputs) -> Any:
        """Return a batch of one item, for a worker that has no rows but must know the embeddings' shape."""
        return replace(self, index=np.zeros(1, int)).items([0], inputs)


def read_view(manifest: Manifest, side: Side, inputs: Inputs, progress: Progress = quiet) -> View:
    """Return one column of a manifest as a view. If its cells are paths, every file is read once.

    Args:
        manifest: The rows. Relative paths start at its folder.
        side: The column. If the manifest lacks it, every cell is empty.
        inputs: Reads the items.
        progress: Is told how many files have been checked.

    Raises:
        InputError: If a file is missing or cannot be read, or if the cells are paths and `inputs` takes text.
    """
    cells = manifest.table.assign(**{side: manifest.table.get(side, "")})[side]
    index, distinct_cells = cells.mask(cells == "").factorize()
    if inputs.files:
        return _view_of_files(manifest, side, index, distinct_cells, inputs, progress)
    if names_files(manifest, side):
        raise InputError(
            f"{manifest.source}: {side} names files, such as {distinct_cells[0]}, but this model reads text."
        )
    texts = np.array(distinct_cells, object)
    hashes = [text_hash(text) for text in texts]
    return View(side, texts, index, _content_of_rows(hashes, index), decoded=False)


def names_files(manifest: Manifest, side: str) -> bool:
    """Return True if the column `side` holds paths: nearly all its distinct cells, in a sample, name existing files."""
    folder = Path(manifest.source).absolute().parent
    cells = manifest.table.get(side, pd.Series([], dtype=str))
    cells = cells[cells != ""]
    stride = 1 + len(cells) // SAMPLED_CELLS
    sample = cells.iloc[::stride].unique()
    found = sum("." in cell and _is_file(str(folder / cell.replace("\\", "/"))) for cell in sample)
    return len(sample) > 0 and found >= FEWEST_PATHS * len(sample)


def text_hash(text: str) -> int:
    """Return the hash that `View.content` has for `text`."""
    return bytes_hash(normalise_text(text).encode()) if text else ABSENT


def view_of(side: Side, arrays: Any, inputs: Inputs) -> View:
    """Return a view of built-in data, which is made in memory.

    Args:
        side: Whether these are queries or references.
        arrays: An array for each row.
        inputs: Turns each array into an item.
    """
    content = np.array([bytes_hash(array.tobytes()) for array in arrays], np.int64)
    items = _stacked([inputs.read(array, side) for array in arrays])
    return View(side, items, np.arange(len(arrays)), content, decoded=True)


def _view_of_files(
    manifest: Manifest, side: Side, index: np.ndarray, cells: Iterable[str], inputs: Inputs, progress: Progress
) -> View:
    """The view of a column of paths. `cells` are its distinct cells, and `index` has each row's place in them."""
    folder = Path(manifest.source).absolute().parent
    paths = np.array([str(folder / Path(cell.replace("\\", "/")).expanduser()) for cell in cells], object)
    filled_rows = np.flatnonzero(index >= 0)
    _, first_uses = np.unique(index[filled_rows], return_index=True)
    first_rows = filled_rows[first_uses]
    _refuse_missing_files(paths, first_rows, manifest, side)
    hashes, items = _read_files(paths, first_rows, manifest, side, inputs, progress)
    if items is None:
        logger.info("The %s files are not kept in memory, and will be read again for each batch.", side)
    return View(
        side,
        paths if items is None else _stacked(items),
        index,
        _content_of_rows(hashes, index),
        decoded=items is not None,
        source=manifest.source,
        paths=paths,
        row_ids=manifest.column("id")[first_rows],
    )


def _content_of_rows(hashes: list[int], index: np.ndarray) -> np.ndarray:
    """Each row's hash. The index of an empty cell is -1, so it takes the last entry."""
    return np.array([*hashes, ABSENT], np.int64)[index]


def _refuse_missing_files(paths: np.ndarray, rows: np.ndarray, manifest: Manifest, side: Side) -> None:
    for path, row in zip(paths, rows, strict=True):
        if not _is_file(path):
            hint = "" if Path(path).suffix[1:].isalnum() else " If the column holds text, use the text recipe."
            raise manifest.error(row, f"the {side} file {path[:LONGEST_SHOWN_PATH]} does not exist.{hint}")


def _read_files(
    paths: np.ndarray, rows: np.ndarray, manifest: Manifest, side: Side, inputs: Inputs, progress: Progress
) -> tuple[list[int], list[np.ndarray] | None]:
    """Each file's hash, and the decoded items if they fit in `KEEP_BYTES`. `rows` has a row that names each file."""

    def read(path: str, row: int) -> tuple[int, np.ndarray]:
        try:
            return bytes_hash(Path(path).read_bytes()), inputs.read(path, side)
        except InputError:
            raise
        except Exception as error:  # decoders raise every kind
            raise manifest.error(row, f"cannot read {path}: {error}") from error

    logger.info("Checking %d %s files.", len(paths), side)
    hashes = []
    items = []
    bytes_so_far = 0
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), FILES_AT_ONCE):
            chunk = slice(start, start + FILES_AT_ONCE)
            for digest, item in pool.map(read, paths[chunk], rows[chunk]):
                hashes.append(digest)
                bytes_so_far += getattr(item, "nbytes", KEEP_BYTES)
                all_would_fit = bytes_so_far * len(paths) < KEEP_BYTES * len(hashes)  # at the mean size so far
                if all_would_fit:
                    items.append(item)
            progress(f"checking {side} files", len(hashes), len(paths))
    return hashes, items if len(items) == len(paths) else None


def _is_file(path: str) -> bool:
    try:
        return Path(path).is_file()
    except OSError, ValueError:  # a text may be too long for a path, or hold a null character
        return False


def bytes_hash(data: bytes) -> int:
    """Return a signed 64-bit hash of `data`. It is odd, so it is never `ABSENT`."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True) | 1


def _stacked(items: list[np.ndarray]) -> np.ndarray:
    """The items as one array or, if their shapes differ, as an array of objects."""
    return np.stack(items) if len({item.shape for item in items}) == 1 else np.fromiter(items, object)
