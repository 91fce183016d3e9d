"""CVUSA, CVACT and University-1652."""

from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from hardneg.experiments.importers.imported import ImportedData, headerless, pictures, reading, subfolders


def cvusa(folder: Path) -> ImportedData:
    """What it calls validation is its test set. Its splits are not apart on the ground."""
    imported, locations = ImportedData("sample4geo", {"data.holdout": "none"}), folder / "split_locations/all.csv"
    if not locations.exists():
        imported.settings["planner.warmup"] = "random"
    with reading(locations):
        places = [{"lat": row[2], "lon": row[3]} for row in headerless(locations)] if locations.exists() else None
    for split, name in (("train", "train-19zl.csv"), ("test", "val-19zl.csv")):
        with reading(folder / "splits" / name) as path:
            for satellite, ground, *_ in headerless(path):
                place = places[int(Path(satellite).stem) - 1] if places else {}
                views = {"query": folder / ground, "reference": folder / satellite}
                imported.add(id=Path(satellite).stem, **views, split=split, **place)
    return imported


def cvact(folder: Path, full_test: bool) -> ImportedData:
    """Papers report on its validation set, so that is `test`, unless `full_test` brings the large one."""
    imported = ImportedData("sample4geo", {"data.holdout": "none"})

    def add(root: str, name: str, **columns: object) -> None:
        ground = folder / root / f"streetview/{name}_grdView.jpg"
        imported.add(query=ground, reference=folder / root / f"satview_polish/{name}_satView_polish.jpg", **columns)

    with reading(folder / "ACT_data.mat") as path, path.open("rb") as file:
        try:
            data = loadmat(file)
        except MatReadError as error:
            raise ValueError(error) from error
        names = [str(np.squeeze(name)).strip() for name in data["panoIds"]]
        for key, split in (("trainSet", "train"), ("valSet", "val" if full_test else "test")):
            for at in data[key][0][0][1].ravel().astype(int) - 1:
                easting, northing = data["utm"][at]
                add("ANU_data_small", names[at], id=names[at], split=split, easting=easting, northing=northing)
    for ground in pictures(folder / "ANU_data_test/streetview") if full_test else ():
        name = ground.stem.removesuffix("_grdView")
        add("ANU_data_test", name, id=f"test/{name}", split="test")
    return imported


def university(folder: Path, asking: str, searched: str) -> ImportedData:
    """The gallery keeps the buildings that no query shows, which Sample4Geo's own code drops."""
    settings = {"epochs": 1, "optimizer.warmup": 0.1, "planner.use": "random", "data.holdout": "label"}
    settings |= {"inputs.query_size": None, "inputs.augmentation": "drone", "evaluator.average_precision": True}
    imported = ImportedData("sample4geo", settings)
    for building in subfolders(folder / "train/drone"):
        with reading(folder / "train/satellite" / building.name) as path:
            satellite = pictures(path)[0]
        for drone in pictures(building):
            name = drone.relative_to(folder).as_posix()
            imported.add(id=name, query=drone, reference=satellite, label=building.name, split="train")
    for role, column, view in (("query", "query", asking), ("gallery", "reference", searched)):
        for building in subfolders(folder / f"test/{role}_{view}"):
            for path in pictures(building):
                name = path.relative_to(folder).as_posix()
                imported.add(id=name, **{column: path}, label=building.name, split="test", role=role)
    return imported
