"""The importer of Audio-Visual Scene-Aware Dialog (AVSD)."""

import json
from pathlib import Path
from typing import Any

from hardneg.experiments.importers.imported import ImportedData, entries, reading
from hardneg.miners import InputError


def avsd(folder: Path) -> ImportedData:
    """Import AVSD from `folder`. Each round of a dialogue is a row, with its question as the query.

    The reference is the answer. A round that lacks either is left out.

    Raises:
        InputError: If there is no training file, a split has several files, or a file is malformed.
    """
    imported = ImportedData("avsd")
    for split in ("train", "val", "test"):
        path = _file_of_split(folder, split)
        if path is None:
            continue
        with reading(path):
            for video, dialog in json.loads(path.read_bytes()).items():
                _add_rounds(imported, video, dialog, split)
    return imported


def _file_of_split(folder: Path, split: str) -> Path | None:
    paths = [path for path in entries(folder) if path.suffix == ".json" and split in path.stem.lower()]
    if len(paths) > 1 or (split == "train" and not paths):
        found = ", ".join(path.name for path in paths) or "none"
        raise InputError(f"{folder} must hold one .json file with {split!r} in its name, but has {found}.")
    return paths[0] if paths else None


def _add_rounds(imported: ImportedData, video: str, dialog: dict[str, Any], split: str) -> None:
    for turn, exchange in enumerate(dialog["data"], start=1):
        if exchange["question"].strip() and exchange["answer"].strip():
            imported.add(
                id=f"{video}/{turn}",
                query=exchange["question"],
                reference=exchange["answer"],
                caption=dialog["script"],
                dialog=video,
                turn=turn,
                split=split,
            )
