"""What a study has done so far. A study is a sweep or a comparison, and each of its runs is a trial.

The state is stored as JSON, so that a resume unpickles nothing.
"""

from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from typing import Any, Literal
from uuid import uuid4

from hardneg.experiments import migrations
from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.config.request import FREE_ON_RESUME, Overrides
from hardneg.experiments.data.verdicts import as_list
from hardneg.experiments.data.views import Progress
from hardneg.experiments.io.json_files import read_json, to_json
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.runs.folder import REPORT, RESULT, Run
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners import InputError

FORMAT = 2  # of study.json
RESULT_FORMAT = 1  # of the result.json beside it
HASH_DIGITS = 16

# What a study's folder holds, besides its report and its result.
STATE_FILE = "study.json"
TRIALS_FOLDER = "trials"
BEST_RECIPE_FILE = "best.yaml"
TRIALS_TABLE_FILE = "trials.csv"

TrialStatus = Literal["unfinished", "done", "stopped", "failed"]


@dataclass
class Trial:
    """One run of a study.

    Attributes:
        number: Its place in the study, counted from 1.
        settings: What sets it apart: a point of a sweep's space, or a comparison's variant and seed.
        status: `done` if it trained all its epochs, and `stopped` if early stopping ended it.
        scores: The validation score after each finished epoch.
        epochs: How many epochs its recipe asks for.
        seconds: How long its finished epochs took.
        error: The last line of its error, if it failed.
    """

    number: int
    settings: Overrides
    status: TrialStatus = "unfinished"
    scores: list[float] = field(default_factory=list)
    epochs: int = 0
    seconds: float = 0.0
    error: str = ""

    @property
    def score(self) -> float:
        """The best validation score so far. At least one epoch must have finished."""
        return max(self.scores)


@dataclass
class StudyState:
    """The content of a study's `study.json`.

    Attributes:
        storage: The study's folder.
        definition: The settings and data hashes, by dotted key, that a resume must repeat.
        id: Identifies the study's parent run in MLflow.
        metric: The name of the validation metric that scores the trials. Empty until an epoch has finished.
        trials: Every trial so far, in the order of their numbers.
        impossible: The points of a sweep that give no valid recipe, each as its `settings` and the `reason`.
        format: The format that the study was started in.
    """

    storage: Storage
    definition: dict[str, Any]
    id: str = field(default_factory=lambda: uuid4().hex)
    metric: str = ""
    trials: list[Trial] = field(default_factory=list)
    impossible: list[dict[str, Any]] = field(default_factory=list)
    format: int = FORMAT

    @staticmethod
    def stored_format(storage: Storage) -> int | None:
        """Return the format of the study in this folder, or None if the folder holds no study."""
        if STATE_FILE not in storage.names():
            return None
        return read_json(storage, STATE_FILE, FORMAT)["format"]

    @staticmethod
    def base_job(storage: Storage, recipe: Recipe, progress: Progress) -> TrainingJob:
        """Load the data, and return the job that every trial varies.

        Once a study has begun, its splits are those of its first trial.

        Args:
            storage: The study's folder.
            recipe: The settings that the trials have in common.
            progress: Is told how far the loading is.
        """
        job = TrainingJob.prepare(recipe, Run(storage.inside(TRIALS_FOLDER)), progress)
        first_run = _trial_run(storage, 1)
        if first_run.resumable and first_run.record["data_hash"] == job.data.digest:
            splits = first_run.splits()["split"].to_numpy(object)
            return replace(job, data=job.data.with_splits(splits))
        return job

    @classmethod
    def open(cls, storage: Storage, job: TrainingJob, definition: dict[str, Any]) -> StudyState:
        """Return the state that the folder holds, or else a new one. Nothing is written.

        Args:
            storage: The study's folder.
            job: The job that every trial varies.
            definition: The study's own settings, by dotted key. The job's recipe and data hashes are added to them.

        Raises:
            InputError: If the folder holds another study, or other files that the study would overwrite.
        """
        definition = _full_definition(definition, job)
        names = storage.names()
        if STATE_FILE not in names:
            taken = {TRIALS_FOLDER, BEST_RECIPE_FILE, TRIALS_TABLE_FILE, REPORT, RESULT} & set(names)
            if taken:
                raise InputError(f"{storage} already holds {', '.join(sorted(taken))}. Choose another --out.")
            return cls(storage, definition)

        stored = read_json(storage, STATE_FILE, FORMAT)
        _check_same_definition(storage, stored, definition)
        return cls(
            storage=storage,
            definition=definition,
            id=stored["id"],
            metric=stored["metric"],
            trials=[Trial(**trial) for trial in stored["trials"]],
            impossible=stored["impossible"],
            format=stored["format"],
        )

    @property
    def finished(self) -> bool:
        """Whether the study has written its result."""
        return RESULT in self.storage.names()

    def result(self) -> dict[str, Any]:
        """Return the content of a finished study's `result.json`."""
        return read_json(self.storage, RESULT, RESULT_FORMAT)

    def add(self, settings: Overrides) -> Trial:
        """Append an unfinished trial with these settings, and return it. Nothing is written."""
        trial = Trial(len(self.trials) + 1, settings)
        self.trials.append(trial)
        return trial

    def with_status(self, *statuses: TrialStatus) -> list[Trial]:
        """Return the trials that have any of these statuses, in the order of their numbers."""
        return [trial for trial in self.trials if trial.status in statuses]

    def run_of(self, trial: Trial) -> Run:
        """Return a trial's run folder, which need not exist yet."""
        return _trial_run(self.storage, trial.number)

    def save(self) -> None:
        """Write `study.json`."""
        content = {
            "format": self.format,
            "definition": self.definition,
            "id": self.id,
            "metric": self.metric,
            "trials": [asdict(trial) for trial in self.trials],
            "impossible": self.impossible,
        }
        self.storage.write(STATE_FILE, to_json(content))


def _trial_run(storage: Storage, number: int) -> Run:
    return Run(storage.inside(f"{TRIALS_FOLDER}/{number:03d}"))


def _full_definition(own_settings: dict[str, Any], job: TrainingJob) -> dict[str, Any]:
    """Return a study's own settings, followed by the recipe's fixed keys and the hashes of the data."""
    definition = dict(own_settings)
    for key, value in job.recipe.flat().items():
        is_swept = f"space.{key}" in own_settings
        if not is_swept and not key.startswith(FREE_ON_RESUME):
            definition[key] = value
    definition["data.hash"] = job.data.digest
    if job.data.verdicts is not None:
        verdicts = to_json(as_list(job.data.verdicts))
        definition["data.verdicts.hash"] = sha256(verdicts).hexdigest()[:HASH_DIGITS]
    return definition


def _check_same_definition(storage: Storage, stored: dict[str, Any], definition: dict[str, Any]) -> None:
    """Raise an `InputError` unless the `stored` content of study.json was started with this definition."""
    stored_format = stored["format"]
    stored_definition = migrations.study_definition(stored["definition"], stored_format)
    for key, value in definition.items():
        before = stored_definition.get(key, migrations.value_in_study(key, value, stored_format))
        if before != value:
            raise InputError(
                f"{storage} was started with {key}={before}, but this has {key}={value}. "
                "Choose another --out, or repeat the first command."
            )
    for key in stored_definition:
        if key not in definition:
            raise InputError(f"{storage} was started with {key}, which this lacks. Choose another --out.")
