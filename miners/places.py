"""Where the rows are on the ground."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hardneg.miners.codes import EMPTY, encode
from hardneg.miners.errors import InputError

if TYPE_CHECKING:
    from scipy.spatial import KDTree

EARTH_RADIUS = 6_371_008.8


@dataclass(frozen=True)
class Places:
    """A position and a site for each row. NaN marks an empty position.

    Degrees become points in space, in metres, where the straight line between two points grows with
    the distance along the ground. So one k-d tree serves both kinds of position, and neither the poles
    nor the date line need care. Positions at different sites cannot be compared.

    >>> places = Places.from_degrees([40, 40.5], [-100, -100])
    >>> round(float(places.metres(0, 1)) / 1000)
    56
    """

    points: np.ndarray
    sites: np.ndarray
    on_sphere: bool

    @classmethod
    def from_degrees(cls, lat: ArrayLike, lon: ArrayLike, sites: ArrayLike | None = None) -> Places:
        lat, lon = np.asarray(lat, float), np.asarray(lon, float)
        if (np.abs(lat) > 90).any() or (np.abs(lon) > 360).any():
            raise InputError("Latitudes must lie within ±90 degrees and longitudes within ±360.")
        lat, lon = np.radians(lat), np.radians(lon % 360)
        points = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=1)
        return cls(EARTH_RADIUS * points, _site_codes(sites, len(points)), on_sphere=True)

    @classmethod
    def from_metres(cls, easting: ArrayLike, northing: ArrayLike, sites: ArrayLike | None = None) -> Places:
        points = np.stack([np.asarray(easting, float), np.asarray(northing, float)], axis=1)
        return cls(points, _site_codes(sites, len(points)), on_sphere=False)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: np.ndarray) -> Places:
        return replace(self, points=self.points[rows], sites=self.sites[rows])

    @property
    def known(self) -> np.ndarray:
        """Which rows have both a position and a site."""
        return np.isfinite(self.points).all(axis=1) & (self.sites != EMPTY)

    def metres(self, i: ArrayLike, j: ArrayLike) -> np.ndarray:
        """Ground distances of rows `i` from rows `j`, broadcast: infinite across sites, NaN if not known."""
        i, j = np.asarray(i), np.asarray(j)
        distance = np.sqrt(sum((axis[i] - axis[j]) ** 2 for axis in self.points.T))
        if self.on_sphere:
            distance = 2 * EARTH_RADIUS * np.arcsin(np.minimum(distance / (2 * EARTH_RADIUS), 1))
        if self.sites.any():
            distance = np.where(self.sites[i] == self.sites[j], distance, np.inf)
            distance = np.where((self.sites[i] == EMPTY) | (self.sites[j] == EMPTY), np.nan, distance)
        return distance

    def trees(self) -> list[tuple[np.ndarray, KDTree]]:
        """For each site, its rows of known position and a k-d tree over them."""
        from scipy.spatial import KDTree

        rows = np.flatnonzero(self.known)
        rows = rows[np.argsort(self.sites[rows], kind="stable")]
        by_site = np.split(rows, np.flatnonzero(np.diff(self.sites[rows])) + 1)
        return [(members, KDTree(self.points[members])) for members in by_site if len(members)]


def _site_codes(sites: ArrayLike | None, size: int) -> np.ndarray:
    return np.zeros(size, np.int64) if sites is None else encode(sites)
