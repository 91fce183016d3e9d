"""Evaluators turn the embeddings of held-out rows into metrics, overall and by slice."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Inputs, Preview
from hardneg.miners import Embeddings

HELD_OUT_SPLITS = ("val", "test")
RECALL_CUTOFFS = (1, 5, 10)  # the k of each `recall_at_k`

Embed = Callable[[Dataset], Embeddings]  # embeds rows with the model that is being scored
Metrics = dict[str, float]  # values by the metric's name
Figure = tuple[str, Preview]  # a caption and a picture

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """The value of each metric for each scored query. They are kept apart so that any slice can be averaged.

    Attributes:
        rows: The [N] row numbers of the scored queries, counted within their split. A query that cannot be scored is
            left out, and one that is scored in several groups is repeated.
        values: For each metric's name, an [N] array of numbers or booleans. On validation data, the highest mean of
            the first metric picks the best weights.
        groups: Optionally, an [N] array of group numbers from 0. A mean is then the unweighted mean of the groups'
            means.
    """

    rows: np.ndarray
    values: dict[str, np.ndarray]
    groups: np.ndarray | None = None

    def mean(self, keep: Any = slice(None)) -> Metrics:
        """Return each metric's mean over the entries that the numpy index `keep` selects: by default, all of them."""
        weights = None
        if self.groups is not None:
            groups = self.groups[keep]
            weights = 1 / np.bincount(groups)[groups]
        return {name: float(np.average(values[keep], weights=weights)) for name, values in self.values.items()}

    def by_slice(self, rows: Dataset, columns: list[str]) -> dict[str, dict[str, Metrics]]:
        """Return the metrics of each slice: the queries that have the same value in a column.

        Args:
            rows: The split that was scored.
            columns: The manifest's columns to slice by.

        Returns:
            For each column and each of its values, the number of `queries` and the mean of each metric.
        """
        slices: dict[str, dict[str, Metrics]] = {}
        for column in columns:
            cells = rows.manifest.column(column)[self.rows]
            slices[column] = {}
            for value, entries in pd.Series(self.rows).groupby(cells).indices.items():
                query_count = len(np.unique(self.rows[entries]))
                slices[column][str(value)] = {"queries": query_count} | self.mean(entries)
        return slices


class Evaluator:
    """The base class of evaluators, which score a model on a held-out split.

    An evaluator has its own rule for what counts as a match, which no training setting and no verdict changes.

    To write one, subclass this and define `score`. The other methods are optional. A recipe names the class as
    `evaluator.use=my_module:Closeness`, and its further `evaluator.*` keys are the arguments of the constructor.

    Example:
        This one reports how often a query lies close to its own reference::

            @dataclass(frozen=True)
            class Closeness(Evaluator):
                threshold: float = 0.5

                def score(self, data, split, embed):
                    rows = data.split(split)
                    embeddings = embed(rows)
                    cosines = torch.cosine_similarity(embeddings.queries, embeddings.references).cpu().numpy()
                    return Scores(np.arange(len(rows)), {"close": cosines > self.threshold})

    Attributes:
        takes_maps: Whether a query's embedding is an [H, W, D] map, and not a vector. It must agree with the
            objective's `takes_maps`.
    """

    takes_maps = False

    def check(self, data: Dataset, split: str) -> None:
        """Raise `InputError` if a split cannot be scored. This is called before training, so that no run is wasted.

        Args:
            data: The rows of every split.
            split: `val` or `test`.
        """

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        """Score the queries of one split: `val` after each epoch, and both `val` and `test` at the end.

        Args:
            data: The rows of every split. `data.split(split)` gives those to score, and their
                `manifest.column(name)` gives a column of the table.
            split: `val` or `test`.
            embed: Takes N rows, such as `data.split(split)`, and returns their `Embeddings`: `queries` and
                `references`, which are [N, D] tensors on the model's device, and the `metric` that compares them.
                With one view the two are the same. An empty cell gets zeros. Every worker runs `score`, and they
                share the work of `embed`, so all of them must call it with the same rows in the same order.

        Returns:
            Each query's value of each metric. The first metric picks the best epoch, so higher must be better.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score().")

    def gallery_size(self, data: Dataset, split: str) -> int | None:
        """Return how many items a query of this split is ranked among, or None if nothing is ranked.

        It is printed beside the metrics. The arguments are those of `check`.
        """
        return None

    def illustrate(self, rows: Dataset, inputs: Inputs, embed: Embed) -> list[Figure]:
        """Return captioned pictures for the run's report. By default there are none.

        Args:
            rows: The test rows.
            inputs: Reads their items, as in `rows.queries.items([0], inputs)`.
            embed: As for `score`.
        """
        return []


def recalls(ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Return, under each `recall_at_k`, whether each of the [N] `ranks` is within the first k. Ranks start at 1."""
    return {f"recall_at_{cutoff}": ranks <= cutoff for cutoff in RECALL_CUTOFFS}


def gallery_sizes(evaluator: Evaluator, data: Dataset) -> dict[str, int]:
    """Return the gallery size of each held-out split that has one. A score among few items says little."""
    sizes = {}
    for split in HELD_OUT_SPLITS:
        if not len(data.split(split)):
            continue
        size = evaluator.gallery_size(data, split)
        if size is not None:
            sizes[split] = size
    return sizes


def measure(
    evaluator: Evaluator, data: Dataset, slices: list[str], embed: Embed, splits: Sequence[str] = HELD_OUT_SPLITS
) -> dict[str, Any]:
    """Score held-out splits, and return their metrics as `result.json` holds them.

    Args:
        evaluator: Scores each split.
        data: The rows of every split.
        slices: The columns by which to break the metrics down.
        embed: Embeds rows with the model.
        splits: The splits to score. One that has no rows is left out.

    Returns:
        Each split's metrics under its name. `queries` says for each split how many were `scored` and how many were
        `without_a_match`. `slices` has each split's `Scores.by_slice`.
    """
    result: dict[str, Any] = {"queries": {}, "slices": {}}
    for split in splits:
        rows = data.split(split)
        if not len(rows):
            continue
        logger.info("Scoring %d %s rows with %s.", len(rows), split, type(evaluator).__name__)
        scores = evaluator.score(data, split, embed)
        scored_count = len(np.unique(scores.rows))
        query_count = int((rows.manifest.column("role") != "gallery").sum())
        result[split] = scores.mean()
        result["queries"][split] = {"scored": scored_count, "without_a_match": query_count - scored_count}
        result["slices"][split] = scores.by_slice(rows, slices)
    return result
