"""Audio-Visual Scene-Aware Dialog."""

import json
from pathlib import Path

from hardneg.experiments.importers.imported import ImportedData, entries, reading
from hardneg.miners import InputError


def avsd(folder: Path) -> ImportedData:
    """A row for each round that has an answer."""
    imported = ImportedData("avsd")
    for split in ("train", "val", "test"):
        paths = [path for path in entries(folder) if path.suffix == ".json" and split in path.stem.lower()]
        if len(paths) > 1 or (split == "train" and not paths):
            found = ", ".join(path.name for path in paths) or "none"
            raise InputError(f"{folder} must hold one .json file with {split!r} in its name, but has {found}.")
        for path in paths:
            with reading(path):
                for video, dialog in json.loads(path.read_bytes()).items():
                    for turn, said in enumerate(dialog["data"], 1):
                        if said["question"].strip() and said["answer"].strip():
                            texts = {
                                "query": said["question"],
                                "reference": said["answer"],
                                "caption": dialog["script"],
                            }
                            imported.add(id=f"{video}/{turn}", **texts, dialog=video, turn=turn, split=split)
    return imported
