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
WHOLE_NUMBER = re.compile(r"\+?0*(\d+?)(?:\.0+)?")
ROUNDED_NUMBER = r"\d(?:[.,]\d+)?E\+\d\d"  # how a spreadsheet writes a long one


def content_hashes(side: str, holds_paths: bool, contents: np.ndarray) -> list[str]:
    """Return contents as a verdict stores them: a letter for text or file, one for the side, and the hash."""
    kind = _kind(side, holds_paths)
    return [f"{kind}{content:016x}" if content else "" for content in contents.astype(np.uint64).tolist()]


def hashes_of(data: Dataset, view: View, rows: np.ndarray) -> list[str]:
    """Return the hashes of these rows of a view. Built-in data has none, since its ids never change."""
    contents = view.content[rows] * (view.side in data.manifest)
    return content_hashes(view.side, view.holds_paths, contents)


def with_restored_ids(lines: pd.DataFrame, ids: Collection[str], path: Path) -> pd.DataFrame:
    """Return the lines with their ids as the manifest has them: with leading zeros, and without an apostrophe.

    Raises:
        InputError: If an id has lost so much that its row cannot be told.
    """
    for name in PAIR:
        plain = unescaped(lines[name])
        cells = plain.where(plain.isin(ids), lines[name])
        strange = cells[~cells.isin(ids)]
        for cell in strange[strange.str.fullmatch(ROUNDED_NUMBER)].head(1):
            raise InputError(f"{path}: a spreadsheet has rounded the id {cell!r}. Open that column as text.")
        lines = lines.assign(**{name: cells.replace(_by_number(strange.unique(), ids, path))})
    return lines


def following_contents(lines: pd.DataFrame, data: Dataset) -> pd.DataFrame:
    """Return the lines with the ids that their items have now.

    An item that now has another id is followed there. If an item is gone and its id has another, the pair is unknown
    where the table was only edited, and is left out where it was renumbered or replaced.
    """
    found = [_locate(lines[name], lines[hashed], data) for name, hashed in zip(PAIR, HASHES, strict=True)]
    states = np.array([state for _, state in found]).reshape(2, -1)
    lines = lines.assign(**{name: ids for name, (ids, _) in zip(PAIR, found, strict=True)})
    changed = (states == "changed").any(axis=0)
    if (states == "moved").any() or (states == "changed").sum() > (states == "same").sum():
        merged = (lines[PAIR[0]] == lines[PAIR[1]]).to_numpy()  # two copies of one item
        return lines[~changed & ~merged]
    return lines.assign(verdict=lines["verdict"].mask(changed, "unknown"))


def _kind(side: str, holds_paths: bool) -> str:
    return ("f" if holds_paths else "t") + side[0]


def _by_number(cells: Collection[str], ids: Collection[str], path: Path) -> dict[str, str]:
    """For each cell that is a number, the one id that is the same number."""
    wanted = {cell: match[1] for cell in cells if (match := WHOLE_NUMBER.fullmatch(cell))}
    spellings = defaultdict(list)
    for known in ids if wanted else ():
        if match := WHOLE_NUMBER.fullmatch(known):
            spellings[match[1]].append(known)
    for cell, number in wanted.items():
        if len(spellings[number]) > 1:
            options = " or ".join(map(repr, spellings[number][:2]))
            raise InputError(f"{path}: the id {cell!r} could be {options}. Write it as the manifest does.")
    return {cell: spellings[number][0] for cell, number in wanted.items() if spellings[number]}


def _locate(ids: pd.Series, hashes: pd.Series, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each item's id now, and whether it is the `same`, has `moved` or `changed`, or is `unchecked`."""
    known = data.manifest.column("id")
    rows = pd.Index(known).get_indexer(pd.Index(ids))
    current = ids.to_numpy(object, copy=True)
    states = np.full(len(ids), "unchecked", object)
    for view in data.views:
        at = np.flatnonzero(hashes.str.fullmatch(_kind(view.side, view.holds_paths) + "[0-9a-f]{16}"))
        if not len(at) or view.side not in data.manifest:
            continue
        then = np.array([int(text[2:], 16) for text in hashes.iloc[at]], np.uint64).view(np.int64)
        contents, first_rows = np.unique(view.content, return_index=True)
        place = pd.Index(contents).get_indexer(pd.Index(then))
        same = (rows[at] >= 0) & (view.content[rows[at]] == then)
        moved = ~same & (place >= 0)
        states[at] = np.select([same, moved, rows[at] >= 0], ["same", "moved", "changed"], "unchecked")
        current[at[moved]] = known[first_rows[place[moved]]]
    return current, states
