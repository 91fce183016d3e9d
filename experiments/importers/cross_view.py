"""Importers of the cross-view geo-localisation benchmarks CVUSA, CVACT and University-1652."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from hardneg.experiments.importers.imported import (
    ImportedData,
    Row,
    pictures,
    read_headerless_csv,
    reading,
    subfolders,
)

CVUSA_LISTS = {"train": "train-19zl.csv", "test": "val-19zl.csv"}
UNIVERSITY_SETTINGS = {
    "epochs": 1,
    "optimizer.warmup": 0.1,
    "planner.use": "random",
    "data.holdout": "label",
    "inputs.query_size": None,
    "inputs.augmentation": "drone",
    "evaluator.average_precision": True,
}


def cvusa(folder: Path) -> ImportedData:
    """Import CVUSA from `folder`, with ground panoramas as queries and satellite pictures as references.

    What CVUSA calls validation is its test set. Its splits are not apart on the ground. Without the optional file of
    locations, the planner warms up on random batches.

    Raises:
        InputError: If one of its lists is missing or malformed.
    """
    imported = ImportedData("sample4geo", {"data.holdout": "none"})
    locations_path = folder / "split_locations/all.csv"
    locations = []
    if locations_path.exists():
        with reading(locations_path):
            locations = [{"lat": row[2], "lon": row[3]} for row in read_headerless_csv(locations_path)]
    else:
        imported.settings["planner.warmup"] = "random"

    for split, list_name in CVUSA_LISTS.items():
        with reading(folder / "splits" / list_name) as path:
            for satellite, ground, *_ in read_headerless_csv(path):
                number = Path(satellite).stem  # its line in the file of locations, counted from 1
                location = locations[int(number) - 1] if locations else {}
                imported.add(id=number, query=folder / ground, reference=folder / satellite, split=split, **location)
    return imported


def cvact(folder: Path, full_test: bool) -> ImportedData:
    """Import CVACT, with ground panoramas as queries and satellite pictures as references.

    Args:
        folder: Where the data set is.
        full_test: Whether to test on its large test set. If False, the split `test` is its validation set, on which
            papers report.

    Raises:
        InputError: If `ACT_data.mat`, or the large test set if it is wanted, is missing or malformed.
    """
    imported = ImportedData("sample4geo", {"data.holdout": "none"})
    splits = {"trainSet": "train", "valSet": "val" if full_test else "test"}
    with reading(folder / "ACT_data.mat") as path:
        data = _read_matlab(path)
        names = [str(np.squeeze(name)).strip() for name in data["panoIds"]]
        for key, split in splits.items():
            indices = data[key][0][0][1].ravel().astype(int) - 1  # the struct's second field. MATLAB counts from 1
            for index in indices:
                easting, northing = data["utm"][index]
                views = _cvact_views(folder / "ANU_data_small", names[index])
                imported.add(**views, id=names[index], split=split, easting=easting, northing=northing)
    if full_test:
        for ground in pictures(folder / "ANU_data_test/streetview"):
            name = ground.stem.removesuffix("_grdView")
            imported.add(**_cvact_views(folder / "ANU_data_test", name), id=f"test/{name}", split="test")
    return imported


def university(folder: Path, query_view: str, gallery_view: str) -> ImportedData:
    """Import University-1652. Training pairs each drone picture with its building's satellite picture.

    The test gallery keeps the buildings that no query shows, which Sample4Geo's own code drops.

    Args:
        folder: Where the data set is.
        query_view: What the test queries are: `drone` or `satellite`.
        gallery_view: What the test gallery holds: the other of the two.

    Raises:
        InputError: If one of its folders is missing, or a training building has no satellite picture.
    """
    imported = ImportedData("sample4geo", dict(UNIVERSITY_SETTINGS))
    for building in subfolders(folder / "train/drone"):
        with reading(folder / "train/satellite" / building.name) as path:
            satellite = pictures(path)[0]
        for drone in pictures(building):
            name = drone.relative_to(folder).as_posix()
            imported.add(id=name, query=drone, reference=satellite, label=building.name, split="train")
    for role, column, view in (("query", "query", query_view), ("gallery", "reference", gallery_view)):
        for building in subfolders(folder / f"test/{role}_{view}"):
            for path in pictures(building):
                name = path.relative_to(folder).as_posix()
                imported.add(id=name, **{column: path}, label=building.name, split="test", role=role)
    return imported


def _read_matlab(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            return loadmat(file)
        except MatReadError as error:
            raise ValueError(error) from error  # a kind of error that `reading` explains


def _cvact_views(root: Path, name: str) -> Row:
    return {
        "query": root / f"streetview/{name}_grdView.jpg",
        "reference": root / f"satview_polish/{name}_satView_polish.jpg",
    }
