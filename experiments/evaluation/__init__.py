"""Evaluators turn held-out embeddings into metrics, overall and by slice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data.dataset import Dataset
from hardneg.miners import Embeddings

Embed = Callable[[Dataset], Embeddings]
Metrics = dict[str, float]


@dataclass(frozen=True)
class Scores:
    """A value of each metric for each scored query. `rows` says whose they are."""

    rows: np.ndarray
    values: dict[str, np.ndarray]

    def mean(self, keep: Any = slice(None)) -> Metrics:
        return {name: float(values[keep].mean()) for name, values in self.values.items()}

    def by_slice(self, data: Dataset, columns: list[str]) -> dict[str, dict[str, Metrics]]:
        """For each column, each value's metrics and its number of queries."""
        slices = {}
        for column in columns:
            groups = pd.Series(self.rows).groupby(data.manifest.column(column)[self.rows]).indices
            slices[column] = {str(key): {"queries": len(at)} | self.mean(at) for key, at in groups.items()}
        return slices


class Evaluator:
    """Has a match rule of its own, which no training setting changes."""

    primary = "recall_at_1"  # on validation data, the highest picks the best weights

    def check(self, data: Dataset, split: str) -> None:
        """Refuse, before training, a split that cannot be scored."""

    def score(self, data: Dataset, embed: Embed) -> Scores:
        raise NotImplementedError(f"{type(self).__name__} must define score().")


def measure(evaluator: Evaluator, data: Dataset, slices: list[str], embed: Embed) -> dict[str, Any]:
    """The metrics of each held-out split, how many queries they cover, and the same by slice."""
    result: dict[str, Any] = {"queries": {}, "slices": {}}
    for name in ("val", "test"):
        if len(split := data.split(name)):
            scores = evaluator.score(split, embed)
            scored, asked = (
                len(np.unique(scores.rows)),
                int((split.manifest.column("role") != "gallery").sum()),
            )
            result[name] = scores.mean()
            result["queries"][name] = {"scored": scored, "without_a_match": asked - scored}
            result["slices"][name] = scores.by_slice(split, slices)
    return result
