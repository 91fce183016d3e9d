"""A folder of pictures for each class."""

from pathlib import Path

from hardneg.experiments.data.manifest import SPLITS
from hardneg.experiments.importers.imported import ImportedData, pictures, subfolders


def folder_per_class(folder: Path) -> ImportedData:
    """`CLASS/*`, or `SPLIT/CLASS/*`. Splits that share their classes are taken to hold out pictures, not classes."""
    imported, top = ImportedData("images"), subfolders(folder)
    by_split = any(SPLITS.get(path.name.lower()) == "train" and subfolders(path) for path in top)
    if by_split and (ignored := [path.name for path in top if path.name.lower() not in SPLITS]):
        imported.notes.append(f"Ignored the folders that are no split: {', '.join(ignored)}")
    for root in [path for path in top if path.name.lower() in SPLITS] if by_split else [folder]:
        split = {"split": SPLITS[root.name.lower()]} if by_split else {}
        for group in subfolders(root):
            for path in pictures(group):
                imported.add(id=path.relative_to(folder).as_posix(), query=path, label=group.name, **split)
    trained = {row["label"] for row in imported.rows if row.get("split") == "train"}
    if (
        held_out := {row["label"] for row in imported.rows if row.get("split", "train") != "train"}
    ) and held_out <= trained:
        imported.settings["data.holdout"] = "none"
    return imported
