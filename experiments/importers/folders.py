"""The importer of data sets that have a folder of pictures for each class."""

from pathlib import Path

from hardneg.experiments.data.manifest import SPLITS
from hardneg.experiments.importers.imported import ImportedData, Row, pictures, subfolders


def folder_per_class(folder: Path) -> ImportedData:
    """Import the pictures in `folder`, which are laid out as `CLASS/*` or as `SPLIT/CLASS/*`.

    If every class of the other splits is also trained on, the data set is taken to hold out pictures, and not classes.

    Raises:
        InputError: If a folder cannot be listed, or a file's name is not UTF-8.
    """
    imported = ImportedData("images")
    children = subfolders(folder)
    has_splits = any(SPLITS.get(child.name.lower()) == "train" and subfolders(child) for child in children)
    if not has_splits:
        _add_classes(imported, folder, parent=folder)
        return imported

    ignored = []
    for child in children:
        if child.name.lower() in SPLITS:
            _add_classes(imported, folder, parent=child, split=SPLITS[child.name.lower()])
        else:
            ignored.append(child.name)
    if ignored:
        imported.notes.append(f"Ignored the folders that are no split: {', '.join(ignored)}")
    if _holds_out_pictures(imported.rows):
        imported.settings["data.holdout"] = "none"
    return imported


def _add_classes(imported: ImportedData, folder: Path, parent: Path, **columns: str) -> None:
    """Add the pictures of each class in `parent`, with these further `columns`. Ids are relative to `folder`."""
    for class_folder in subfolders(parent):
        for path in pictures(class_folder):
            imported.add(id=path.relative_to(folder).as_posix(), query=path, label=class_folder.name, **columns)


def _holds_out_pictures(rows: list[Row]) -> bool:
    """Return whether some rows are held out, and all of their classes are also trained on."""
    trained = {row["label"] for row in rows if row["split"] == "train"}
    held_out = {row["label"] for row in rows if row["split"] != "train"}
    return bool(held_out) and held_out <= trained
