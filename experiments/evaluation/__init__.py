"""Evaluators turn held-out embeddings into metrics, overall and by slice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Inputs, Preview
from hardneg.miners import Embeddings

Embed = Callable[[Dataset], Embeddings]
Metrics = dict[str, float]
Figure = tuple[str, Preview]  # a caption and a picture


@dataclass(frozen=True)
class Scores:
    """A value of each metric for each scored query. `rows` says whose they are, within the split.

    On validation data, the highest value of the first metric picks the best weights. With `groups`, a mean is
    the unweighted mean of the groups' means.
    """

    rows: np.ndarray
    values: dict[str, np.ndarray]
    groups: np.ndarray | None = None

    def mean(self, keep: Any = slice(None)) -> Metrics:
        weights = None if self.groups is None else 1 / np.bincount(self.groups[keep])[self.groups[keep]]
        return {name: float(np.average(values[keep], weights=weights)) for name, values in self.values.items()}

    def by_slice(self, rows: Dataset, columns: list[str]) -> dict[str, dict[str, Metrics]]:
        """For each column, each value's metrics and its number of queries."""
        slices = {}
        for column in columns:
            groups = pd.Series(self.rows).groupby(rows.manifest.column(column)[self.rows]).indices
            slices[column] = {
                str(key): {"queries": len(np.unique(self.rows[at]))} | self.mean(at) for key, at in groups.items()
            }
        return slices


class Evaluator:
    """Has a match rule of its own, which no training setting and no verdict changes. `data` holds every split."""

    takes_maps = False  # whether a query's embedding is an [H, W, D] map

    def check(self, data: Dataset, split: str) -> None:
        """Refuse, before training, a split that cannot be scored."""

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        raise NotImplementedError(f"{type(self).__name__} must define score().")

    def gallery_size(self, data: Dataset, split: str) -> int | None:
        """How many items a query of this split is ranked among, or None if nothing is ranked."""
        return None

    def illustrate(self, rows: Dataset, inputs: Inputs, embed: Embed) -> list[Figure]:
        """Pictures of the test rows, for the report."""
        return []


def gallery_sizes(evaluator: Evaluator, data: Dataset) -> dict[str, int]:
    """The size of each held-out split's gallery. A score among few items says little."""
    sizes = {split: evaluator.gallery_size(data, split) for split in ("val", "test") if len(data.split(split))}
    return {split: size for split, size in sizes.items() if size is not None}


def measure(
    evaluator: Evaluator, data: Dataset, slices: list[str], embed: Embed, splits: Sequence[str] = ("val", "test")
) -> dict[str, Any]:
    """The metrics of each held-out split, how many queries they cover, and the same by slice."""
    result: dict[str, Any] = {"queries": {}, "slices": {}}
    for split in splits:
        if len(rows := data.split(split)):
            scores = evaluator.score(data, split, embed)
            scored, asked = len(np.unique(scores.rows)), int((rows.manifest.column("role") != "gallery").sum())
            result[split] = scores.mean()
            result["queries"][split] = {"scored": scored, "without_a_match": asked - scored}
            result["slices"][split] = scores.by_slice(rows, slices)
    return result
