"""Held-out rows: refuses a leak, and makes the splits that a manifest lacks."""

import logging
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import place_groups
from hardneg.experiments.data.manifest import Manifest
from hardneg.miners import InputError, Places
from hardneg.miners.relations.rule import SAME_PLACE, default_negative_beyond

logger = logging.getLogger(__name__)

UNUSED = "unused"  # the split of the rows in the buffer around held-out places
MANY_REFERENCES = 100  # fewer files than this are a catalogue, which every split shares
SPLIT_PAIRS = tuple(combinations(("train", "val", "test"), 2))
OVERSIZE_FACTOR = 3  # a group is oversize only if it has more than this many times the rows of a usual one
SEARCH_SLACK = 1e-6  # metres, so that rounding does not hide a row that lies exactly at the radius


def held_out_unit(manifest: Manifest, settings: DataSettings) -> str:
    """Return what no two splits may share: `place`, `none`, or the name of a column.

    With `holdout: auto` it is the label if there is one, and otherwise the place if there are positions.

    Raises:
        InputError: If `settings.holdout` names something that the manifest lacks.
    """
    unit = settings.holdout.lower()
    if unit == "auto":
        if "label" in manifest:
            return "label"
        return "none" if manifest.places is None else "place"
    if unit == "place" and manifest.places is None and "place" not in manifest:
        raise InputError(f"data.holdout is place, but {manifest.source} has no positions.")
    if unit not in ("place", "none"):
        manifest.column(unit)  # raises if it is missing
    return unit


def refuse_leaks(manifest: Manifest, settings: DataSettings, setting: str = "data.holdout") -> None:
    """Refuse a manifest in which two splits share a held-out unit. Rows whose role is `gallery` are exempt.

    Args:
        manifest: The rows. Without a `split` column there is no leak.
        settings: What is held out, and the radius of a place.
        setting: How the command at hand spells the held-out unit's setting, for the message.

    Raises:
        InputError: Naming two rows that share a unit.
    """
    unit = held_out_unit(manifest, settings)
    if unit == "none" or "split" not in manifest:
        return
    split = np.where(manifest.column("role") == "gallery", UNUSED, manifest.column("split"))
    for first, second in SPLIT_PAIRS:
        rows = np.flatnonzero(split == first)
        others = np.flatnonzero(split == second)
        found = twins(manifest, unit, rows, others, settings.positive_within)
        leaks = np.flatnonzero(found >= 0)
        if not len(leaks):
            continue
        row = rows[leaks[0]]
        twin = found[leaks[0]]
        if _by_place(manifest, unit):
            shared = f"a place (within {settings.positive_within:g} m)"
        else:
            shared = f"the {unit} {manifest.column(unit)[row]!r}"
        raise InputError(
            f"{manifest.source} leaks: row {manifest.id(row)!r} in {first} and row {manifest.id(twin)!r} in "
            f"{second} share {shared}. In all, {len(leaks):,} of the {first} rows leak into {second}. Keep "
            f"each {unit} in one split, or set {setting} to what is really held out, or to none."
        )


def copies_to_keep_together(
    settings: DataSettings, queries: np.ndarray, references: np.ndarray, files: bool
) -> np.ndarray:
    """Return the contents whose rows stay in one split when no label, place or column is held out.

    These are the references' if they are many files and `holdout` is `auto`, and otherwise the queries'.

    Args:
        settings: What is held out.
        queries: [N] the content hash of each row's query.
        references: [N] the same for its reference.
        files: Whether the items are files.
    """
    by_reference = files and settings.holdout.lower() == "auto" and len(np.unique(references)) >= MANY_REFERENCES
    return references if by_reference else queries


def with_splits(manifest: Manifest, settings: DataSettings, alike: np.ndarray) -> Manifest:
    """Return the manifest with a `val` and a `test` split. One that it lacks is taken from the training rows.

    Where places are held out, the rows too near to a held-out place get the split `UNUSED`.

    Args:
        manifest: The rows. Without a `split` column, all are training rows.
        settings: What is held out, the splits' shares, and the seed.
        alike: [N] a key for each row. With no held-out unit, rows with the same key stay in one split.

    Raises:
        InputError: If there are too few training rows, or too few units among them.
    """
    split = manifest.column("split").copy() if "split" in manifest else np.full(len(manifest), "train", object)
    rows = np.flatnonzero(split == "train")
    unit = held_out_unit(manifest, settings)
    if not len(rows):
        raise InputError(f"{manifest.source} has no rows whose split is train.")
    shares = {"test": settings.test_share, "val": settings.val_share}
    shares = {name: share for name, share in shares.items() if not (split == name).any()}
    if not shares:
        return manifest

    logger.info("Taking %s from %d training rows. The held-out unit is %s.", " and ".join(shares), len(rows), unit)
    groups = _groups(manifest, settings, unit, rows, alike)
    # With one identity in a split, every answer would be right.
    fewest = 2 if unit in ("label", "none") or _by_place(manifest, unit) else 1
    groups_needed = fewest * (len(shares) + 1)
    group_count = len(np.unique(groups))
    if group_count < groups_needed:
        kind = "items" if unit == "none" else f"values of {unit}"
        raise InputError(
            f"Cannot hold out {' and '.join(shares)}: the training rows of {manifest.source} have only "
            f"{group_count} distinct {kind}. Add more, or set data.holdout."
        )
    eligible = ~_oversize(groups, min(shares.values()), groups_needed)
    split[rows[eligible]] = deal(groups[eligible], shares, np.random.default_rng(settings.split_seed), fewest)
    if _by_place(manifest, unit):
        _mark_buffer(split, manifest, settings)
    for name in ("train", "val"):
        if not (split == name).any():
            raise InputError(f"No {name} rows lie beyond the recipe's radii from the held-out places.")
    return replace(manifest, table=manifest.table.assign(split=split))


