"""What `sweep` and `compare` share: running trials on Ray Tune, while keeping the study's state and MLflow up to date.

A `Study` makes each trial's job. Its `session` starts Ray and MLflow. Each `StudySession.run` hands Tune a
`TrialDirector`, which Tune asks for the next trial and tells of each epoch.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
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
from hardneg.experiments.studies.ranking import format_settings
from hardneg.experiments.studies.state import RESULT_FORMAT, StudyState, Trial, TrialStatus
from hardneg.experiments.training.data import TrainingData
from hardneg.experiments.training.job import TrainingJob
from hardneg.experiments.training.routines import Routine
from hardneg.orchestration.commands.output import resume_hint
from hardneg.orchestration.display import Display
from hardneg.orchestration.ray.start import start_ray
from hardneg.orchestration.tracking.store import TrackingStore
from hardneg.orchestration.tracking.tracker import TrackedRun, Tracker

LONGEST_RUN_NAME = 200  # of a trial in MLflow, in characters

logger = logging.getLogger(__name__)


@dataclass
class Study:
    """A sweep or a comparison whose data is loaded.

    Attributes:
        base_job: The job that every trial varies. All trials share its splits, even if their recipes set other radii
            for positives and negatives.
        state: The trials so far.
        recipe_of: Returns a trial's recipe, given its settings.
        display: Where to print.
    """

    base_job: TrainingJob
    state: StudyState
    recipe_of: Callable[[Overrides], Recipe]
    display: Display
    _data_by_inputs: dict[str, TrainingData] = field(default_factory=dict)

    def job(self, recipe: Recipe) -> TrainingJob:
        """Return the base job with another recipe. The data is loaded again only if the recipe's `inputs` are new."""
        base_job = self.base_job
        self._data_by_inputs.setdefault(_inputs_key(base_job.recipe), base_job.data)
        key = _inputs_key(recipe)
        if key not in self._data_by_inputs:
            logger.info("Loading the data again, for the inputs %s.", recipe.inputs)
            with_base_data = recipe.model_copy(update={"data": base_job.recipe.data})
            data = TrainingData.load(with_base_data, base_job.run, self.display.progress)
            self._data_by_inputs[key] = data.with_splits(base_job.data.dataset.manifest.column("split"))
        return TrainingJob(recipe, base_job.run, self._data_by_inputs[key])

    @contextmanager
    def session(self, workers: int, store: TrackingStore) -> Iterator[StudySession]:
        """Start Ray, lock the study's folder and open its parent run in MLflow. On leaving, all three end.

        Args:
            workers: How many each trial has.
            store: Where MLflow keeps its records.

        Raises:
            InputError: If Ray or MLflow cannot be used, or another command is writing the folder.
        """
        storage = self.state.storage
        recipe = self.base_job.recipe
        data = self.base_job.data
        with resume_hint(storage), ExitStack() as stack:
            allocation = stack.enter_context(start_ray(workers, recipe.hardware, recipe.batch_size, self.display))
            from hardneg.orchestration.ray.tune import run_trials  # it imports Ray, which must be started first

            allocation, at_once = allocation.for_trials(recipe.hardware)
            launch = partial(run_trials, allocation=allocation, at_once=at_once, storage=storage)

            self.display.status("opening MLflow")
            tracker = Tracker(store, storage, self.display.say)
            stack.enter_context(storage.locked())
            self.state.save()
            stack.enter_context(tracker.sending())
            folder_name = str(storage).rpartition("/")[2]
            parent_run = tracker.open(self.state.id, folder_name, self.state.definition, storage)
            stack.enter_context(parent_run.running())

            self.display.say(f"Into {storage}: {at_once} at a time, each on {allocation.workers}")
            if data.verdicts is not None:
                self.display.say(how_many_apply(data.verdicts, data.dataset.split("train").manifest))
            self.display.status("starting the trials")
            yield StudySession(self, tracker, parent_run, launch)


def _inputs_key(recipe: Recipe) -> str:
    """Return a text that is equal for recipes that read their items alike. An encoder may add its own preprocessing."""
    encoder_preprocessing = getattr(recipe.build("inputs"), "published", None)
    return repr([recipe.inputs, encoder_preprocessing])


@dataclass(frozen=True)
class StudySession:
    """A study while Ray runs and its folder is locked.

    Attributes:
        study: The jobs and the state.
        tracker: Sends to MLflow.
        parent_run: The study's own MLflow run, of which each trial's is a child.
        launch: Runs a director's trials on Ray Tune, and returns once all have ended.
    """

    study: Study
    tracker: Tracker
    parent_run: TrackedRun
    launch: Callable[[TrialDirector, Routine], None]

    def run(
        self, trials: Iterable[Trial], routine: Routine, early_stopping: bool = False, announce: bool = True
    ) -> None:
        """Run trials until all have ended. A trial's failure is noted in its status, and is not raised.

        Args:
            trials: Trials of the study's state. They are taken one by one, as the cluster has room.
            routine: What each trial does with its trainer.
            early_stopping: Whether ASHA stops the trials that fall behind.
            announce: Whether to print a line as each trial ends.
        """
        remaining = iter(trials)
        first = next(remaining, None)
        if first is None:
            return
        director = TrialDirector(self, chain([first], remaining), early_stopping, announce)
        try:
            self.launch(director, routine)
        finally:
            for running in director.running.values():
                running.tracked_run.end("KILLED")

    def finish(self, result: dict[str, Any], files: dict[str, bytes]) -> dict[str, Any]:
        """Write the study's last files and its result, and send them to MLflow.

        Args:
            result: What goes into `result.json`, after the number of its format.
            files: The content of each other file, by name.

        Returns:
            The content of `result.json`.
        """
        storage = self.study.state.storage
        result = {"format": RESULT_FORMAT} | result
        for name, content in files.items():
            storage.write(name, content)
        self.parent_run.log_files(list(files), result)
        storage.write(folder.RESULT, to_json(result))  # last, since it marks the study as finished
        return result


