"""The positions of rows on the ground, and the distances between them."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hardneg.miners.errors import InputError
from hardneg.miners.relations.labels import EMPTY, encode_labels

if TYPE_CHECKING:
    from scipy.spatial import KDTree

EARTH_RADIUS = 6_371_008.8  # metres
CROWD = 64  # more rows than this that all match each other are a crowd, which is handled whole and not pair by pair
WIDEST_CROWD = 1e6  # metres. Up to this, a straight line is as long as the way over the ground, to 0.2%
CROWD_RADIUS_SHARE = 0.499  # of a crowd's diameter. It is under a half to allow for that 0.2%


@dataclass(frozen=True)
class Places:
    """A position and a site for each row. Make one with `from_degrees` or `from_metres`.

    A site is an area with coordinates of its own, such as one city's map. Positions at different sites cannot be
    compared.

    Degrees become points in space, in metres, where the straight line between two points grows with
    the distance along the ground. So one k-d tree serves both kinds of position, and neither the poles
    nor the date line need care.

    Attributes:
        points: Positions in metres: [N, 3] on the sphere, or [N, 2] on a plane. NaN marks an empty position.
        sites: [N] numbers of the sites. `EMPTY` marks an empty one.
        on_sphere: Whether the points came from degrees.

    >>> places = Places.from_degrees([40, 40.5], [-100, -100])
    >>> round(float(places.metres(0, 1)) / 1000)
    56
    """

    points: np.ndarray
    sites: np.ndarray
    on_sphere: bool

    @classmethod
    def from_degrees(cls, lat: ArrayLike, lon: ArrayLike, sites: ArrayLike | None = None) -> Places:
        """Return the places at these positions on the Earth.

        Args:
            lat: [N] latitudes in degrees. NaN marks an empty position.
            lon: [N] longitudes in degrees.
            sites: [N] names of sites, of any type. By default, all rows are at one site.

        Raises:
            InputError: If a latitude is beyond ±90 degrees, or a longitude beyond ±360.
        """
        lat = np.asarray(lat, float)
        lon = np.asarray(lon, float)
        if (np.abs(lat) > 90).any() or (np.abs(lon) > 360).any():
            raise InputError("Latitudes must lie within ±90 degrees and longitudes within ±360.")
        lat = np.radians(lat)
        lon = np.radians(lon % 360)
        directions = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=1)
        return cls(EARTH_RADIUS * directions, _encode_sites(sites, len(directions)), on_sphere=True)

    @classmethod
    def from_metres(cls, easting: ArrayLike, northing: ArrayLike, sites: ArrayLike | None = None) -> Places:
        """Return the places at these positions on a flat map.

        Args:
            easting: [N] metres to the east. NaN marks an empty position.
            northing: [N] metres to the north.
            sites: [N] names of sites, of any type. By default, all rows are at one site.
        """
        points = np.stack([np.asarray(easting, float), np.asarray(northing, float)], axis=1)
        return cls(points, _encode_sites(sites, len(points)), on_sphere=False)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: np.ndarray) -> Places:
        return replace(self, points=self.points[rows], sites=self.sites[rows])

    @property
    def known(self) -> np.ndarray:
        """An [N] mask of the rows that have both a position and a site."""
        return np.isfinite(self.points).all(axis=1) & (self.sites != EMPTY)

    def metres(self, i: ArrayLike, j: ArrayLike) -> np.ndarray:
        """Return the distances along the ground between the rows `i` and the rows `j`, broadcast against each other.

        A distance is infinite between different sites. Otherwise it is NaN if a position or a site is empty.
        """
        i = np.asarray(i)
        j = np.asarray(j)
        distance = np.sqrt(sum((axis[i] - axis[j]) ** 2 for axis in self.points.T))
        if self.on_sphere:  # from the straight line to the arc
            distance = 2 * EARTH_RADIUS * np.arcsin(np.minimum(distance / (2 * EARTH_RADIUS), 1))
        if self.sites.any():  # otherwise every row is at site 0
            distance = np.where(self.sites[i] == self.sites[j], distance, np.inf)
            distance = np.where((self.sites[i] == EMPTY) | (self.sites[j] == EMPTY), np.nan, distance)
        return distance

    def crowds(self, diameter: float) -> np.ndarray:
        """Find crowds: groups of more than `CROWD` rows that all lie within `diameter` metres of each other.

        It looks only where the rows are dense, and so may miss one.

        Returns:
            [N] a number for each row's crowd, or -1 for a row that is in none.
        """
        crowds = np.full(len(self), -1)
        radius = CROWD_RADIUS_SHARE * min(diameter, WIDEST_CROWD)
        centres = self._rows_in_dense_cells(radius)
        if not len(centres):
            return crowds
        for rows, tree in self.trees():
            site = self.sites[rows[0]]
            for centre in centres[self.sites[centres] == site]:
                members = rows[tree.query_ball_point(self.points[centre], radius)]
                members = members[crowds[members] < 0]
                if len(members) > CROWD:
                    crowds[members] = centre
        return crowds

    def trees(self) -> list[tuple[np.ndarray, KDTree]]:
        """Return, for each site, its rows of known position and a k-d tree over their points."""
        from scipy.spatial import KDTree

        rows = np.flatnonzero(self.known)
        rows = rows[np.argsort(self.sites[rows], kind="stable")]
        site_starts = np.flatnonzero(np.diff(self.sites[rows])) + 1
        return [(members, KDTree(self.points[members])) for members in np.split(rows, site_starts) if len(members)]

    def _rows_in_dense_cells(self, cell_size: float) -> np.ndarray:
        """Lay a grid over the points, and return one row from each cell that may be part of a crowd, fullest first."""
        known_rows = np.flatnonzero(self.known)
        cells = self.points[known_rows]
        if cell_size:
            cells = np.floor(cells / cell_size)
        # A hash of the cell is enough to find where to look.
        multipliers = np.random.default_rng(0).integers(2**62, size=cells.shape[1]) | 1
        bits = np.ascontiguousarray(cells).view(np.int64)
        hashes = (bits ^ (bits >> 32)) @ multipliers
        _, first_members, counts = np.unique(hashes, return_index=True, return_counts=True)
        dense_count = (counts > CROWD // 4).sum()  # a crowd may straddle several cells
        fullest_first = np.argsort(-counts, kind="stable")[:dense_count]
        return known_rows[first_members[fullest_first]]


def _encode_sites(sites: ArrayLike | None, size: int) -> np.ndarray:
    return np.zeros(size, np.int64) if sites is None else encode_labels(sites)
