"""Where the rows are on the ground."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hardneg.miners.errors import InputError
from hardneg.miners.relations.labels import EMPTY, encode_labels

if TYPE_CHECKING:
    from scipy.spatial import KDTree

EARTH_RADIUS = 6_371_008.8
CROWD = 64  # more rows than this that all match each other are handled as one group, and not pair by pair
WIDEST_CROWD = 1e6  # metres. Up to this, a straight line is as long as the way over the ground, to 0.2%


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

    def crowds(self, diameter: float) -> np.ndarray:
        """Return [N] numbers of the large groups of rows that all lie within `diameter` metres of each other.

        A row that is in no such group gets -1.
        """
        crowds = np.full(len(self), -1)
        radius = 0.499 * min(diameter, WIDEST_CROWD)
        known = np.flatnonzero(self.known)
        cells = np.floor(self.points[known] / radius) if radius else self.points[known]
        # A hash of the cell is enough to find where to look.
        weights = np.random.default_rng(0).integers(2**62, size=cells.shape[1]) | 1
        bits = np.ascontiguousarray(cells).view(np.int64)
        _, firsts, counts = np.unique((bits ^ bits >> 32) @ weights, return_index=True, return_counts=True)
        fullest_first = np.argsort(-counts, kind="stable")[: (counts > CROWD // 4).sum()]
        centres = known[firsts[fullest_first]]
        for rows, tree in self.trees() if len(centres) else ():
            for centre in centres[self.sites[centres] == self.sites[rows[0]]]:
                members = rows[tree.query_ball_point(self.points[centre], radius)]
                members = members[crowds[members] < 0]
                if len(members) > CROWD:
                    crowds[members] = centre
        return crowds

    def trees(self) -> list[tuple[np.ndarray, KDTree]]:
        """For each site, its rows of known position and a k-d tree over them."""
        from scipy.spatial import KDTree

        rows = np.flatnonzero(self.known)
        rows = rows[np.argsort(self.sites[rows], kind="stable")]
        by_site = np.split(rows, np.flatnonzero(np.diff(self.sites[rows])) + 1)
        return [(members, KDTree(self.points[members])) for members in by_site if len(members)]


def _site_codes(sites: ArrayLike | None, size: int) -> np.ndarray:
    return np.zeros(size, np.int64) if sites is None else encode_labels(sites)