@dataclass(frozen=True)
class RunningTrial:
    """A trial that Tune has been given, and that has not ended.

    Attributes:
        trial: Its entry in the study's state.
        job: Its recipe, data and folder.
        tracked_run: Its run in MLflow.
        history: Its finished epochs, including those from before a resume.
    """

    trial: Trial
    job: TrainingJob
    tracked_run: TrackedRun
    history: list[EpochRecord] = field(default_factory=list)


class TrialDirector:
    """Gives Ray Tune its trials, and records how they go. It is the `Director` that `run_trials` takes.

    Args:
        session: The study, with its tracker.
        trials: Those to run.
        early_stopping: Whether ASHA stops the trials that fall behind.
        announce: Whether to print a line as each trial ends.

    Attributes:
        running: The trials that have begun and not ended, by number.
    """

    def __init__(self, session: StudySession, trials: Iterator[Trial], early_stopping: bool, announce: bool) -> None:
        self.session = session
        self.trials = trials
        self.early_stopping = early_stopping
        self.announce = announce
        self.state = session.study.state
        self.display = session.study.display
        self.running: dict[int, RunningTrial] = {}

    def next(self) -> tuple[int, TrainingJob] | None:
        """Prepare the next trial's folder and MLflow run, and return its number and job. None means no more trials."""
        trial = next(self.trials, None)
        if trial is None:
            self.state.save()  # the search for another trial may have met impossible points
            return None
        study = self.session.study
        job = study.job(study.recipe_of(trial.settings))
        job = replace(job, run=self.state.run_of(trial))
        self.state.save()

        trial.epochs = job.recipe.epochs
        # A resumed trial gets these back from its checkpoint, below.
        trial.scores = []
        trial.seconds = 0.0
        if not job.run.resumable:
            job.start_run()
        job.run.write_recipe(job.recipe)

        run_name = f"{trial.number:03d} {format_settings(trial.settings)}"[:LONGEST_RUN_NAME]
        logger.info("Starting trial %d in %s.", trial.number, job.run)
        tracked_run = self.session.tracker.open_run(job, run_name, self.session.parent_run)
        running = RunningTrial(trial, job, tracked_run)
        self.running[trial.number] = running
        saved_state = checkpoints.state_of(job.run, self.display.say)
        if saved_state:
            for record in saved_state.history:
                self._record_epoch(running, record)
        return trial.number, job

    def on_epoch(self, number: int, record: EpochRecord) -> None:
        """Record a finished epoch of the trial with this number, and ask the trial to stop if it has fallen behind."""
        running = self.running[number]
        self._record_epoch(running, record)
        if self.early_stopping:
            planner = running.job.recipe.build("planner")
            if halving.should_stop(running.trial, planner, self.state.trials):
                logger.info("Trial %d is below the median after epoch %d, and is stopped.", number, record["epoch"])
                running.job.run.storage.write(folder.STOP, b"")  # the trial looks for it before each epoch
        self.display.progress(f"trial {number}, epoch", record["epoch"], running.trial.epochs)

    def on_end(self, number: int, error: str) -> None:
        """Record a trial's end, in MLflow and in the study's state. `error` is empty unless the trial failed."""
        running = self.running.pop(number)
        trial = running.trial
        status = _final_status(running, error)
        _end_tracked_run(running, status, error)
        trial.status = status
        trial.error = error.strip().rpartition("\n")[2]  # a traceback's last line
        self.state.save()
        if self.announce:
            self.display.say(self._summary_line(running))

    def _record_epoch(self, running: RunningTrial, record: EpochRecord) -> None:
        # The evaluator's first metric is the one that scores a trial.
        metric, score = next(iter(metrics_of(record, "val").items()))
        self.state.metric = metric
        running.history.append(record)
        running.trial.scores.append(score)
        running.trial.seconds += sum(metrics_of(record, "seconds").values())
        running.tracked_run.log_epochs(record)

    def _summary_line(self, running: RunningTrial) -> str:
        """Return the line that is printed for a trial that has ended."""
        trial = running.trial
        if trial.status == "failed":
            outcome = f"failed: {trial.error}"
        else:
            outcome = f"val {label(self.state.metric)} {trial.score:.3f}"
        if trial.status == "stopped":
            outcome += f", stopped after epoch {len(running.history)}"
        return f"trial {trial.number:>2}  {format_settings(trial.settings)}  {outcome}  {trial.seconds:.0f} s"


def _final_status(running: RunningTrial, error: str) -> TrialStatus:
    if error:
        return "failed"
    if len(running.history) == running.trial.epochs:
        return "done"
    return "stopped"


def _end_tracked_run(running: RunningTrial, status: TrialStatus, error: str) -> None:
    """Log a trial's best metrics to MLflow, and end its run there."""
    run = running.job.run
    tracked_run = running.tracked_run
    if run.finished:
        tracked_run.log_result(run.result())
    elif not error:
        # A sweep's trial has no result, since it is not scored on test data.
        best_epoch = running.history[-1]["best_epoch"]
        best_record = running.history[best_epoch - 1]
        tracked_run.log_best(best_record["epoch"], val=metrics_of(best_record, "val"), test={})
    tracked_run.end("FAILED" if error else "FINISHED", status=status, error=error)
