"""A training job: a recipe and its data, checked as far as they can be before training."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from hardneg.experiments.data import splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.verdicts import as_list, by_row, read_verdicts
from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.evaluation import gallery_sizes
from hardneg.experiments.recipe import Recipe
from hardneg.experiments.runs import VERDICTS, Run
from hardneg.experiments.training.model import Model
from hardneg.miners import Epoch, InputError, Metric, Planner, Relation

SEEN = "seen_in_training"  # a slice: whether a held-out query repeats a training query


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    run: Run
    data: Dataset
    digest: str
    slices: list[str]
    verdicts: pd.DataFrame | None
    # A sweep's trial may be stopped early, and never sees test data. A comparison's scores it at each best epoch.
    purpose: Literal["train", "sweep", "compare"] = "train"

    @classmethod
    def prepare(cls, recipe: Recipe, run: Run, progress: Progress = quiet) -> Job:
        """Load the data, and refuse whatever would stop the run later. Nothing is written."""
        inputs = recipe.build("inputs")
        data = Dataset.load(recipe.data, inputs, progress)
        digest, slices = data.digest(inputs), data.slices(recipe.data.slices)
        if not run.resumable:
            contents = data.queries.content, data.views[-1].content
            alike = splits.copies_to_keep_together(recipe.data, *contents, inputs.files)
            split = splits.with_splits(data.manifest, recipe.data, alike).column("split")
            path = recipe.data.verdicts
            verdicts = read_verdicts(Path(path), data) if path else None
        elif digest == run.record["data_hash"]:
            split, verdicts = run.splits()["split"].to_numpy(object), run.verdicts()
        else:
            raise InputError(
                f"{run} was trained on other data: {data.manifest.source} or its files have changed "
                f"(hash {digest}, was {run.record['data_hash']}). Choose another --out."
            )
        return cls(recipe, run, data, digest, slices, verdicts).with_splits(split)

    def with_splits(self, split: np.ndarray) -> Job:
        """This job with the given split for each row."""
        data, seen = mark_seen(self.data.with_columns(split=split), self.data.queries.content[split == "train"])
        return replace(self, data=data, slices=[name for name in self.slices if name != SEEN] + seen)

    def refuse_other_verdicts(self) -> None:
        """Raise `InputError` if the recipe names other verdicts than those that its run began with."""
        path = self.recipe.data.verdicts
        if path and not Path(path).exists() and path == self.run.recipe().data.verdicts:
            return
        if as_list(read_verdicts(Path(path), self.data) if path else None) != as_list(self.verdicts):
            own = "none" if self.verdicts is None else f"{self.run}/{VERDICTS}"
            raise InputError(
                f"{self.run} began with other verdicts than data.verdicts={path or 'none'} holds. To train with "
                f"these, choose another --out. To go on with its own, add data.verdicts={own}"
            )

    def check(self) -> None:
        """Try the evaluator, the planner and the model on this data."""
        train = self.data.split("train")
        for view in train.views:
            train.manifest.refuse(~view.present, f"a training row needs a {view.side}.")
        evaluator = self.recipe.build("evaluator")
        for split in ("val", "test"):
            evaluator.check(self.data, split)
        self.check_settings()
        Model(self.recipe).try_on(train)

    def check_settings(self) -> None:
        """The quick part of `check`."""
        if self.data.references is None and not self.recipe.shared_encoder:
            raise InputError("The manifest has no reference column, so set shared_encoder=true.")
        if self.data.references is None and self.recipe.batch_size < 4:
            raise InputError("With one view, a batch holds pairs, so batch_size must be at least 4.")
        settings = self.recipe.data
        if self.data.manifest.places is None and (settings.positive_within or settings.negative_beyond):
            raise InputError(f"The recipe sets a radius, but {self.data.manifest.source} has no positions.")
        self.recipe.build("planner").check(self.first_epoch())

    def first_epoch(self) -> Epoch:
        """Its relations are among the training rows, which are all that a planner or an objective ever sees."""
        settings, train = self.recipe.data, self.data.split("train")
        relations = train.relations(
            positive_within=settings.positive_within,
            negative_beyond=settings.negative_beyond,
            verdicts=None if self.verdicts is None else by_row(self.verdicts, train.manifest),
            otherwise=Relation[settings.otherwise.upper()],
        )
        return Epoch(1, self.recipe.batch_size, relations, self.recipe.seed, self.recipe.epochs)

    def table_arguments(self) -> tuple[Planner, Epoch, Metric]:
        return self.recipe.build("planner"), self.first_epoch(), self.recipe.build("objective").metric

    def galleries(self) -> dict[str, int]:
        """The size of each held-out split's gallery."""
        return gallery_sizes(self.recipe.build("evaluator"), self.data)

    def counts(self) -> dict[str, int]:
        found = self.data.manifest.table["split"].value_counts()
        return {name: int(found[name]) for name in ("train", "val", "test", splits.UNUSED) if name in found}


def mark_seen(data: Dataset, trained_on: np.ndarray) -> tuple[Dataset, list[str]]:
    """The data with the `SEEN` column, and that slice if it sets any held-out rows apart."""
    seen = np.isin(data.queries.content, trained_on) & np.isin(data.manifest.column("split"), ["val", "test"])
    return data.with_columns(**{SEEN: np.where(seen, "yes", "no")}), [SEEN] if seen.any() else []
