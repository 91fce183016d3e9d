"""`hardneg import` turns a data set, as it was downloaded, into a manifest and a recipe that follows its protocol."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import yaml

from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.importers import cross_view, dialogs, folders, point_clouds, sounds
from hardneg.experiments.importers.imported import ImportedData, Row
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.io.writing import formulas
from hardneg.miners.errors import InputError, choices

logger = logging.getLogger(__name__)

LAYOUTS: dict[str, Callable[[Path], ImportedData]] = {
    "cvusa": cross_view.cvusa,
    "cvact": partial(cross_view.cvact, full_test=False),
    "cvact-test": partial(cross_view.cvact, full_test=True),
    "university-1652": partial(cross_view.university, query_view="drone", gallery_view="satellite"),
    "university-1652-reverse": partial(cross_view.university, query_view="satellite", gallery_view="drone"),
    "oxford": partial(point_clouds.pointnetvlad, refined=False),
    "oxford-refined": partial(point_clouds.pointnetvlad, refined=True),
    "vggss": sounds.vggss,
    "flickr-soundnet": sounds.flickr,
    "avsd": dialogs.avsd,
    "folders": folders.folder_per_class,
}


def run_import(layout: str, folder: Path, storage: Storage, overwrite: bool) -> tuple[ImportedData, list[Path]]:
    """Read a downloaded data set, and write its manifest and its recipe.

    Args:
        layout: Which of the `LAYOUTS` the data set has.
        folder: Where the data set is.
        storage: The local folder to write to. The manifest's paths are relative to it.
        overwrite: Whether an earlier manifest or recipe may be replaced.

    Returns:
        What was found, and the paths of the manifest and of the recipe.

    Raises:
        InputError: If the layout is unknown, the folder does not have that layout, or a file is in the way.
    """
    if layout not in LAYOUTS:
        raise InputError(f"Unknown layout {layout!r}. {choices(layout, LAYOUTS)}")
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    out = storage.on_disk()
    storage.refuse_to_replace(["manifest.csv", "manifest.jsonl", "recipe.yaml"], overwrite)
    logger.info("Reading %s in the %s layout", folder, layout)
    imported = LAYOUTS[layout](folder.resolve())
    if not imported.rows:
        raise InputError(f"{folder} holds no items in the {layout} layout. docs/import.md shows what is expected.")

    table = _as_table(imported.rows, out.resolve())
    Manifest.checked(str(folder), table)
    manifest_name, manifest_text = _serialise(table)
    recipe = {"extends": imported.extends, "name": layout, "data.manifest": manifest_name} | imported.settings
    storage.write(manifest_name, manifest_text.encode())
    storage.write("recipe.yaml", yaml.safe_dump(recipe, sort_keys=False).encode())
    return imported, [out / manifest_name, out / "recipe.yaml"]


def _as_table(rows: list[Row], out: Path) -> pd.DataFrame:
    """Return the rows as a table of text, with paths relative to the folder `out`."""

    def as_text(value: object) -> str:
        return os.path.relpath(value, out) if isinstance(value, Path) else str(value)

    return pd.DataFrame([{column: as_text(value) for column, value in row.items()} for row in rows]).fillna("")


def _serialise(table: pd.DataFrame) -> tuple[str, str]:
    """Return the manifest's file name and its text."""
    if any(formulas(table[column]).any() for column in table):
        logger.info("Writing JSON Lines, because a spreadsheet would read a cell of a CSV file as a formula")
        return "manifest.jsonl", table.to_json(orient="records", lines=True, force_ascii=False)
    return "manifest.csv", table.to_csv(index=False)