def deal(groups: np.ndarray, shares: dict[str, float], rng: np.random.Generator, fewest: int = 1) -> np.ndarray:
    """Assign whole groups of rows to splits. Groups fill each share in random order, and the rest are `train`.

    Args:
        groups: [N] each row's group.
        shares: The share of the rows that each held-out split should get.
        rng: Shuffles the groups.
        fewest: The fewest groups that a split may have, `train` included.

    Returns:
        [N] the name of each row's split.
    """
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    remaining = rng.permutation(len(sizes))
    split_of_group = np.full(len(sizes), "train", object)
    for position, (name, share) in enumerate(shares.items()):
        distance_from_share = np.abs(sizes[remaining].cumsum() - share * len(groups))
        best_count = int(distance_from_share.argmin()) + 1
        kept_for_later_splits = fewest * (len(shares) - position)
        count = min(max(best_count, fewest), len(remaining) - kept_for_later_splits)
        split_of_group[remaining[:count]] = name
        remaining = remaining[count:]
    return split_of_group[group_of_row]


def twins(manifest: Manifest, unit: str, rows: np.ndarray, others: np.ndarray, radius: float) -> np.ndarray:
    """Find the rows that share a held-out unit with some other rows.

    Args:
        manifest: All the rows.
        unit: As `held_out_unit` returns it. An empty cell or position is shared with no row.
        rows: [M] the numbers of the rows to check.
        others: The numbers of the rows to compare them with.
        radius: Rows at one site share a place if they are this many metres apart, or fewer.

    Returns:
        [M] for each of `rows`, one of `others` with the same unit, or -1.
    """
    if unit == "none":
        return np.full(len(rows), -1)
    if unit == "place" and manifest.places is not None:
        return _nearest_within(manifest.places, rows, others, radius)
    keys = manifest.column(unit)
    row_with_key = dict(zip(keys[others], others, strict=True)) | {"": -1}
    return np.array([row_with_key.get(key, -1) for key in keys[rows]], np.int64)


def _by_place(manifest: Manifest, unit: str) -> bool:
    """Whether positions are held out, and not a column that happens to be called `place`."""
    return unit == "place" and manifest.places is not None


def _groups(manifest: Manifest, settings: DataSettings, unit: str, rows: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """For each of `rows`, the group that goes into one split with it. A row with an empty cell is a group alone."""
    if unit == "place" and manifest.places is not None:
        return place_groups.blocks(manifest.places[rows], settings.positive_within or SAME_PLACE)
    keys = alike[rows] if unit == "none" else manifest.column(unit)[rows]
    return np.where(keys == "", len(rows) + np.arange(len(rows)), pd.factorize(keys)[0])


def _oversize(groups: np.ndarray, share: float, groups_needed: int) -> np.ndarray:
    """Which rows are in a group that would fill most of a held-out split by itself. Those stay in training."""
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    usual_size = max(np.median(sizes), np.sort(sizes)[groups_needed - 1])
    fits = np.ones(len(sizes), bool)
    while True:  # leaving a group out shrinks the splits, which may make another group too large
        half_a_split = share * sizes[fits].sum() / 2
        too_large = fits & (sizes > max(half_a_split, OVERSIZE_FACTOR * usual_size))
        if not too_large.any():
            return ~fits[group_of_row]
        fits &= ~too_large


def _mark_buffer(split: np.ndarray, manifest: Manifest, settings: DataSettings) -> None:
    """Set `split` to `UNUSED`, in place, for the rows that lie too near to a row of a later split."""
    negative_beyond = default_negative_beyond(settings.positive_within, settings.negative_beyond)
    for trimmed, kept in SPLIT_PAIRS:
        radius = settings.positive_within
        if trimmed == "train":
            radius = max(radius, negative_beyond)
        rows = np.flatnonzero(split == trimmed)
        too_near = twins(manifest, "place", rows, np.flatnonzero(split == kept), radius) >= 0
        split[rows[too_near]] = UNUSED


def _nearest_within(places: Places, rows: np.ndarray, others: np.ndarray, radius: float) -> np.ndarray:
    """For each of `rows`, the nearest of `others` at its site if that is within `radius` metres, or -1."""
    result = np.full(len(rows), -1)
    has_position = places.known[rows]
    for members, tree in places[others].trees():
        site = places.sites[others[members[0]]]
        at_site = np.flatnonzero(has_position & (places.sites[rows] == site))
        _, neighbours = tree.query(places.points[rows[at_site]], distance_upper_bound=radius + SEARCH_SLACK)
        neighbours = np.asarray(neighbours)
        was_found = neighbours < tree.n
        near = at_site[was_found]
        nearest = others[members[neighbours[was_found]]]
        result[near] = np.where(places.metres(rows[near], nearest) <= radius, nearest, -1)
    return result
