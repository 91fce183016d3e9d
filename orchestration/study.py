"""Directs the trials of a sweep or a comparison: the ledger, MLflow, and what is printed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from hardneg.experiments import runs
from hardneg.experiments.data.verdicts import how_many_apply
from hardneg.experiments.job import Job
from hardneg.experiments.overrides import Layer
from hardneg.experiments.recipe import Recipe
from hardneg.experiments.report import label
from hardneg.experiments.studies import halving
from hardneg.experiments.studies.ledger import RESULT_FORMAT, Ledger, Trial
from hardneg.experiments.studies.ranking import described
from hardneg.experiments.training import checkpoints
from hardneg.experiments.training.runtime import Record, metrics_of
from hardneg.orchestration import cluster
from hardneg.orchestration.display import Display
from hardneg.orchestration.output import resumable
from hardneg.orchestration.tracking import Tracked, Tracker
from hardneg.orchestration.tracking_store import TrackingStore

Launch = Callable[["Batch"], None]


@dataclass
class Study:
    """`base` is the job that every trial varies. All trials share its splits, whatever their radii."""

    base: Job
    ledger: Ledger
    recipe_of: Callable[[Layer], Recipe]
    display: Display
    _prepared: dict[str, Job] = field(default_factory=dict)

    def job(self, recipe: Recipe) -> Job:
        """The data is read again only for other `inputs`."""
        self._prepared.setdefault(_inputs_key(self.base.recipe), self.base)
        if (inputs := _inputs_key(recipe)) not in self._prepared:
            same_data = recipe.model_copy(update={"data": self.base.recipe.data})
            job = Job.prepare(same_data, self.base.run, self.display.progress)
            self._prepared[inputs] = job.with_splits(self.base.data.manifest.column("split"))
        return replace(self._prepared[inputs], recipe=recipe)

    @contextmanager
    def session(self, asked: int, store: TrackingStore) -> Iterator[Session]:
        """Ray, the folder's lock and the parent run."""
        storage = self.ledger.storage
        with resumable(storage), ExitStack() as held:
            self.display.status("starting Ray")
            joined = held.enter_context(cluster.connect())
            from hardneg.orchestration import fitting, ray_tune  # they import Ray, which `connect` must come before

            workers, at_once = fitting.fit_trials(self.base, asked, joined, self.display.say)
            self.display.status("opening MLflow")
            tracker = Tracker(store, storage, self.display.say)
            held.enter_context(storage.locked())
            self.ledger.save()
            held.enter_context(tracker.sending())
            name = str(storage).rpartition("/")[2]
            parent = held.enter_context(tracker.open(self.ledger.id, name, self.ledger.definition, storage).running())
            self.display.say(f"Into {storage}: {at_once} at a time, each on {workers}")
            if self.base.verdicts is not None:
                self.display.say(how_many_apply(self.base.verdicts, self.base.data.split("train").manifest))
            self.display.status("starting the trials")
            yield Session(self, tracker, parent, lambda b: ray_tune.run_trials(b, workers, at_once, joined, storage))


def _inputs_key(recipe: Recipe) -> str:
    """Equal for recipes that read their items alike. An encoder may bring its own preprocessing."""
    return repr([recipe.inputs, getattr(recipe.build("inputs"), "published", None)])


@dataclass(frozen=True)
class Session:
    study: Study
    tracker: Tracker
    parent: Tracked
    launch: Launch

    def run(self, trials: Iterator[Trial], purpose: str, halve: bool = False) -> None:
        if first := next(trials, None):
            batch = Batch(self, chain([first], trials), purpose, halve)
            try:
                self.launch(batch)
            finally:
                for _, _, tracked, _ in batch.running.values():
                    tracked.end("KILLED")

    def finish(self, result: dict[str, Any], files: dict[str, bytes]) -> dict[str, Any]:
        storage, result = self.study.ledger.storage, {"format": RESULT_FORMAT} | result
        for name, content in files.items():
            storage.write(name, content)
        self.parent.log_files(list(files), result)
        storage.write(runs.RESULT, runs.to_json(result))  # last, since it marks the study as finished
        return result


class Batch:
    """The `Director` of one pass over some trials."""

    def __init__(self, session: Session, trials: Iterator[Trial], purpose: Any, halve: bool) -> None:
        self.session, self.trials, self.purpose, self.halve = session, trials, purpose, halve
        self.ledger, self.display = session.study.ledger, session.study.display
        self.running: dict[int, tuple[Trial, Job, Tracked, list[Record]]] = {}

    def next(self) -> tuple[int, Job] | None:
        trial, study = next(self.trials, None), self.session.study
        if trial is None:
            self.ledger.save()
            return None
        job = replace(study.job(study.recipe_of(trial.settings)), run=self.ledger.run_of(trial), purpose=self.purpose)
        self.ledger.save()
        trial.epochs, trial.scores, trial.seconds = job.recipe.epochs, [], 0.0  # its checkpoint refills them, below
        if not job.run.resumable:
            job.run.start(job.data, job.digest, job.verdicts)
        job.run.write_recipe(job.recipe)
        tracked = self.session.tracker.open_run(
            job, f"{trial.number:03d} {described(trial.settings)}"[:200], self.session.parent
        )
        self.running[trial.number] = trial, job, tracked, []
        for record in state.history if (state := checkpoints.state_of(job.run, self.display.say)) else ():
            self._note(trial.number, record)
        return trial.number, job

    def on_epoch(self, number: int, record: Record) -> None:
        self._note(number, record)
        trial, job, *_ = self.running[number]
        if self.halve and halving.should_stop(trial, job.recipe.build("planner"), self.ledger.trials):
            job.run.storage.write(runs.STOP, b"")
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
        if self.purpose != "train":
            self.display.say(
                f"trial {number:>2}  {described(trial.settings)}  {outcome}{stopped}  {trial.seconds:.0f} s"
            )

    def _note(self, number: int, record: Record) -> None:
        trial, _, tracked, history = self.running[number]
        self.ledger.metric, score = next(iter(metrics_of(record, "val").items()))
        history.append(record)
        trial.scores.append(score)
        trial.seconds += sum(metrics_of(record, "seconds").values())
        tracked.log_epochs(record)
