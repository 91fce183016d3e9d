"""A training job: what to train, on which data, and where to keep it."""

from dataclasses import dataclass

from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.data.views import Progress, quiet
from hardneg.experiments.evaluation import gallery_sizes
from hardneg.experiments.runs.folder import Run
from hardneg.experiments.training.data import TrainingData
from hardneg.miners import Epoch


@dataclass(frozen=True)
class TrainingJob:
    """All that a worker needs in order to train.

    Attributes:
        recipe: Every setting.
        run: The folder.
        data: The rows, their splits and the verdicts.
    """

    recipe: Recipe
    run: Run
    data: TrainingData

    @classmethod
    def prepare(cls, recipe: Recipe, run: Run, progress: Progress = quiet) -> TrainingJob:
        """Return the job, with its data loaded as by `TrainingData.load`. Nothing is written."""
        return cls(recipe, run, TrainingData.load(recipe, run, progress))

    def first_epoch(self) -> Epoch:
        """Return what a planner is told of the first epoch."""
        recipe = self.recipe
        return Epoch(1, recipe.batch_size, self.data.relations(recipe.data), recipe.seed, recipe.epochs)

    def galleries(self) -> dict[str, int]:
        """Return the size of each held-out split's gallery."""
        return gallery_sizes(self.recipe.build("evaluator"), self.data.dataset)

    def start_run(self) -> None:
        """Claim the folder, and write what a resume is checked against."""
        self.run.start(self.data.dataset, self.data.digest, self.data.verdicts)
