"""`hardneg train`, from the user's request to the last line that it prints.

To trace a run, read this file from the top. The request becomes a `Recipe`, and the recipe and its data become a
`TrainingJob`. Each worker then makes a `Trainer` of the job, and calls `train_and_score` with it. The loop itself is
`Trainer.fit`, in experiments/training/trainer.py.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from hardneg.experiments import migrations
from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.data.seen import SEEN
from hardneg.experiments.data.verdicts import how_many_apply
from hardneg.experiments.report.run import conclude
from hardneg.experiments.runs import checkpoints, folder
from hardneg.experiments.runs.folder import Run
from hardneg.experiments.runs.state import EpochRecord, describe_position
from hardneg.experiments.training.checks import check_job, check_same_verdicts
from hardneg.experiments.training.job import TrainingJob
from hardneg.experiments.training.routines import Outcome, train_and_score
from hardneg.experiments.training.runtime import Runtime
from hardneg.experiments.training.trainer import Trainer
from hardneg.miners import InputError
from hardneg.orchestration.commands.output import output_folder, resume_hint
from hardneg.orchestration.display import Display
from hardneg.orchestration.ray.start import start_ray
from hardneg.orchestration.tracking.store import TrackingStore
from hardneg.orchestration.tracking.tracker import TrackedRun, Tracker

OnEpoch = Callable[[EpochRecord], None]


def train(request: RecipeRequest, out: str | None, workers: int | None, display: Display) -> dict[str, Any]:
    """Start a run or resume one, and print its metrics. A run that is already finished is only printed.

    Args:
        request: The recipe, with the user's overrides.
        out: The run's folder, as a path or a URI. With None, a new folder under runs/.
        workers: How many Ray workers to train on. With 0 there is no Ray, and with None the cluster decides.
        display: Where to print.

    Returns:
        The content of the run's `result.json`.

    Raises:
        InputError: If the recipe, the data, the folder, the cluster or the MLflow store cannot be used.
        WorkerError: If a worker crashed, or too many were lost.
    """
    recipe = request.recipe()
    store = TrackingStore.from_environment()
    run = Run(output_folder(out, recipe.name, store))
    run.refuse_to_overwrite()
    resuming = run.resumable
    if resuming:
        recipe = _recipe_to_resume(request, run, display)

    display.status("reading the data")
    job = TrainingJob.prepare(recipe, run, display.progress)
    if resuming and request.gives("data.verdicts"):
        check_same_verdicts(job)

    if run.finished:
        display.say(f"{run} is already finished: there is nothing to train.")
        result = run.result()
        Tracker.catch_up(store, run.storage, display.say)
    else:
        display.status("trying the model")
        check_job(job)
        with resume_hint(run.storage):
            result = _train_and_track(job, resuming, workers, store, display)

    display.say(f"The weights of epoch {result['best_epoch']} did best on validation data:")
    display.metrics(result, job.galleries())
    display.say(f"Report: {run}/{folder.REPORT}")
    display.say(f"MLflow: {store.how_to_open()}")
    return result


def _recipe_to_resume(request: RecipeRequest, run: Run, display: Display) -> Recipe:
    """Return the recipe that the run was started with, and say where it differs from what the request alone gives."""
    request = migrations.request(request, run.record["format"])
    recipe = request.resume(run.recipe(), str(run))
    requested = request.recipe().flat()
    differences = [f"{key}={value}" for key, value in recipe.flat().items() if requested.get(key) != value]
    if differences:
        display.say(f"Using the folder's own recipe, with {', '.join(differences)}.")
    return recipe


def _train_and_track(
    job: TrainingJob, resuming: bool, workers: int | None, store: TrackingStore, display: Display
) -> dict[str, Any]:
    """Lock the folder, train while logging to MLflow, and write the report and the result."""
    run = job.run
    # On leaving, Ray stops first. Only then does the MLflow run end, and the folder's lock come free.
    with ExitStack() as folder_stack, ExitStack() as ray_stack:
        if resuming:
            folder_stack.enter_context(run.storage.locked())
        if workers == 0:
            launcher = _launcher_in_process(job, display)
        else:
            launcher = ray_stack.enter_context(_launcher_on_ray(job, workers, display))

        display.status("opening MLflow")
        tracker = Tracker(store, run.storage, display.say)

        if not resuming:
            # A new folder is made this late so that a mistake in setting up Ray or MLflow leaves nothing behind.
            folder_stack.enter_context(run.storage.locked())
            if run.resumable:
                raise InputError(f"Another command has just started a run in {run}. Choose another --out.")
            job.start_run()
        run.write_recipe(job.recipe)  # on a resume too, since paths may have changed

        folder_stack.enter_context(tracker.sending())
        tracked_run = tracker.open_run(job)
        folder_stack.enter_context(tracked_run.running())

        _describe_job(job, display)
        display.say(f"Training {launcher.where}")
        outcome = _train_remaining_epochs(job, launcher, tracked_run, display)

        display.status("writing the report")
        return conclude(job, outcome, tracked_run.log_result)


@dataclass(frozen=True)
class _Launcher:
    """A way to run a job: in this process, or on Ray's workers.

    Attributes:
        where: The place in words, to follow "Training".
        launch: Trains and scores the model. It takes the function to call with each finished epoch's record.
    """

    where: str
    launch: Callable[[OnEpoch], Outcome]


def _launcher_in_process(job: TrainingJob, display: Display) -> _Launcher:
    """Choose this process's device, and return the launcher that trains on it."""
    runtime = Runtime.in_process(job, display.progress)

    def launch(on_epoch: OnEpoch) -> Outcome:
        trainer = Trainer(job, replace(runtime, on_epoch=on_epoch))
        return train_and_score(trainer)

    return _Launcher(f"in this process, on {runtime.workers.device}", launch)


