"""Submaps for `minkloc3d` from corrected 2-D laser logs of the Radish repository: laser.py LOGS OUT.

LOGS holds SITE-corrected.log.gz files in CARMEN's format. Each log is cut into four consecutive runs, so a match is
a later visit to a place. A submap joins a scan with its neighbours, on the site's own axes, centred on the robot.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import pandas as pd

HELD_OUT = {"intel": "test", "fhw": "test", "aces": "test", "freiburg-079": "val", "csail": "val"}
SPACING, JOINED, REACH, RUNS = 0.8, 4, 12.0, 4  # metres between submaps; scans on each side; metres; per site


def scans(path: Path) -> tuple[np.ndarray, list[np.ndarray]]:
    """The positions, and the points on the site's axes, of scans that are `SPACING` apart."""
    positions, clouds = [], []
    for line in gzip.decompress(path.read_bytes()).decode().splitlines():
        if line.startswith("FLASER"):
            count, *fields = line.split()[1:]
            *ranges, x, y, heading = map(float, fields[: int(count) + 3])
            if not positions or np.hypot(x - positions[-1][0], y - positions[-1][1]) >= SPACING:
                angles, ranges = heading + np.linspace(-np.pi / 2, np.pi / 2, len(ranges)), np.array(ranges)
                points = np.column_stack([x + ranges * np.cos(angles), y + ranges * np.sin(angles)])
                positions.append((x, y))
                clouds.append(points[ranges < 2 * REACH])
    return np.array(positions), clouds


def main(logs: Path, out: Path) -> None:
    (out / "clouds").mkdir(parents=True, exist_ok=True)
    rows = []
    for path in sorted(logs.glob("*-corrected.log.gz")):
        site, (positions, clouds) = path.name.removesuffix("-corrected.log.gz"), scans(path)
        for at, position in enumerate(positions):
            run, step = divmod(at, -(-len(positions) // RUNS))
            points = np.concatenate(clouds[max(0, at - JOINED) : at + JOINED + 1]) - position
            points = np.unique((points[np.hypot(*points.T) < REACH] / REACH).round(2), axis=0)
            if len(points) >= 50 and step >= 2 * JOINED:  # so that two runs share no scan
                np.save(out / f"clouds/{site}-{at}.npy", np.pad(points, [(0, 0), (0, 1)], constant_values=0.08))
                rows.append((f"clouds/{site}-{at}.npy", *position, site, run, HELD_OUT.get(site, "train")))
    pd.DataFrame(rows, columns=["query", "easting", "northing", "site", "run", "split"]).to_csv(
        out / "manifest.csv", index=False
    )
    (out / "recipe.yaml").write_text(
        "extends: minkloc3d\nepochs: 12\nencoder.voxel: 0.025\nevaluator.match_within: 3\n"
        "data: {manifest: manifest.csv, holdout: site, positive_within: 2, negative_beyond: 8}\n"
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
