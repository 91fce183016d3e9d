"""What a sweep or a comparison has done so far. It is JSON, so a resume unpickles nothing."""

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
LEDGER, TRIALS, BEST, TABLE = "study.json", "trials", "best.yaml", "trials.csv"


@dataclass
class Trial:
    """`scores` holds the validation score after each epoch."""

    number: int
    settings: Overrides
    status: Literal["unfinished", "done", "stopped", "failed"] = "unfinished"
    scores: list[float] = field(default_factory=list)
    epochs: int = 0
    seconds: float = 0.0
    error: str = ""

    @property
    def score(self) -> float:
        return max(self.scores)


@dataclass
class StudyState:
    storage: Storage
    definition: dict[str, Any]
    id: str = field(default_factory=lambda: uuid4().hex)
    metric: str = ""
    trials: list[Trial] = field(default_factory=list)
    impossible: list[dict[str, Any]] = field(default_factory=list)
    format: int = FORMAT

    @staticmethod
    def stored_format(storage: Storage) -> int | None:
        """The format of the study in this folder, if there is one."""
        return read_json(storage, LEDGER, FORMAT)["format"] if LEDGER in storage.names() else None

    @staticmethod
    def base_job(storage: Storage, recipe: Recipe, progress: Progress) -> TrainingJob:
        """The job that every trial varies. Once a study has begun, its splits are those of its first trial."""
        job = TrainingJob.prepare(recipe, Run(storage.inside(TRIALS)), progress)
        first = Run(storage.inside(f"{TRIALS}/001"))
        if first.resumable and first.record["data_hash"] == job.data.digest:
            return replace(job, data=job.data.with_splits(first.splits()["split"].to_numpy(object)))
        return job

    @classmethod
    def open(cls, storage: Storage, job: TrainingJob, definition: dict[str, Any]) -> StudyState:
        """The folder's ledger if it is of the same study, or a new one that is not yet written."""
        recipe = {key: value for key, value in job.recipe.flat().items() if not key.startswith(FREE_ON_RESUME)}
        recipe = {key: value for key, value in recipe.items() if f"space.{key}" not in definition}
        definition = definition | recipe | {"data.hash": job.data.digest}
        if job.data.verdicts is not None:
            definition["data.verdicts.hash"] = sha256(to_json(as_list(job.data.verdicts))).hexdigest()[:16]
        if LEDGER not in (names := storage.names()):
            if taken := {TRIALS, BEST, TABLE, REPORT, RESULT} & set(names):
                raise InputError(f"{storage} already holds {', '.join(sorted(taken))}. Choose another --out.")
            return cls(storage, definition)
        stored = read_json(storage, LEDGER, FORMAT)
        stored["definition"] = migrations.study_definition(stored["definition"], stored["format"])
        for key, value in definition.items():
            before = stored["definition"].get(key, migrations.value_in_study(key, value, stored["format"]))
            if before != value:
                raise InputError(
                    f"{storage} was started with {key}={before}, but this has {key}={value}. "
                    "Choose another --out, or repeat the first command."
                )
        if dropped := [key for key in stored["definition"] if key not in definition]:
            raise InputError(f"{storage} was started with {dropped[0]}, which this lacks. Choose another --out.")
        trials = [Trial(**trial) for trial in stored["trials"]]
        return cls(storage, definition, stored["id"], stored["metric"], trials, stored["impossible"], stored["format"])

    @property
    def finished(self) -> bool:
        return RESULT in self.storage.names()

    def result(self) -> dict[str, Any]:
        return read_json(self.storage, RESULT, RESULT_FORMAT)

    def add(self, settings: Overrides) -> Trial:
        self.trials.append(Trial(len(self.trials) + 1, settings))
        return self.trials[-1]

    def run_of(self, trial: Trial) -> Run:
        return Run(self.storage.inside(f"{TRIALS}/{trial.number:03d}"))

    def save(self) -> None:
        content = {"format": self.format} | vars(self) | {"trials": [asdict(trial) for trial in self.trials]}
        del content["storage"]
        self.storage.write(LEDGER, to_json(content))