@contextmanager
def _launcher_on_ray(job: TrainingJob, workers: int | None, display: Display) -> Iterator[_Launcher]:
    """Start or join Ray, and yield the launcher that trains on its workers. On leaving, all that began stops."""
    with start_ray(workers, job.recipe.hardware, job.recipe.batch_size, display) as allocation:
        from hardneg.orchestration.ray.train import train_on_ray  # it imports Ray, which must be started first

        def launch(on_epoch: OnEpoch) -> Outcome:
            return train_on_ray(job, train_and_score, allocation, display.progress, on_epoch, display.say)

        yield _Launcher(f"on {allocation}", launch)


def _describe_job(job: TrainingJob, display: Display) -> None:
    """Print the sizes of the splits, and what the user should know of the data and the planner before training."""
    dataset = job.data.dataset
    sizes = ", ".join(f"{count:,} {split}" for split, count in job.data.counts().items())
    display.say(f"{job.recipe.name}: {sizes} rows, into {job.run}")
    if SEEN in job.data.slices:
        repeats = (dataset.manifest.column(SEEN) == "yes").sum()
        display.say(f"{repeats:,} held-out queries repeat a training query. The slice {SEEN} scores them apart.")
    if job.data.verdicts is not None:
        display.say(how_many_apply(job.data.verdicts, dataset.split("train").manifest))
    first_refresh = job.recipe.build("planner").first_refresh()
    if first_refresh and first_refresh > job.recipe.epochs:
        has_switch = "switch_epoch" in job.recipe.planner
        remedy = " To mine by embedding, lower planner.switch_epoch." if has_switch else ""
        display.say(f"Note: the run ends before the planner's first refresh, in epoch {first_refresh}.{remedy}")


def _train_remaining_epochs(
    job: TrainingJob, launcher: _Launcher, tracked_run: TrackedRun, display: Display
) -> Outcome:
    """Train from the newest checkpoint, if there is one. Each finished epoch is printed, and logged to MLflow."""
    saved_state = checkpoints.state_of(job.run, display.say)
    if saved_state:
        display.say(f"Resuming after {describe_position(*saved_state.position)}.")
        tracked_run.log_epochs(*saved_state.history)  # the last command may have died before it logged them all

    def on_epoch(record: EpochRecord) -> None:
        display.epoch(record, job.recipe.epochs)
        tracked_run.log_epochs(record)

    display.status("starting the workers")
    return launcher.launch(on_epoch)
