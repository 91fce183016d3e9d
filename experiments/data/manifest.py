"""The manifest: one row per item, checked."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from hardneg.experiments.data.tables import read_table
from hardneg.miners import Places
from hardneg.miners.errors import InputError, choices

POSITIONS = (("lat", "lon"), ("easting", "northing"))
COLUMNS = ("id", "query", "reference", "label", *POSITIONS[0], *POSITIONS[1], "site", "role", "split")
SPELLINGS = {"latitude": "lat", "longitude": "lon", "lng": "lon"}
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(["val", "validation", "valid", "dev"], "val")
ROLES = {"query": "query", "gallery": "gallery", "both": "both", "": "both"}


@dataclass(frozen=True)
class Manifest:
    """A table of text with an `id` and a `role` for every row, and the rows' positions as numbers."""

    source: str
    table: pd.DataFrame
    has_ids: bool
    places: Places | None = None

    @classmethod
    def read(
        cls, path: Path, columns: Mapping[str, str] | None = None, usual: Mapping[str, str] | None = None
    ) -> Manifest:
        return cls.checked(str(path), read_table(path, COLUMNS, columns, usual))

    @classmethod
    def checked(cls, source: str, table: pd.DataFrame) -> Manifest:
        table = table.rename(columns={long: short for long, short in SPELLINGS.items() if short not in table})
        for ours, theirs in product({"reference", "label", "split"} - set(table), set(map(str, table))):
            if sorted(ours) == sorted(theirs) or SequenceMatcher(None, ours, theirs).ratio() > 0.9:
                raise InputError(
                    f"{source} has a column {theirs!r}, but none named {ours!r}. "
                    f"Add --column {ours}={theirs} if that is meant, or else rename it."
                )
        numbers, has_ids = pd.Series(range(len(table))).astype(str), "id" in table
        table = table.assign(id=table.get("id", numbers), role=table.get("role", ""))
        if (table["id"] == "").any():
            raise InputError(f"{source}: row {np.argmax(table['id'] == '') + 1} under the header has no id.")
        manifest = cls(source, table, has_ids)
        manifest.refuse(table["id"].duplicated(), "two rows have this id.")
        for name, words in (("split", SPLITS), ("role", ROLES)):
            if name in table:
                meant = table[name].str.lower().map(words)
                allowed = ", ".join(dict.fromkeys(words.values()))
                manifest.refuse(meant.isna(), f"{name} must be one of {allowed}", column=name)
                table[name] = meant
        return replace(manifest, places=manifest._places())

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: np.ndarray) -> Manifest:
        places = None if self.places is None else self.places[rows]
        return replace(self, table=self.table.iloc[rows].reset_index(drop=True), places=places)

    def __contains__(self, name: str) -> bool:
        return name in self.table

    def column(self, name: str) -> np.ndarray:
        if name.lower() not in self:
            raise InputError(f"{self.source} has no column {name!r}. {choices(name, self.table.columns)}")
        return self.table[name.lower()].to_numpy(object)

    def id(self, row: int) -> str:
        return str(self.table["id"].iloc[row])

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.source}, row {self.id(row)!r}: {problem}")

    def refuse(self, bad: pd.Series | np.ndarray, problem: str, column: str | None = None) -> None:
        """Raise for the first row that is `bad`, quoting its cell in `column`."""
        if len(rows := np.flatnonzero(bad)):
            cell = f", not {self.table[column].iloc[rows[0]]!r}." if column else ""
            more = f" The same goes for {len(rows) - 1:,} more." if len(rows) > 1 else ""
            raise self.error(rows[0], problem + cell + more)

    def _places(self) -> Places | None:
        given = [pair for pair in POSITIONS if pair[0] in self or pair[1] in self]
        if len(given) > 1:
            raise InputError(f"{self.source} has both lat, lon and easting, northing. Keep one pair.")
        if not given:
            return None
        first, second = (self._numbers(name) for name in given[0])
        self.refuse(np.isnan(first) != np.isnan(second), f"give both {' and '.join(given[0])}, or neither.")
        sites = self.column("site") if "site" in self else None
        if given[0] != POSITIONS[0]:
            return Places.from_metres(first, second, sites)
        self.refuse(np.abs(first) > 90, "lat must lie between -90 and 90 degrees", "lat")
        self.refuse(np.abs(second) > 360, "lon must lie between -360 and 360 degrees", "lon")
        return Places.from_degrees(first, second, sites)

    def _numbers(self, name: str) -> np.ndarray:
        cells = pd.Series(self.column(name), dtype=str).str.replace("−", "-")
        commas, thousands = cells.str.contains(","), cells.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}")
        if name in POSITIONS[1] and commas.equals(thousands):
            self.refuse(thousands, f"a comma in {name} may mark decimals or thousands. Write it without", name)
        empty = cells.str.lower().isin(["", "na", "n/a", "nan", "null", "none"]).to_numpy()
        numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").to_numpy(float, na_value=np.nan)
        self.refuse(~np.isfinite(numbers) & ~empty, f"{name} must be a plain number", name)
        return numbers
