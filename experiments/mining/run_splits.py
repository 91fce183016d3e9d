"""Compares a table with what a run was trained on and what it held out, so that mining leaks neither way."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import ABSENT


@dataclass(frozen=True)
class RunSplits:
    """The rows of a run. Each table has an `id`, a hash of the query as `content`, and perhaps a `label`.

    Attributes:
        name: The run's, for messages.
        trained_on: Its training rows.
        held_out: Its validation and test rows.
    """

    name: str
    trained_on: pd.DataFrame
    held_out: pd.DataFrame

    def holds_out(self, data: Dataset, own_count: int, data_settings: DataSettings) -> np.ndarray:
        """Return a mask of the rows that the run held out, or that share a query or a label with such rows alone.

        Args:
            data: The rows to mine.
            own_count: Only this many rows, the table's own, can be marked. The corpus follows them.
            data_settings: They say whether whole labels are held out.
        """
        keys = _keys(data)
        is_held_out = _is_among(keys, self.held_out, ["id", "content"])
        columns = ["content", "label"] if self._holds_out_labels(data, data_settings) else ["content"]
        for column in columns:
            only_held_out = _is_among(keys, self.held_out, [column]) & ~_is_among(keys, self.trained_on, [column])
            is_held_out |= _is_present(keys[column]) & only_held_out
        return is_held_out & (np.arange(len(data)) < own_count)

    def refuse_seen(self, data: Dataset, held_out: np.ndarray, data_settings: DataSettings, holds_paths: bool) -> None:
        """Refuse a run that was trained on rows that are held out here. It would pass on what it knows of them.

        Args:
            data: The rows to mine.
            held_out: A mask of those that the table holds out.
            data_settings: They say whether whole labels are held out.
            holds_paths: Whether the queries are files. Their bytes then identify a row, whatever its id.

        Raises:
            InputError: Naming the first such row.
        """
        keys = _keys(data)
        is_scored = held_out & (data.manifest.column("role") != "gallery")
        comparisons = [["content"] if holds_paths else ["id", "content"]]
        if self._holds_out_labels(data, data_settings):
            comparisons.append(["label"])
        for columns in comparisons:
            was_trained_on = _is_present(keys[columns[-1]]) & _is_among(keys, self.trained_on, columns)
            seen = np.flatnonzero(is_scored & was_trained_on)
            if len(seen):
                what = f"the label {keys['label'].iloc[seen[0]]!r} of this row" if columns == ["label"] else "this row"
                raise data.manifest.error(
                    seen[0],
                    f"{self.name} was trained on {what}, which is held out here ({len(seen):,} such rows). "
                    "Mine with a model that has seen training rows only.",
                )

    def _holds_out_labels(self, data: Dataset, data_settings: DataSettings) -> bool:
        return splits.held_out_unit(data.manifest, data_settings) == "label" and "label" in self.trained_on


def _keys(data: Dataset) -> pd.DataFrame:
    return data.manifest.table.filter(["id", "label"]).assign(content=data.queries.content)


def _is_present(cells: pd.Series) -> np.ndarray:
    return ((cells != "") & (cells != ABSENT)).to_numpy()


def _is_among(rows: pd.DataFrame, others: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """Return which rows equal one of the `others` in all these columns."""
    if others.empty:
        return np.zeros(len(rows), bool)
    return np.array(pd.MultiIndex.from_frame(rows[columns]).isin(pd.MultiIndex.from_frame(others[columns])))
