"""The manifest: the checked table that lists a data set, with one item or one matching pair in each row."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import SequenceMatcher, get_close_matches
from itertools import product

import numpy as np
import pandas as pd

from hardneg.experiments.io.tables import UNUSED, later_copies
from hardneg.miners import Places
from hardneg.miners.errors import InputError, choices

DEGREES = ("lat", "lon")
METRES = ("easting", "northing")
POSITIONS = (DEGREES, METRES)
COLUMNS = ("id", "query", "reference", "label", *DEGREES, *METRES, "site", "role", "split")
SPELLINGS = {"latitude": "lat", "longitude": "lon", "lng": "lon"}
# Other tools' names for items. They mark a row as the header, but must still be mapped to ours.
COMMON_NAMES = ("question", "answer", "anchor", "positive", "text", "passage", "document", "sentence1", "image")
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(["val", "validation", "valid", "dev"], "val")
ROLES = {"query": "query", "gallery": "gallery", "both": "both", "": "both"}
SAMPLED_ROLES = 1000  # distinct values, to tell whether a `role` column is ours
SIMILAR_ROLE = 0.8  # difflib's ratio from which a value counts as a misspelt role
SIMILAR_NAME = 0.9  # the ratio above which a column's name counts as a misspelling of ours
NO_POSITION = ("", "na", "n/a", "nan", "null", "none")


@dataclass(frozen=True)
class Manifest:
    """A table of text with an `id` and a `role` for every row, and the rows' positions as numbers.

    Attributes:
        source: The table's path or name, for messages.
        table: The cells, as text. An empty one is "".
        has_ids: Whether the ids are the user's own. Otherwise they are the rows' numbers, from 0.
        places: The rows' positions, if the table has columns for them.
    """

    source: str
    table: pd.DataFrame
    has_ids: bool
    places: Places | None = None

    @classmethod
    def checked(cls, source: str, table: pd.DataFrame, absent: Collection[str] = ()) -> Manifest:
        """Return the manifest of a table, after checking its ids, splits, roles and positions.

        Args:
            source: The table's name, for messages.
            table: As `read_table` returns it.
            absent: Our columns that the table is known to lack, so that a similar name is no mistake.

        Raises:
            InputError: Naming the first bad row or column.
        """
        table = _with_our_names(table, source)
        _refuse_misspelt_names(table, source, absent)
        has_ids = "id" in table
        numbers = pd.Series(range(len(table))).astype(str)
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
        """Return the number of rows."""
        return len(self.table)

    def __getitem__(self, rows: np.ndarray) -> Manifest:
        """Return the manifest of these `rows`, which keep their ids."""
        places = None if self.places is None else self.places[rows]
        return replace(self, table=self.table.iloc[rows].reset_index(drop=True), places=places)

    def __contains__(self, name: str) -> bool:
        """Return True if there is a column of this name."""
        return name in self.table

    def column(self, name: str) -> np.ndarray:
        """Return the [N] cells of the column `name`, in any letter case, as an array of Python strings.

        Raises:
            InputError: If there is no such column.
        """
        if name.lower() not in self:
            hint = ""
            if name in ("query", "reference"):
                hint = f" Another name can be mapped, as in --column {name}=question."
            raise InputError(f"{self.source} has no column {name!r}. {choices(name, self.table.columns)}{hint}")
        return self.table[name.lower()].to_numpy(object)

    def id(self, row: int) -> str:
        """Return the id of the row with this number."""
        return str(self.table["id"].iloc[row])

    def error(self, row: int, problem: str) -> InputError:
        """Return an error that names the file and the id of `row`, and then the `problem`."""
        return InputError(f"{self.source}, row {self.id(row)!r}: {problem}")

    def refuse(self, bad: pd.Series | np.ndarray, problem: str, column: str | None = None, hint: str = "") -> None:
        """Refuse the manifest if any row is bad.

        Args:
            bad: [N] True for each bad row.
            problem: What is wrong with such a row.
            column: If given, the message quotes the row's cell in this column.
            hint: Ends the message.

        Raises:
            InputError: Naming the first bad row, and counting the others.
        """
        rows = np.flatnonzero(bad)
        if not len(rows):
            return
        cell = f", not {self.table[column].iloc[rows[0]]!r}." if column else ""
        more = f" The same goes for {len(rows) - 1:,} more." if len(rows) > 1 else ""
        raise self.error(rows[0], problem + cell + more + hint)

    def _places(self) -> Places | None:
        """The rows' positions, checked, or None if the table has no columns for them."""
        given = [pair for pair in POSITIONS if pair[0] in self or pair[1] in self]
        if len(given) > 1:
            raise InputError(f"{self.source} has both lat, lon and easting, northing. Keep one pair.")
        if not given:
            return None
        names = given[0]
        first = self._coordinates(names[0])
        second = self._coordinates(names[1])
        self.refuse(np.isnan(first) != np.isnan(second), f"give both {' and '.join(names)}, or neither.")
        sites = self.column("site") if "site" in self else None
        if names == METRES:
            return Places.from_metres(first, second, sites)
        self.refuse(np.abs(first) > 90, "lat must lie between -90 and 90 degrees", "lat")
        self.refuse(np.abs(second) > 360, "lon must lie between -360 and 360 degrees", "lon")
        return Places.from_degrees(first, second, sites)

    def _coordinates(self, name: str) -> np.ndarray:
        """A column of coordinates as numbers, with NaN for an empty cell. A comma may mark decimals."""
        cells = pd.Series(self.column(name), dtype=str).str.replace("−", "-")
        has_comma = cells.str.contains(",")
        may_be_thousands = cells.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}")
        if name in METRES and has_comma.equals(may_be_thousands):
            self.refuse(may_be_thousands, f"a comma in {name} may mark decimals or thousands. Write it without", name)
        empty = cells.str.lower().isin(NO_POSITION).to_numpy()
        numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").to_numpy(float, na_value=np.nan)
        self.refuse(~np.isfinite(numbers) & ~empty, f"{name} must be a plain number", name)
        return numbers


