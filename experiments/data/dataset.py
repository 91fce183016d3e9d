"""A manifest with its inputs."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hardneg.experiments.config.recipe import BUILT_IN_DATA, DataSettings
from hardneg.experiments.data import ambiguity, built_in, splits
from hardneg.experiments.data.inputs import SIDES, Inputs
from hardneg.experiments.data.manifest import COLUMNS, POSITIONS, Manifest
from hardneg.experiments.data.manifest_file import read_manifest
from hardneg.experiments.data.views import Progress, View, quiet, read_view, view_of
from hardneg.miners import InputError, Relations

MOST_SLICES = 20  # a column with more values is a slice only if the recipe asks


@dataclass(frozen=True)
class Dataset:
    """Rows, their queries and, with two views, their references."""

    manifest: Manifest
    queries: View
    references: View | None

    @classmethod
    def load(
        cls,
        settings: DataSettings,
        inputs: Inputs,
        progress: Progress = quiet,
        strict: bool = True,
        usual_columns: dict[str, str] | None = None,
        spell: ambiguity.Spelling = ambiguity.as_recipe_key,
        items_only: bool = False,
    ) -> Dataset:
        """Unless `strict`, leaks and empty cells are let through. The rest is as for `read_manifest`."""
        if not settings.manifest:
            raise InputError("This recipe needs your data: add data.manifest=TABLE.csv.")
        if "://" in settings.manifest:
            raise InputError("data.manifest must be a path. Mount or copy the data so that every node has it.")
        if settings.manifest.startswith(BUILT_IN_DATA):
            table, arrays = built_in.make(settings.manifest, inputs)
            views = [view_of(side, column, inputs) for side, column in zip(SIDES, arrays, strict=False)]
            return cls(Manifest.checked(settings.manifest, table), views[0], views[1] if views[1:] else None)

        manifest = read_manifest(settings, spell, usual_columns, items_only, is_text=not inputs.files)
        two_views = "reference" in manifest
        manifest.column("reference" if two_views and not strict else "query")
        if strict:
            splits.refuse_leaks(manifest, settings)
            for side, exempt in zip(SIDES[: 1 + two_views], ("gallery", "query"), strict=False):
                spared = two_views & (manifest.column("role") == exempt)
                hint = f" A held-out row may do without if its role is {exempt}." if two_views else ""
                manifest.refuse((manifest.column(side) == "") & ~spared, f"{side} is empty.{hint}")
        views = [read_view(manifest, side, inputs, progress) for side in SIDES[: 1 + two_views]]
        return cls(manifest, views[0], views[1] if two_views else None)

    def __len__(self) -> int:
        return len(self.manifest)

    def __getitem__(self, rows: np.ndarray) -> Dataset:
        return Dataset(self.manifest[rows], self.queries[rows], self.references and self.references[rows])

    @property
    def views(self) -> list[View]:
        return [self.queries] if self.references is None else [self.queries, self.references]

    def split(self, name: str) -> Dataset:
        return self[np.flatnonzero(self.manifest.column("split") == name)]

    def with_columns(self, **columns: Any) -> Dataset:
        return replace(self, manifest=replace(self.manifest, table=self.manifest.table.assign(**columns)))

    def relations(self, **rules: Any) -> Relations:
        """The relations among these rows. `rules` are further arguments of `Relations`."""
        blanks = 2 * np.arange(2 * len(self)).reshape(2, -1)  # hashes are odd, so these equal nothing
        contents = [np.where(view.present, view.content, blanks[at]) for at, view in enumerate(self.views)]
        return Relations(
            len(self),
            two_views=self.references is not None,
            labels=self.manifest.column("label") if "label" in self.manifest else None,
            places=self.manifest.places,
            query_content=contents[0],
            reference_content=contents[1] if contents[1:] else None,
            **rules,
        )

    def slices(self, asked: list[str] | None) -> list[str]:
        """The columns to break metrics down by: those asked for, else the user's own that have few values."""
        if asked is not None:
            return [name.lower() for name in asked if len(self.manifest.column(name))]
        counts = self.manifest.table.drop(columns=[c for c in COLUMNS if c != "site"], errors="ignore").nunique()
        return [str(name) for name, count in counts.items() if 1 < count <= min(MOST_SLICES, len(self) // 4)]

    def digest(self, inputs: Inputs) -> str:
        """A hash of the data, which the table's dialect and the files' paths do not affect."""
        digest, places = hashlib.sha256(), self.manifest.places
        skip = {*POSITIONS[0], *POSITIONS[1], *(SIDES if inputs.files else ())}
        for name in sorted(set(self.manifest.table.columns) - skip):
            digest.update("\0".join([name, *self.manifest.column(name), ""]).encode(errors="replace"))
        for view in self.views:
            digest.update(view.content.astype("<i8").tobytes())
        if places is not None:  # to the centimetre, since the last bit of a sine differs among machines
            digest.update(np.nan_to_num(places.points * 100, nan=1e15).round().astype("<i8").tobytes())
        return digest.hexdigest()[:16]
