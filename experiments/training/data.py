"""A run's data: its rows with their splits, and the verdicts on them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from hardneg.experiments.config.recipe import DataSettings, Recipe
from hardneg.experiments.data import splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.seen import SEEN, mark_seen
from hardneg.experiments.data.verdicts import by_row, read_verdicts
from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.runs.folder import Run
from hardneg.miners import InputError, Relation, Relations


@dataclass(frozen=True)
class TrainingData:
    """The data that a run, or every trial of a sweep, trains and is scored on.

    Attributes:
        dataset: All rows, with a `split` column.
        digest: A hash of the data, which a resume must match.
        slices: The columns by which metrics are broken down.
        verdicts: The settled verdicts, if there are any.
    """

    dataset: Dataset
    digest: str
    slices: list[str]
    verdicts: pd.DataFrame | None

    @classmethod
    def load(cls, recipe: Recipe, run: Run, progress: Progress = quiet) -> TrainingData:
        """Read and check the recipe's data. If `run` has begun, the splits and verdicts are its own.

        Raises:
            InputError: If the data is bad, or is not what the run began with.
        """
        inputs = recipe.build("inputs")
        dataset = Dataset.load(recipe.data, inputs, progress)
        digest = dataset.digest(inputs)
        if not run.resumable:
            contents = dataset.queries.content, dataset.views[-1].content
            together = splits.copies_to_keep_together(recipe.data, *contents, inputs.files)
            split = splits.with_splits(dataset.manifest, recipe.data, together).column("split")
            verdicts = read_verdicts(Path(recipe.data.verdicts), dataset) if recipe.data.verdicts else None
        elif digest == run.record["data_hash"]:
            split = run.splits()["split"].to_numpy(object)
            verdicts = run.verdicts()
        else:
            raise InputError(
                f"{run} was trained on other data: {dataset.manifest.source} or its files have changed "
                f"(hash {digest}, was {run.record['data_hash']}). Choose another --out."
            )
        return cls(dataset, digest, dataset.slices(recipe.data.slices), verdicts).with_splits(split)

    def with_splits(self, split: np.ndarray) -> TrainingData:
        """Return this data with the given split for each row."""
        trained_on = self.dataset.queries.content[split == "train"]
        dataset, seen = mark_seen(self.dataset.with_columns(split=split), trained_on)
        slices = [name for name in self.slices if name != SEEN] + seen
        return replace(self, dataset=dataset, slices=slices)

    def relations(self, settings: DataSettings) -> Relations:
        """Return the relations among the training rows, which are all that a planner or an objective ever sees."""
        train = self.dataset.split("train")
        return train.relations(
            positive_within=settings.positive_within,
            negative_beyond=settings.negative_beyond,
            verdicts=None if self.verdicts is None else by_row(self.verdicts, train.manifest),
            otherwise=Relation[settings.otherwise.upper()],
        )

    def counts(self) -> dict[str, int]:
        """Return the number of rows in each split."""
        found = self.dataset.manifest.table["split"].value_counts()
        return {name: int(found[name]) for name in ("train", "val", "test", splits.UNUSED) if name in found}
