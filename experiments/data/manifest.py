"""The manifest: one row per item, checked."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import SequenceMatcher, get_close_matches
from itertools import product

import numpy as np
import pandas as pd

from hardneg.experiments.io.tables import UNUSED
from hardneg.miners import Places
from hardneg.miners.errors import InputError, choices

POSITIONS = (("lat", "lon"), ("easting", "northing"))
COLUMNS = ("id", "query", "reference", "label", *POSITIONS[0], *POSITIONS[1], "site", "role", "split")
SPELLINGS = {"latitude": "lat", "longitude": "lon", "lng": "lon"}
COMMON_NAMES = ("question", "answer", "anchor", "positive", "text", "passage", "document", "sentence1", "image")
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
    def checked(cls, source: str, table: pd.DataFrame, absent: Collection[str] = ()) -> Manifest:
        """Check a table's ids, splits, roles and positions.

        Args:
            source: The table's name, for messages.
            table: As `read_table` returns it.
            absent: Our columns that the table is known to lack, so that a similar name is no mistake.

        Raises:
            InputError: Naming the first bad row or column.
        """
        table = _with_our_names(table)
        _refuse_misspelt_names(table, source, absent)
        numbers, has_ids = pd.Series(range(len(table))).astype(str), "id" in table
        table = table.assign(id=table.get("id", numbers), role=table.get("role", ""))
        table.attrs = {}  # what the reader noted is of no more use, and pandas would copy it in every step
        if (table["id"] == "").any():
            raise InputError(f"{source}: row {np.argmax(table['id'] == '') + 1} under the header has no id.")
        manifest = cls(source, table, has_ids)
        manifest.refuse(table["id"].duplicated(), "two rows have this id.")
        for name, words in (("split", SPLITS), ("role", ROLES)):
            if name in table:
                meant = table[name].str.lower().map(words)
                allowed = ", ".join(dict.fromkeys(words.values()))
                problem = f"{name} must be one of {allowed}"
                manifest.refuse(meant.isna(), problem, name, f" If this column is your own, add --column {name}=")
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
            hint = f" Another name can be mapped, as in --column {name}=question." * (name in ("query", "reference"))
            raise InputError(f"{self.source} has no column {name!r}. {choices(name, self.table.columns)}{hint}")
        return self.table[name.lower()].to_numpy(object)

    def id(self, row: int) -> str:
        return str(self.table["id"].iloc[row])

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.source}, row {self.id(row)!r}: {problem}")

    def refuse(self, bad: pd.Series | np.ndarray, problem: str, column: str | None = None, hint: str = "") -> None:
        """Raise for the first row that is `bad`, quoting its cell in `column`."""
        if len(rows := np.flatnonzero(bad)):
            cell = f", not {self.table[column].iloc[rows[0]]!r}." if column else ""
            more = f" The same goes for {len(rows) - 1:,} more." if len(rows) > 1 else ""
            raise self.error(rows[0], problem + cell + more + hint)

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


def _with_our_names(table: pd.DataFrame) -> pd.DataFrame:
    """Other spellings of the positions become ours, and a `role` that is the user's own is set aside."""
    table = table.rename(columns={long: short for long, short in SPELLINGS.items() if short not in table})
    if "lat" in table and "lon" not in table:
        table = table.rename(columns={"long": "lon"})
    if "role" in table:
        values = table["role"][table["role"] != ""].str.lower().unique()[:1000]
        ours = ["query", "queries", "gallery", "both"]
        if len(values) and not any(get_close_matches(value, ours, cutoff=0.8) for value in values):
            table = table.rename(columns={"role": "role" + UNUSED})
    return table


def _refuse_misspelt_names(table: pd.DataFrame, source: str, absent: Collection[str]) -> None:
    has_positives = "reference" in table or any(pair[0] in table for pair in POSITIONS)
    for ours, theirs in product({"reference", "label", "split"} - {*table, *absent}, set(map(str, table))):
        if theirs == "labels" and has_positives:  # as often tags as identities
            continue
        if sorted(ours) == sorted(theirs) or SequenceMatcher(None, ours, theirs).ratio() > 0.9:
            raise InputError(
                f"{source} has a column {theirs!r}, but none named {ours!r}. "
                f"Add --column {ours}={theirs} if that is meant, or --column {ours}= if it is not."
            )
