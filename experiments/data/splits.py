"""Held-out rows: refuses a leak, and makes the splits that a manifest lacks."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import place_groups
from hardneg.experiments.data.manifest import Manifest
from hardneg.miners import InputError
from hardneg.miners.relations.rule import SAME_PLACE, default_negative_beyond

UNUSED = "unused"  # the buffer around held-out places
MANY_REFERENCES = 100  # fewer files than this are a catalogue, which every split shares


def held_out_unit(manifest: Manifest, settings: DataSettings) -> str:
    """`place`, `none`, or a column's name."""
    unit = settings.holdout.lower()
    if unit == "auto":
        return "label" if "label" in manifest else "none" if manifest.places is None else "place"
    if unit == "place" and manifest.places is None and "place" not in manifest:
        raise InputError(f"data.holdout is place, but {manifest.source} has no positions.")
    if unit not in ("place", "none"):
        manifest.column(unit)
    return unit


def refuse_leaks(manifest: Manifest, settings: DataSettings, setting: str = "data.holdout") -> None:
    """Raise if the held-out unit is in two splits. Gallery-only rows are exempt. `setting` is for the message."""
    unit = held_out_unit(manifest, settings)
    if unit == "none" or "split" not in manifest:
        return
    split = np.where(manifest.column("role") == "gallery", UNUSED, manifest.column("split"))
    for first, second in combinations(("train", "val", "test"), 2):
        rows, others = np.flatnonzero(split == first), np.flatnonzero(split == second)
        found = twins(manifest, unit, rows, others, settings.positive_within)
        if len(leaks := np.flatnonzero(found >= 0)):
            row, twin = rows[leaks[0]], found[leaks[0]]
            shared = f"a place (within {settings.positive_within:g} m)"
            if not _by_place(manifest, unit):
                shared = f"the {unit} {manifest.column(unit)[row]!r}"
            raise InputError(
                f"{manifest.source} leaks: row {manifest.id(row)!r} in {first} and row {manifest.id(twin)!r} in "
                f"{second} share {shared}. In all, {len(leaks):,} of the {first} rows leak into {second}. Keep "
                f"each {unit} in one split, or set {setting} to what is really held out, or to none."
            )


def copies_to_keep_together(
    settings: DataSettings, queries: np.ndarray, references: np.ndarray, files: bool
) -> np.ndarray:
    """Return the contents whose rows stay in one split when no label, place or column is held out."""
    by_reference = files and settings.holdout.lower() == "auto" and len(np.unique(references)) >= MANY_REFERENCES
    return references if by_reference else queries


def with_splits(manifest: Manifest, settings: DataSettings, alike: np.ndarray) -> Manifest:
    """Take a missing `val` or `test` from the training rows. With no held-out unit, `alike` rows stay together."""
    split = manifest.column("split").copy() if "split" in manifest else np.full(len(manifest), "train", object)
    rows, unit = np.flatnonzero(split == "train"), held_out_unit(manifest, settings)
    if not len(rows):
        raise InputError(f"{manifest.source} has no rows whose split is train.")
    shares = {"test": settings.test_share, "val": settings.val_share}
    shares = {name: share for name, share in shares.items() if not (split == name).any()}
    if not shares:
        return manifest
    buffer = default_negative_beyond(settings.positive_within, settings.negative_beyond)
    if manifest.places is not None and _by_place(manifest, unit):
        groups = place_groups.blocks(manifest.places[rows], settings.positive_within or SAME_PLACE)
    else:
        keys = alike[rows] if unit == "none" else manifest.column(unit)[rows]
        groups = np.where(keys == "", len(rows) + np.arange(len(rows)), pd.factorize(keys)[0])
    # With one identity in a split, every answer would be right.
    fewest = 2 if unit in ("label", "none") or _by_place(manifest, unit) else 1
    if (count := len(np.unique(groups))) < fewest * (len(shares) + 1):
        raise InputError(
            f"Cannot hold out {' and '.join(shares)}: the training rows of {manifest.source} have only "
            f"{count} distinct {'items' if unit == 'none' else f'values of {unit}'}. Add more, or set data.holdout."
        )
    fit = ~_oversize(groups, min(shares.values()), fewest * (len(shares) + 1))
    split[rows[fit]] = deal(groups[fit], shares, np.random.default_rng(settings.split_seed), fewest)
    for near, kept in combinations(("train", "val", "test"), 2) if _by_place(manifest, unit) else ():
        rows = np.flatnonzero(split == near)
        radius = max(settings.positive_within, buffer * (near == "train"))
        split[rows[twins(manifest, unit, rows, np.flatnonzero(split == kept), radius) >= 0]] = UNUSED
    for name in ("train", "val"):
        if not (split == name).any():
            raise InputError(f"No {name} rows lie beyond the recipe's radii from the held-out places.")
    return replace(manifest, table=manifest.table.assign(split=split))


def deal(groups: np.ndarray, shares: dict[str, float], rng: np.random.Generator, fewest: int = 1) -> np.ndarray:
    """A split for each row. Whole groups fill each share in random order, and the rest are `train`."""
    _, member, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, split = rng.permutation(len(sizes)), np.full(len(sizes), "train", object)
    for at, (name, share) in enumerate(shares.items()):
        count = int(np.abs(sizes[order].cumsum() - share * len(groups)).argmin()) + 1
        count = min(max(count, fewest), len(order) - fewest * (len(shares) - at))
        split[order[:count]], order = name, order[count:]
    return split[member]


def _oversize(groups: np.ndarray, share: float, needed: int) -> np.ndarray:
    """Which rows are in a group that would fill most of a held-out split by itself. Those stay in training."""
    _, member, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    usual = max(np.median(sizes), np.sort(sizes)[needed - 1])
    fits = np.ones(len(sizes), bool)
    while (too_large := fits & (sizes > max(share * sizes[fits].sum() / 2, 3 * usual))).any():
        fits &= ~too_large
    return ~fits[member]


def _by_place(manifest: Manifest, unit: str) -> bool:
    return unit == "place" and manifest.places is not None


def twins(manifest: Manifest, unit: str, rows: np.ndarray, others: np.ndarray, radius: float) -> np.ndarray:
    """For each of `rows`, one of `others` with the same unit, or -1."""
    owners = np.full(len(rows), -1)
    if unit == "none":
        return owners
    if (places := manifest.places) is None or not _by_place(manifest, unit):
        keys = manifest.column(unit)
        owner = dict(zip(keys[others], others, strict=True)) | {"": -1}
        return np.array([owner.get(key, -1) for key in keys[rows]], np.int64)
    known = places.known[rows]
    for members, tree in places[others].trees():
        here = np.flatnonzero(known & (places.sites[rows] == places.sites[others[members[0]]]))
        found = np.asarray(tree.query(places.points[rows[here]], distance_upper_bound=radius + 1e-6)[1])
        here, closest = here[found < tree.n], others[members[found[found < tree.n]]]
        owners[here] = np.where(places.metres(rows[here], closest) <= radius, closest, -1)
    return owners
