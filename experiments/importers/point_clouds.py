"""PointNetVLAD's benchmark: Oxford RobotCar, and the three in-house sets."""

import re
from collections.abc import Iterator
from pathlib import Path

from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.importers.imported import ImportedData, Row, reading, subfolders
from hardneg.experiments.io.tables import read_table
from hardneg.miners import InputError

HALF_SIDE = 150  # of a test region, in metres
TEST_CENTRES = {  # northing and easting; all of the business district is test
    "oxford": [
        (5735712.768124, 620084.402381),
        (5735611.299219, 620540.270327),
        (5735237.358209, 620543.094379),
        (5734749.303802, 619932.693364),
    ],
    "university": [(363621.292362, 142864.19756), (364788.795462, 143125.746609), (363597.507711, 144011.414174)],
    "residential": [(360895.486453, 144999.915143), (362357.024536, 144894.825301), (361368.907155, 145209.663042)],
}
OXFORD_RUNS = 45
OXFORD_TEST_RUNS = [*range(5, 8), *range(9, 20), 22, 24, *range(31, 34), 38, 39, 43, 44]  # places in the sorted listing
IN_HOUSE = ("business", "residential", "university")


def pointnetvlad(folder: Path, refined: bool) -> ImportedData:
    """Training leaves out the test regions, with no buffer. Validation is taken from it by squares of 300 m."""
    imported = ImportedData("minkloc3d", {"data.holdout": "region"})
    if refined:
        imported.settings |= {"epochs": 80, "data.positive_within": 12.5}
    runs = [run for run in subfolders(folder / "oxford") if re.fullmatch(r"\d{4}(-\d\d){5}", run.name)]
    if len(runs) != OXFORD_RUNS:
        raise InputError(
            f"{folder / 'oxford'} has {len(runs)} runs. The benchmark picks its runs by their places among all "
            f"{OXFORD_RUNS}, so any other number would change it."
        )
    training = [
        ("oxford", run, "pointcloud_locations_20m_10overlap.csv", "pointcloud_20m_10overlap") for run in runs[:-1]
    ]
    testing = [("oxford", runs[at], "pointcloud_locations_20m.csv", "pointcloud_20m") for at in OXFORD_TEST_RUNS]
    in_house = folder / "inhouse_datasets"
    for run in subfolders(in_house) if refined or in_house.exists() else ():
        for site in (site for site in IN_HOUSE if run.name.startswith(site)):
            testing.append((site, run, "pointcloud_centroids_25.csv", "pointcloud_25m_25"))
            if refined and site != "business":
                training.append((site, run, "pointcloud_centroids_10.csv", "pointcloud_25m_10"))

    for row in (row for source in training for row in _rows(*source) if row["region"] != "test"):
        imported.add(**row, split="train")
    for row in (row for source in testing for row in _rows(*source)):
        imported.add(**row, split="test", role="both" if row["region"] == "test" else "gallery")
    return imported


def _rows(site: str, run: Path, listing: str, clouds: str) -> Iterator[Row]:
    with reading(run / listing) as path:
        table = Manifest.checked(str(path), read_table(path, ["timestamp", "northing", "easting"]))
        assert table.places is not None
        for stamp, (easting, northing) in zip(table.column("timestamp"), table.places.points.tolist(), strict=True):
            tested = site not in TEST_CENTRES or any(
                abs(northing - n) < HALF_SIDE and abs(easting - e) < HALF_SIDE for n, e in TEST_CENTRES[site]
            )
            square = f"{site} {easting // (2 * HALF_SIDE):.0f} {northing // (2 * HALF_SIDE):.0f}"
            yield {
                "id": f"{run.name}/{clouds}/{stamp}",
                "query": run / clouds / f"{stamp}.bin",
                "easting": easting,
                "northing": northing,
                "site": site,
                "run": run.name,
                "region": "test" if tested else square,
            }
