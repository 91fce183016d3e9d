"""A data set: the rows of a manifest, together with their queries and references."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hardneg.experiments.config.recipe import BUILT_IN_DATA, DataSettings
from hardneg.experiments.data import ambiguity, built_in, splits
from hardneg.experiments.data.inputs import SIDES, Inputs
from hardneg.experiments.data.manifest import COLUMNS, DEGREES, METRES, Manifest
from hardneg.experiments.data.manifest_file import read_manifest
from hardneg.experiments.data.views import Progress, View, quiet, read_view, view_of
from hardneg.miners import InputError, Relations

MOST_SLICES = 20  # a column with more values is a slice only if the recipe asks
FEWEST_ROWS_PER_SLICE = 4  # on average, or the same applies
NO_POSITION = 1e15  # stands for NaN in the digest
DIGEST_LENGTH = 16  # hexadecimal digits


@dataclass(frozen=True)
class Dataset:
    """The rows of a manifest, together with their items.

    Attributes:
        manifest: The table.
        queries: Each row's query or, with one view, its only item.
        references: Each row's reference, or None with one view.
    """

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
        """Read the manifest that `settings` names, or make the built-in data, and check every item.

        Args:
            settings: The manifest, its column names, and what its columns mean.
            inputs: Reads the items.
            progress: Is told how many files have been checked.
            strict: Whether to refuse empty cells, and leaks between splits.
            usual_columns: Further column names, which apply only where the file has that column.
            spell: How the command at hand spells a setting, for messages.
            items_only: Whether only the queries and references matter, and the place of each row, as for `embed`.

        Raises:
            InputError: If the manifest is missing, bad or ambiguous, or an item cannot be read.
        """
        if not settings.manifest:
            raise InputError("This recipe needs your data: add data.manifest=TABLE.csv.")
        if "://" in settings.manifest:
            raise InputError("data.manifest must be a path. Mount or copy the data so that every node has it.")
        if settings.manifest.startswith(BUILT_IN_DATA):
            table, arrays = built_in.make(settings.manifest, inputs)
            views = [view_of(side, column, inputs) for side, column in zip(SIDES, arrays, strict=False)]
            return cls(Manifest.checked(settings.manifest, table), views[0], views[1] if len(views) > 1 else None)

        manifest = read_manifest(settings, spell, usual_columns, items_only, is_text=not inputs.files)
        two_views = "reference" in manifest
        sides = SIDES if two_views else SIDES[:1]
        required = "reference" if two_views and not strict else "query"
        manifest.column(required)  # raises if it is missing
        if strict:
            splits.refuse_leaks(manifest, settings)
            _refuse_empty_cells(manifest, two_views)
        views = [read_view(manifest, side, inputs, progress) for side in sides]
        return cls(manifest, views[0], views[1] if two_views else None)

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self.manifest)

    def __getitem__(self, rows: np.ndarray) -> Dataset:
        """Return the data set of these `rows`. It shares its items with this one."""
        references = None if self.references is None else self.references[rows]
        return Dataset(self.manifest[rows], self.queries[rows], references)

    @property
    def views(self) -> list[View]:
        """The queries and, if there are any, the references."""
        return [self.queries] if self.references is None else [self.queries, self.references]

    def split(self, name: str) -> Dataset:
        """Return the rows whose split is `name`: `train`, `val` or `test`."""
        return self[np.flatnonzero(self.manifest.column("split") == name)]

    def with_columns(self, **columns: Any) -> Dataset:
        """Return a copy whose manifest has these columns added or replaced. They are not checked."""
        return replace(self, manifest=replace(self.manifest, table=self.manifest.table.assign(**columns)))

    def relations(self, **rules: Any) -> Relations:
        """Return the relations among these rows, from their labels, positions and contents.

        Args:
            **rules: Further arguments of `Relations`, such as the radii and the verdicts.
        """
        # Hashes are odd, so with an even number of its own an empty cell is a copy of nothing.
        blanks = 2 * np.arange(2 * len(self)).reshape(2, -1)
        contents = [np.where(view.present, view.content, blanks[side]) for side, view in enumerate(self.views)]
        two_views = self.references is not None
        return Relations(
            len(self),
            two_views=two_views,
            labels=self.manifest.column("label") if "label" in self.manifest else None,
            places=self.manifest.places,
            query_content=contents[0],
            reference_content=contents[1] if two_views else None,
            **rules,
        )

    def slices(self, asked: list[str] | None) -> list[str]:
        """Return the names of the columns to break metrics down by.

        Args:
            asked: The recipe's choice. With None, they are `site` and the user's own columns, if they have few values.

        Raises:
            InputError: If a column that was asked for is missing.
        """
        if asked is not None:
            return [name.lower() for name in asked if len(self.manifest.column(name))]
        reserved = [name for name in COLUMNS if name != "site"]
        counts = self.manifest.table.drop(columns=reserved, errors="ignore").nunique()
        most_values = min(MOST_SLICES, len(self) // FEWEST_ROWS_PER_SLICE)
        return [str(name) for name, count in counts.items() if 1 < count <= most_values]

    def digest(self, inputs: Inputs) -> str:
        """Return a hash of the data, which neither the table's file format nor the paths of its files affect.

        Args:
            inputs: Tells whether the queries and references are paths.
        """
        digest = hashlib.sha256()
        skipped = {*DEGREES, *METRES}
        if inputs.files:
            skipped.update(SIDES)
        for name in sorted(set(self.manifest.table.columns) - skipped):
            digest.update("\0".join([name, *self.manifest.column(name), ""]).encode(errors="replace"))
        for view in self.views:
            digest.update(view.content.astype("<i8").tobytes())
        places = self.manifest.places
        if places is not None:  # rounded, since the last bit of a sine differs among machines
            centimetres = np.nan_to_num(places.points * 100, nan=NO_POSITION).round()
            digest.update(centimetres.astype("<i8").tobytes())
        return digest.hexdigest()[:DIGEST_LENGTH]


def _refuse_empty_cells(manifest: Manifest, two_views: bool) -> None:
    """Raise `InputError` for an empty query or reference, unless the row's role has no use for it."""
    if not two_views:
        manifest.refuse(manifest.column("query") == "", "query is empty.")
        return
    for side, exempt_role in (("query", "gallery"), ("reference", "query")):
        is_missing = (manifest.column(side) == "") & (manifest.column("role") != exempt_role)
        manifest.refuse(is_missing, f"{side} is empty. A held-out row may do without if its role is {exempt_role}.")
