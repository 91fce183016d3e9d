"""`hardneg import`: a data set, as downloaded, becomes a manifest and a recipe that follows its protocol."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import yaml

from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.importers import cross_view, dialogs, folders, point_clouds, sounds
from hardneg.experiments.importers.imported import ImportedData
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.io.writing import formulas
from hardneg.miners.errors import InputError, choices

LAYOUTS: dict[str, Callable[[Path], ImportedData]] = {
    "cvusa": cross_view.cvusa,
    "cvact": partial(cross_view.cvact, full_test=False),
    "cvact-test": partial(cross_view.cvact, full_test=True),
    "university-1652": partial(cross_view.university, asking="drone", searched="satellite"),
    "university-1652-reverse": partial(cross_view.university, asking="satellite", searched="drone"),
    "oxford": partial(point_clouds.pointnetvlad, refined=False),
    "oxford-refined": partial(point_clouds.pointnetvlad, refined=True),
    "vggss": sounds.vggss,
    "flickr-soundnet": sounds.flickr,
    "avsd": dialogs.avsd,
    "folders": folders.folder_per_class,
}


def run_import(layout: str, folder: Path, storage: Storage, overwrite: bool) -> tuple[ImportedData, list[Path]]:
    """What was found, and the manifest and the recipe that were written."""
    if layout not in LAYOUTS:
        raise InputError(f"Unknown layout {layout!r}. {choices(layout, LAYOUTS)}")
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    out = storage.on_disk()
    storage.refuse_to_replace(["manifest.csv", "manifest.jsonl", "recipe.yaml"], overwrite)
    imported = LAYOUTS[layout](folder.resolve())
    if not imported.rows:
        raise InputError(f"{folder} holds no items in the {layout} layout. docs/import.md shows what is expected.")

    def cell(value: object) -> str:
        return os.path.relpath(value, out.resolve()) if isinstance(value, Path) else str(value)

    table = pd.DataFrame([{name: cell(value) for name, value in row.items()} for row in imported.rows]).fillna("")
    Manifest.checked(str(folder), table)
    if any(formulas(table[name]).any() for name in table):
        name, text = "manifest.jsonl", table.to_json(orient="records", lines=True, force_ascii=False)
    else:
        name, text = "manifest.csv", table.to_csv(index=False)
    recipe = {"extends": imported.extends, "name": layout, "data.manifest": name} | imported.settings
    storage.write(name, text.encode())
    storage.write("recipe.yaml", yaml.safe_dump(recipe, sort_keys=False).encode())
    return imported, [out / name, out / "recipe.yaml"]
