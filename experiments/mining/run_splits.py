"""What a run was trained on and what it held out, so that mining with it leaks neither way."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import ABSENT


@dataclass(frozen=True)
class RunSplits:
    """Each table has an id, a hash of the query as `content`, and perhaps a label."""

    name: str
    trained_on: pd.DataFrame
    held_out: pd.DataFrame

    def holds_out(self, data: Dataset, own: int, settings: DataSettings) -> np.ndarray:
        """Which of the first `own` rows are the run's held-out ones, or share a query or a label with those alone."""
        rows = _keys(data)
        found = _among(rows, self.held_out, ["id", "content"])
        for name in ["content", *self._label(data, settings)]:
            found |= _known(rows[name]) & _among(rows, self.held_out, [name]) & ~_among(rows, self.trained_on, [name])
        return found & (np.arange(len(data)) < own)

    def refuse_seen(self, data: Dataset, held_out: np.ndarray, settings: DataSettings, files: bool) -> None:
        """A model that was trained on held-out rows would pass on what it knows of them."""
        rows, scored = _keys(data), held_out & (data.manifest.column("role") != "gallery")
        for names in [["content"] if files else ["id", "content"], *([name] for name in self._label(data, settings))]:
            if len(seen := np.flatnonzero(scored & _known(rows[names[-1]]) & _among(rows, self.trained_on, names))):
                what = f"the label {rows['label'].iloc[seen[0]]!r} of this row" if names == ["label"] else "this row"
                raise data.manifest.error(
                    seen[0],
                    f"{self.name} was trained on {what}, which is held out here ({len(seen):,} such rows). "
                    "Mine with a model that has seen training rows only.",
                )

    def _label(self, data: Dataset, settings: DataSettings) -> list[str]:
        return ["label"] * (splits.held_out_unit(data.manifest, settings) == "label" and "label" in self.trained_on)


def _keys(data: Dataset) -> pd.DataFrame:
    return data.manifest.table.filter(["id", "label"]).assign(content=data.queries.content)


def _known(cells: pd.Series) -> np.ndarray:
    return ((cells != "") & (cells != ABSENT)).to_numpy()


def _among(rows: pd.DataFrame, others: pd.DataFrame, names: list[str]) -> np.ndarray:
    if others.empty:
        return np.zeros(len(rows), bool)
    return np.array(pd.MultiIndex.from_frame(rows[names]).isin(pd.MultiIndex.from_frame(others[names])))
