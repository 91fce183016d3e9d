"""Gives verdicts the hashes of their items from an audit's record, and derives them for a record that has none.

That is a migration. It stands here because reading verdicts needs it, and `experiments.migrations` imports this
package.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data.verdict_rows import HASHES, PAIR, content_hashes, with_restored_ids
from hardneg.experiments.data.views import ABSENT, bytes_hash, text_hash
from hardneg.experiments.io.json_files import read_json
from hardneg.experiments.io.storage import Storage

AUDIT_FORMAT = 1  # of an audit's record and its result
AUDIT_RECORD = "audit.json"
AUDIT_LEDGER = "verdicts.csv"


def ids_of_audit(record: dict[str, Any]) -> pd.Index:
    """Return the ids that the manifest had when the audit with this `record` was drawn."""
    return pd.Index([*record["training"], *record["held_out"]])


def record_with_hashes(record: dict[str, Any]) -> dict[str, Any]:
    """Return an audit's `record` with the hashes of each pair's items, derived from the items if it has none.

    A file that no longer exists gets no hash, and nor does built-in data.
    """
    pairs = record["pairs"]
    if all(HASHES[0] in pair for pair in pairs):
        return record
    anchor_side, candidate_side = _sides(record)
    anchor_hashes = _item_hashes([pair["items"]["anchor"] for pair in pairs], anchor_side)
    candidate_hashes = _item_hashes([pair["items"]["candidate"] for pair in pairs], candidate_side)
    hashed_pairs = [
        pair | {HASHES[0]: anchor_hash, HASHES[1]: candidate_hash}
        for pair, anchor_hash, candidate_hash in zip(pairs, anchor_hashes, candidate_hashes, strict=True)
    ]
    return record | {"pairs": hashed_pairs}


def with_drawn_hashes(lines: pd.DataFrame, record: dict[str, Any]) -> pd.DataFrame:
    """Return the lines with their empty hashes filled in, for the items that an audit drew.

    Args:
        lines: Verdicts, with their ids as the audit has them.
        record: The audit's record, as `record_with_hashes` returns it.
    """
    columns = list(zip(_sides(record), PAIR, HASHES, strict=True))
    hashes_by_side: dict[str, dict[str, str]] = {"query": {}, "reference": {}}
    for side, id_column, hash_column in columns:
        hashes_by_side[side] |= {pair[id_column]: pair[hash_column] for pair in record["pairs"]}
    filled = {}
    for side, id_column, hash_column in columns:
        drawn = lines[id_column].map(hashes_by_side[side]).fillna("")
        filled[hash_column] = lines[hash_column].mask(lines[hash_column] == "", drawn).astype(str)
    return lines.assign(**filled)


def with_hashes_from_beside(lines: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Return the `lines` of the file `path`, with hashes if it has lines of format 1 and lies beside its audit.

    Raises:
        InputError: If that record is damaged.
    """
    has_old_lines = ((lines["hardneg_format"] == "") & (lines["audit"] != "")).any()
    if not has_old_lines or not path.with_name(AUDIT_RECORD).is_file():
        return lines
    record = read_json(Storage(path.parent), AUDIT_RECORD, AUDIT_FORMAT)
    if path.name != AUDIT_LEDGER and not (lines["audit"] == record["id"]).any():
        return lines
    return with_drawn_hashes(with_restored_ids(lines, ids_of_audit(record), path), record_with_hashes(record))


def _sides(record: dict[str, Any]) -> tuple[str, str]:
    """Return the columns that the anchors and the candidates come from."""
    return "query", "reference" if record["two_views"] else "query"


def _item_hashes(items: list[dict[str, Any]], side: str) -> list[str]:
    # Such records hold a path even for one text that happens to name a file, so the whole column must agree.
    holds_paths = all(_was_file(item, side) for item in items)
    if holds_paths:
        file_hash = cache(_file_hash)
        contents = [file_hash(item["content"]) for item in items]
    else:
        contents = [text_hash(item["row"].get(side, "")) for item in items]
    return content_hashes(side, holds_paths, np.array(contents, np.int64))


def _was_file(item: dict[str, Any], side: str) -> bool:
    """Return whether the audit took the item for a file. Its content is then an absolute path."""
    if "uri" in item or item["content"] != item["row"].get(side, ""):
        return True
    return _file_hash(item["content"]) != ABSENT


def _file_hash(name: str) -> int:
    """Return the `View.content` of a file, or `ABSENT` if it cannot be read."""
    path = Path(name)
    try:
        if not (path.is_absolute() and path.is_file()):
            return ABSENT
        return bytes_hash(path.read_bytes())
    except OSError, ValueError:
        return ABSENT
