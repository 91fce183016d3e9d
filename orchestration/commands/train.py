"""`hardneg train`, from the request to the last line that it prints."""

from contextlib import ExitStack
from functools import partial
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
from hardneg.orchestration.commands.output import output_folder, resumable
from hardneg.orchestration.display import Display
from hardneg.orchestration.ray.start import start_ray
from hardneg.orchestration.tracking.store import TrackingStore
from hardneg.orchestration.tracking.tracker import Tracker


def train(request: RecipeRequest, out: str | None, workers: int | None, display: Display) -> dict[str, Any]:
    """Start, resume or report a run. With `workers` 0 there is no Ray, and with None the cluster decides."""
    recipe, store = request.recipe(), TrackingStore.from_environment()
    run = Run(output_folder(out, recipe.name, store))
    run.refuse_to_overwrite()
    resuming = run.resumable
    if resuming:
        recipe = _resumed(request, run, display)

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
        with resumable(run.storage):
            result = _execute(job, resuming, workers, store, display)
    display.say(f"The weights of epoch {result['best_epoch']} did best on validation data:")
    display.metrics(result, job.galleries())
    display.say(f"Report: {run}/{folder.REPORT}")
    display.say(f"MLflow: {store.how_to_open()}")
    return result


def _execute(
    job: TrainingJob, resuming: bool, asked: int | None, store: TrackingStore, display: Display
) -> dict[str, Any]:
    run = job.run

    def on_epoch(record: EpochRecord) -> None:
        display.epoch(record, job.recipe.epochs)
        tracked.log_epochs(record)

    with ExitStack() as held, ExitStack() as ray_session:
        if resuming:
            held.enter_context(run.storage.locked())
        if asked == 0:
            runtime = Runtime.in_process(job, display.progress, on_epoch)
            where = f"in this process, on {runtime.workers.device}"
            loop = partial(_train_in_process, job, runtime)
        else:
            allocation = ray_session.enter_context(
                start_ray(asked, job.recipe.hardware, job.recipe.batch_size, display)
            )
            from hardneg.orchestration.ray.train import train_on_ray  # it imports Ray, which must be started first

            where = f"on {allocation}"
            loop = partial(train_on_ray, job, train_and_score, allocation, display.progress, on_epoch, display.say)

        display.status("opening MLflow")
        tracker = Tracker(store, run.storage, display.say)
        if not resuming:
            held.enter_context(run.storage.locked())
            if run.resumable:
                raise InputError(f"Another command has just started a run in {run}. Choose another --out.")
            job.start_run()
        run.write_recipe(job.recipe)  # on a resume too, since paths may have changed
        tracked = held.enter_context(held.enter_context(tracker.sending()).open_run(job).running())
        _introduce(job, where, display)
        if state := checkpoints.state_of(run, display.say):
            display.say(f"Resuming after {describe_position(*state.position)}.")
            tracked.log_epochs(*state.history)
        display.status("starting the workers")
        outcome = loop()
        display.status("writing the report")
        return conclude(job, outcome, tracked.log_result)


def _train_in_process(job: TrainingJob, runtime: Runtime) -> Outcome:
    return train_and_score(Trainer(job, runtime))


def _resumed(request: RecipeRequest, run: Run, display: Display) -> Recipe:
    request = migrations.request(request, run.record["format"])
    recipe = request.resume(run.recipe(), str(run))
    defaults = request.recipe().flat()
    if kept := [f"{key}={value}" for key, value in recipe.flat().items() if defaults.get(key) != value]:
        display.say(f"Using the folder's own recipe, with {', '.join(kept)}.")
    return recipe


def _introduce(job: TrainingJob, where: str, display: Display) -> None:
    rows = ", ".join(f"{count:,} {name}" for name, count in job.data.counts().items())
    display.say(f"{job.recipe.name}: {rows} rows, into {job.run}")
    if SEEN in job.data.slices:
        seen = (job.data.dataset.manifest.column(SEEN) == "yes").sum()
        display.say(f"{seen:,} held-out queries repeat a training query. The slice {SEEN} scores them apart.")
    if job.data.verdicts is not None:
        display.say(how_many_apply(job.data.verdicts, job.data.dataset.split("train").manifest))
    if (job.recipe.build("planner").first_refresh() or 0) > job.recipe.epochs:
        display.say(
            "Note: the run ends before the planner's first refresh. To mine by embedding, lower planner.switch_epoch."
        )
    display.say(f"Training {where}")
