"""Finds the rows that verdicts name, though a spreadsheet has changed their ids or the table was renumbered."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import View
from hardneg.experiments.io.writing import unescaped
from hardneg.miners import InputError

PAIR = ["anchor_id", "candidate_id"]
HASHES = ["anchor_hash", "candidate_hash"]
WHOLE_NUMBER = re.compile(r"\+?0*(\d+?)(?:\.0+)?")  # its group is the number without any padding
ROUNDED_NUMBER = r"\d(?:[.,]\d+)?E\+\d\d"  # how a spreadsheet writes a long one


def content_hashes(side: str, holds_paths: bool, contents: np.ndarray) -> list[str]:
    """Return hashes as a verdict stores them: a letter for text or file, one for the side, and 16 hexadecimal digits.

    Args:
        side: `query` or `reference`.
        holds_paths: Whether the items are files.
        contents: The items' `View.content`. An absent item gets an empty text.
    """
    prefix = _hash_prefix(side, holds_paths)
    return [f"{prefix}{content:016x}" if content else "" for content in contents.astype(np.uint64).tolist()]


def hashes_of(data: Dataset, view: View, rows: np.ndarray) -> list[str]:
    """Return the `content_hashes` of these rows of a view. Built-in data has none, since its ids never change."""
    if view.side not in data.manifest:
        return [""] * len(rows)
    return content_hashes(view.side, view.holds_paths, view.content[rows])


def with_restored_ids(lines: pd.DataFrame, ids: Collection[str], path: Path) -> pd.DataFrame:
    """Return the lines with their ids as the manifest has them: with leading zeros, and without an apostrophe.

    Args:
        lines: A table with the columns in `PAIR`.
        ids: The manifest's.
        path: The lines' file, for messages.

    Raises:
        InputError: If an id has lost so much that its row cannot be told.
    """
    for name in PAIR:
        plain = unescaped(lines[name])
        cells = plain.where(plain.isin(ids), lines[name])
        unknown = cells[~cells.isin(ids)]
        rounded = unknown[unknown.str.fullmatch(ROUNDED_NUMBER)]
        if len(rounded):
            raise InputError(f"{path}: a spreadsheet has rounded the id {rounded.iloc[0]!r}. Open that column as text.")
        lines = lines.assign(**{name: cells.replace(_ids_by_number(unknown.unique(), ids, path))})
    return lines


def following_contents(lines: pd.DataFrame, data: Dataset) -> pd.DataFrame:
    """Return the lines with the ids that their items have now in `data`, as their hashes tell.

    An item that now has another id is followed there. If an item is gone and its id has another, the pair is unknown
    where the table was only edited, and is left out where it was renumbered or replaced.
    """
    anchor_ids, anchor_states = _locate(lines["anchor_id"], lines["anchor_hash"], data)
    candidate_ids, candidate_states = _locate(lines["candidate_id"], lines["candidate_hash"], data)
    lines = lines.assign(anchor_id=anchor_ids, candidate_id=candidate_ids)
    states = np.stack([anchor_states, candidate_states])
    has_changed = (states == "changed").any(axis=0)
    was_renumbered = (states == "moved").any()
    was_replaced = (states == "changed").sum() > (states == "same").sum()
    if was_renumbered or was_replaced:
        is_one_row = (lines["anchor_id"] == lines["candidate_id"]).to_numpy()  # two copies of one item
        return lines[~has_changed & ~is_one_row]
    return lines.assign(verdict=lines["verdict"].mask(has_changed, "unknown"))


def _hash_prefix(side: str, holds_paths: bool) -> str:
    return ("f" if holds_paths else "t") + side[0]


def _ids_by_number(cells: Collection[str], ids: Collection[str], path: Path) -> dict[str, str]:
    """Return, for each cell that is a number, the one id that is the same number."""
    numbers = _whole_numbers(cells)
    if not numbers:
        return {}
    ids_by_number = defaultdict(list)
    for known_id, number in _whole_numbers(ids).items():
        ids_by_number[number].append(known_id)
    restored = {}
    for cell, number in numbers.items():
        matching = ids_by_number[number]
        if len(matching) > 1:
            raise InputError(
                f"{path}: the id {cell!r} could be {matching[0]!r} or {matching[1]!r}. Write it as the manifest does."
            )
        if matching:
            restored[cell] = matching[0]
    return restored


def _whole_numbers(cells: Collection[str]) -> dict[str, str]:
    """Return, for each cell that is a whole number, its digits without any padding."""
    matches = (WHOLE_NUMBER.fullmatch(cell) for cell in cells)
    return {match[0]: match[1] for match in matches if match}


def _locate(ids: pd.Series, hashes: pd.Series, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's id now, and its state.

    The state is `same` if its id still has it, `moved` if another id does, `changed` if it is gone and its id has
    another item, and otherwise `unchecked`.
    """
    manifest_ids = data.manifest.column("id")
    rows = pd.Index(manifest_ids).get_indexer(pd.Index(ids))
    current_ids = ids.to_numpy(object, copy=True)
    states = np.full(len(ids), "unchecked", object)
    for view in data.views:
        prefix = _hash_prefix(view.side, view.holds_paths)
        of_view = np.flatnonzero(hashes.str.fullmatch(prefix + "[0-9a-f]{16}"))
        if not len(of_view) or view.side not in data.manifest:
            continue
        numbers = [int(text.removeprefix(prefix), 16) for text in hashes.iloc[of_view]]
        reviewed = np.array(numbers, np.uint64).view(np.int64)
        contents, first_rows = np.unique(view.content, return_index=True)
        in_contents = pd.Index(contents).get_indexer(pd.Index(reviewed))
        id_exists = rows[of_view] >= 0
        is_same = id_exists & (view.content[rows[of_view]] == reviewed)
        has_moved = ~is_same & (in_contents >= 0)
        states[of_view] = np.select([is_same, has_moved, id_exists], ["same", "moved", "changed"], "unchecked")
        current_ids[of_view[has_moved]] = manifest_ids[first_rows[in_contents[has_moved]]]
    return current_ids, states