def _with_our_names(table: pd.DataFrame, source: str) -> pd.DataFrame:
    """The table with our spellings of the positions. A `role` that is the user's own is set aside."""
    table = table.rename(columns={long: short for long, short in SPELLINGS.items() if short not in table})
    if "lat" in table and "lon" not in table:
        table = table.rename(columns={"long": "lon"})
    if "role" not in table or "role" + UNUSED in table:
        return table
    copies = later_copies(table, "role")
    if any(_holds_our_roles(table[name]) for name in ("role", *copies)):
        if copies:
            raise InputError(f"{source} has two columns named 'role'.")
    elif copies or (table["role"] != "").any():
        table = table.rename(columns={"role": "role" + UNUSED})
    return table


def _holds_our_roles(cells: pd.Series) -> bool:
    """Whether some cell is one of our roles, or a misspelling of one. `both` is too short to tell from `bot`."""
    values = cells[cells != ""].str.lower().unique()[:SAMPLED_ROLES]
    long_roles = ["query", "queries", "gallery"]
    return any(value == "both" or get_close_matches(value, long_roles, cutoff=SIMILAR_ROLE) for value in values)


def _refuse_misspelt_names(table: pd.DataFrame, source: str, absent: Collection[str]) -> None:
    """Raise `InputError` if the table lacks one of our columns, but has one of nearly the same name."""
    has_positives = "reference" in table or any(pair[0] in table for pair in POSITIONS)
    for ours, theirs in product({"reference", "label", "split"} - {*table, *absent}, set(map(str, table))):
        if theirs == "labels" and has_positives:  # as often tags as identities
            continue
        if sorted(ours) == sorted(theirs) or SequenceMatcher(None, ours, theirs).ratio() > SIMILAR_NAME:
            raise InputError(
                f"{source} has a column {theirs!r}, but none named {ours!r}. "
                f"Add --column {ours}={theirs} if that is meant, or --column {ours}= if it is not."
            )
