"""The importer of PointNetVLAD's benchmark: Oxford RobotCar, and the three in-house sets."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.importers.imported import ImportedData, Row, reading, subfolders
from hardneg.experiments.io.tables import read_table
from hardneg.miners import InputError

REGION_SIDE = 300  # metres. Regions are squares
TEST_CENTRES = {  # each test region's northing and easting. The business district has none, as all of it is tested
    "oxford": [
        (5735712.768124, 620084.402381),
        (5735611.299219, 620540.270327),
        (5735237.358209, 620543.094379),
        (5734749.303802, 619932.693364),
    ],
    "university": [(363621.292362, 142864.19756), (364788.795462, 143125.746609), (363597.507711, 144011.414174)],
    "residential": [(360895.486453, 144999.915143), (362357.024536, 144894.825301), (361368.907155, 145209.663042)],
}
OXFORD_RUN_NAME = re.compile(r"\d{4}(-\d\d){5}")  # a date and a time
OXFORD_RUNS = 45
OXFORD_TEST_RUNS = [*range(5, 8), *range(9, 20), 22, 24, *range(31, 34), 38, 39, 43, 44]  # indices of the sorted runs
IN_HOUSE_SITES = ("business", "residential", "university")


class _Submaps(NamedTuple):
    """The point clouds of one run, which is one drive through a site, at one spacing.

    Attributes:
        site: Where the run was driven.
        run: The run's folder.
        positions_file: The name of the table in that folder that gives each cloud's timestamp and position.
        clouds_folder: The name of the folder in it that holds the clouds.
    """

    site: str
    run: Path
    positions_file: str
    clouds_folder: str


def pointnetvlad(folder: Path, refined: bool) -> ImportedData:
    """Import PointNetVLAD's benchmark.

    Training leaves out the test regions, with no buffer around them. Validation is taken from the training rows by
    squares of 300 m. In the test runs, every cloud is in the gallery, and those in a test region are also queries.

    Args:
        folder: Where the data set is.
        refined: Whether to follow the refined protocol, which also trains on the residential and university runs.

    Raises:
        InputError: If Oxford does not have all of its runs, or a table of positions is missing or malformed.
    """
    imported = ImportedData("minkloc3d", {"data.holdout": "region"})
    if refined:
        imported.settings |= {"epochs": 80, "data.positive_within": 12.5}
    training, testing = _oxford_submaps(folder / "oxford")
    in_house = folder / "inhouse_datasets"
    if refined or in_house.exists():
        in_house_training, in_house_testing = _in_house_submaps(in_house)
        testing += in_house_testing
        if refined:
            training += in_house_training

    for submaps in training:
        for row in _rows(submaps):
            if row["region"] != "test":
                imported.add(**row, split="train")
    for submaps in testing:
        for row in _rows(submaps):
            imported.add(**row, split="test", role="both" if row["region"] == "test" else "gallery")
    return imported


def _oxford_submaps(folder: Path) -> tuple[list[_Submaps], list[_Submaps]]:
    """Return Oxford's clouds for training, and those for testing."""
    runs = [run for run in subfolders(folder) if OXFORD_RUN_NAME.fullmatch(run.name)]
    if len(runs) != OXFORD_RUNS:
        raise InputError(
            f"{folder} has {len(runs)} runs. The benchmark picks its runs by their places among all "
            f"{OXFORD_RUNS}, so any other number would change it."
        )
    training = [
        _Submaps("oxford", run, "pointcloud_locations_20m_10overlap.csv", "pointcloud_20m_10overlap")
        for run in runs[:-1]
    ]
    testing = [
        _Submaps("oxford", runs[index], "pointcloud_locations_20m.csv", "pointcloud_20m") for index in OXFORD_TEST_RUNS
    ]
    return training, testing


def _in_house_submaps(folder: Path) -> tuple[list[_Submaps], list[_Submaps]]:
    """Return the in-house clouds for the refined protocol's training, and those for testing."""
    training = []
    testing = []
    for run in subfolders(folder):
        for site in IN_HOUSE_SITES:
            if not run.name.startswith(site):
                continue
            testing.append(_Submaps(site, run, "pointcloud_centroids_25.csv", "pointcloud_25m_25"))
            if site != "business":
                training.append(_Submaps(site, run, "pointcloud_centroids_10.csv", "pointcloud_25m_10"))
    return training, testing


def _rows(submaps: _Submaps) -> Iterator[Row]:
    """Yield a manifest's row for each cloud, without its split."""
    with reading(submaps.run / submaps.positions_file) as path:
        table = Manifest.checked(str(path), read_table(path, ["timestamp", "northing", "easting"]))
        assert table.places is not None
        positions = table.places.points.tolist()
        for timestamp, (easting, northing) in zip(table.column("timestamp"), positions, strict=True):
            yield {
                "id": f"{submaps.run.name}/{submaps.clouds_folder}/{timestamp}",
                "query": submaps.run / submaps.clouds_folder / f"{timestamp}.bin",
                "easting": easting,
                "northing": northing,
                "site": submaps.site,
                "run": submaps.run.name,
                "region": _region(submaps.site, easting, northing),
            }


def _region(site: str, easting: float, northing: float) -> str:
    """Return `test` for a position in a test region, and otherwise the name of its square in a grid."""
    if site not in TEST_CENTRES:
        return "test"
    half_side = REGION_SIDE / 2
    for centre_northing, centre_easting in TEST_CENTRES[site]:
        if abs(northing - centre_northing) < half_side and abs(easting - centre_easting) < half_side:
            return "test"
    return f"{site} {easting // REGION_SIDE:.0f} {northing // REGION_SIDE:.0f}"
