"""A training job: a recipe and its data, checked as far as they can be before training."""

from dataclasses import dataclass

import numpy as np

from hardneg.experiments.data import splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.recipe import Recipe
from hardneg.experiments.runs import Run
from hardneg.experiments.training.model import Model
from hardneg.miners import Epoch, InputError, Relations

SEEN = "seen_in_training"  # a slice: whether a held-out query repeats a training query


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    run: Run
    data: Dataset
    digest: str
    slices: list[str]

    @classmethod
    def prepare(cls, recipe: Recipe, run: Run, progress: Progress = quiet) -> "Job":
        """Load the data, and refuse whatever would stop the run later. Nothing is written."""
        inputs = recipe.build("inputs")
        data = Dataset.load(recipe.data, inputs, progress)
        digest, slices = data.digest(inputs), data.slices(recipe.data.slices)
        if not run.resumable:
            alike = data.views[-1 if inputs.files else 0].content
            split = splits.with_splits(data.manifest, recipe.data, alike).column("split")
        elif digest == run.record["data_hash"]:
            split = run.splits()["split"].to_numpy(object)
        else:
            raise InputError(
                f"{run} was trained on other data: {data.manifest.source} or its files have changed "
                f"(hash {digest}, was {run.record['data_hash']}). Choose another --out."
            )
        data, seen = mark_seen(data.with_columns(split=split), data.queries.content[split == "train"])
        return cls(recipe, run, data, digest, slices + seen)

    def check(self) -> None:
        """Try the evaluator, the planner and the model on this data."""
        train = self.data.split("train")
        for view in train.views:
            train.manifest.refuse(~view.present, f"a training row needs a {view.side}.")
        for split in ("val", "test"):
            self.recipe.build("evaluator").check(self.data.split(split), split)
        if self.data.references is None and not self.recipe.shared_encoder:
            raise InputError("The manifest has no reference column, so set shared_encoder=true.")
        if self.data.references is None and self.recipe.batch_size < 4:
            raise InputError("With one view, a batch holds pairs, so batch_size must be at least 4.")
        settings = self.recipe.data
        if self.data.manifest.places is None and (settings.positive_within or settings.negative_beyond):
            raise InputError(f"The recipe sets a radius, but {self.data.manifest.source} has no positions.")
        epoch = Epoch(1, self.recipe.batch_size, self.relations(), self.recipe.seed)
        self.recipe.build("planner").check(epoch)
        Model(self.recipe).try_on(train)

    def relations(self) -> Relations:
        """Among the training rows, which are all that a planner or an objective ever sees."""
        settings = self.recipe.data
        return self.data.split("train").relations(
            positive_within=settings.positive_within, negative_beyond=settings.negative_beyond
        )

    def counts(self) -> dict[str, int]:
        found = self.data.manifest.table["split"].value_counts()
        return {name: int(found[name]) for name in ("train", "val", "test", splits.UNUSED) if name in found}


def mark_seen(data: Dataset, trained_on: np.ndarray) -> tuple[Dataset, list[str]]:
    """The data with the `SEEN` column, and that slice if it sets any held-out rows apart."""
    seen = np.isin(data.queries.content, trained_on) & np.isin(data.manifest.column("split"), ["val", "test"])
    return data.with_columns(**{SEEN: np.where(seen, "yes", "no")}), [SEEN] if seen.any() else []
