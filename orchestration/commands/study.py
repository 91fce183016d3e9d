"""Directs the trials of a sweep or a comparison: the ledger, MLflow, and what is printed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.config.request import Overrides
from hardneg.experiments.data.verdicts import how_many_apply
from hardneg.experiments.io.json_files import to_json
from hardneg.experiments.report import label
from hardneg.experiments.runs import checkpoints, folder
from hardneg.experiments.runs.state import EpochRecord, metrics_of
from hardneg.experiments.studies import halving
from hardneg.experiments.studies.ranking import described
from hardneg.experiments.studies.state import RESULT_FORMAT, StudyState, Trial
from hardneg.experiments.training.data import TrainingData
from hardneg.experiments.training.job import TrainingJob
from hardneg.experiments.training.routines import Routine
from hardneg.orchestration.commands.output import resumable
from hardneg.orchestration.display import Display
from hardneg.orchestration.ray.start import start_ray
from hardneg.orchestration.tracking.store import TrackingStore
from hardneg.orchestration.tracking.tracker import TrackedRun, Tracker

Launch = Callable[["TrialDirector", Routine], None]


@dataclass
class Study:
    """`base` is the job that every trial varies. All trials share its splits, whatever their radii."""

    base: TrainingJob
    ledger: StudyState
    recipe_of: Callable[[Overrides], Recipe]
    display: Display
    _prepared: dict[str, TrainingData] = field(default_factory=dict)

    def job(self, recipe: Recipe) -> TrainingJob:
        """The data is read again only for other `inputs`."""
        self._prepared.setdefault(_inputs_key(self.base.recipe), self.base.data)
        if (inputs := _inputs_key(recipe)) not in self._prepared:
            same_data = recipe.model_copy(update={"data": self.base.recipe.data})
            data = TrainingData.load(same_data, self.base.run, self.display.progress)
            self._prepared[inputs] = data.with_splits(self.base.data.dataset.manifest.column("split"))
        return TrainingJob(recipe, self.base.run, self._prepared[inputs])

    @contextmanager
    def session(self, asked: int, store: TrackingStore) -> Iterator[StudySession]:
        """Ray, the folder's lock and the parent run."""
        storage = self.ledger.storage
        with resumable(storage), ExitStack() as held:
            recipe = self.base.recipe
            allocation = held.enter_context(start_ray(asked, recipe.hardware, recipe.batch_size, self.display))
            from hardneg.orchestration.ray.tune import run_trials  # it imports Ray, which must be started first

            allocation, at_once = allocation.for_trials(recipe.hardware)
            self.display.status("opening MLflow")
            tracker = Tracker(store, storage, self.display.say)
            held.enter_context(storage.locked())
            self.ledger.save()
            held.enter_context(tracker.sending())
            name = str(storage).rpartition("/")[2]
            parent = held.enter_context(tracker.open(self.ledger.id, name, self.ledger.definition, storage).running())
            self.display.say(f"Into {storage}: {at_once} at a time, each on {allocation.workers}")
            if self.base.data.verdicts is not None:
                self.display.say(
                    how_many_apply(self.base.data.verdicts, self.base.data.dataset.split("train").manifest)
                )
            self.display.status("starting the trials")
            yield StudySession(
                self, tracker, parent, partial(run_trials, allocation=allocation, at_once=at_once, storage=storage)
            )


def _inputs_key(recipe: Recipe) -> str:
    """Equal for recipes that read their items alike. An encoder may bring its own preprocessing."""
    return repr([recipe.inputs, getattr(recipe.build("inputs"), "published", None)])


@dataclass(frozen=True)
class StudySession:
    study: Study
    tracker: Tracker
    parent: TrackedRun
    launch: Launch

    def run(self, trials: Iterator[Trial], routine: Routine, halve: bool = False, announce: bool = True) -> None:
        if first := next(trials, None):
            batch = TrialDirector(self, chain([first], trials), halve, announce)
            try:
                self.launch(batch, routine)
            finally:
                for _, _, tracked, _ in batch.running.values():
                    tracked.end("KILLED")

    def finish(self, result: dict[str, Any], files: dict[str, bytes]) -> dict[str, Any]:
        storage, result = self.study.ledger.storage, {"format": RESULT_FORMAT} | result
        for name, content in files.items():
            storage.write(name, content)
        self.parent.log_files(list(files), result)
        storage.write(folder.RESULT, to_json(result))  # last, since it marks the study as finished
        return result


class TrialDirector:
    """The `Director` of one pass over some trials."""

    def __init__(self, session: StudySession, trials: Iterator[Trial], halve: bool, announce: bool) -> None:
        self.session, self.trials, self.halve, self.announce = session, trials, halve, announce
        self.ledger, self.display = session.study.ledger, session.study.display
        self.running: dict[int, tuple[Trial, TrainingJob, TrackedRun, list[EpochRecord]]] = {}

    def next(self) -> tuple[int, TrainingJob] | None:
        trial, study = next(self.trials, None), self.session.study
        if trial is None:
            self.ledger.save()
            return None
        job = replace(study.job(study.recipe_of(trial.settings)), run=self.ledger.run_of(trial))
        self.ledger.save()
        trial.epochs, trial.scores, trial.seconds = job.recipe.epochs, [], 0.0  # its checkpoint refills them, below
        if not job.run.resumable:
            job.start_run()
        job.run.write_recipe(job.recipe)
        tracked = self.session.tracker.open_run(
            job, f"{trial.number:03d} {described(trial.settings)}"[:200], self.session.parent
        )
        self.running[trial.number] = trial, job, tracked, []
        for record in state.history if (state := checkpoints.state_of(job.run, self.display.say)) else ():
            self._note(trial.number, record)
        return trial.number, job

    def on_epoch(self, number: int, record: EpochRecord) -> None:
        self._note(number, record)
        trial, job, *_ = self.running[number]
        if self.halve and halving.should_stop(trial, job.recipe.build("planner"), self.ledger.trials):
            job.run.storage.write(folder.STOP, b"")
        self.display.progress(f"trial {number}, epoch", record["epoch"], trial.epochs)

    def on_end(self, number: int, error: str) -> None:
        trial, job, tracked, history = self.running.pop(number)
        status: Any = "failed" if error else "done" if len(history) == trial.epochs else "stopped"
        if job.run.finished:
            tracked.log_result(job.run.result())
        elif not error:
            best = history[history[-1]["best_epoch"] - 1]
            tracked.log_best(best["epoch"], metrics_of(best, "val"), {})
        tracked.end("FAILED" if error else "FINISHED", status=status, error=error)
        trial.status, trial.error = status, error.strip().rpartition("\n")[2]
        self.ledger.save()
        outcome = f"failed: {trial.error}" if error else f"val {label(self.ledger.metric)} {trial.score:.3f}"
        stopped = f", stopped after epoch {len(history)}" * (status == "stopped")
        if self.announce:
            self.display.say(
                f"trial {number:>2}  {described(trial.settings)}  {outcome}{stopped}  {trial.seconds:.0f} s"
            )

    def _note(self, number: int, record: EpochRecord) -> None:
        trial, _, tracked, history = self.running[number]
        self.ledger.metric, score = next(iter(metrics_of(record, "val").items()))
        history.append(record)
        trial.scores.append(score)
        trial.seconds += sum(metrics_of(record, "seconds").values())
        tracked.log_epochs(record)
