"""`hardneg train`, from the request to the last line that it prints."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from hardneg.experiments import runs
from hardneg.experiments.data.verdicts import how_many_apply
from hardneg.experiments.job import SEEN, Job
from hardneg.experiments.overrides import Request
from hardneg.experiments.recipe import Recipe
from hardneg.experiments.report.run import conclude
from hardneg.experiments.runs import Run
from hardneg.experiments.training import checkpoints
from hardneg.experiments.training.loop import Trainer
from hardneg.experiments.training.runtime import Record, Runtime
from hardneg.miners import InputError
from hardneg.orchestration import cluster
from hardneg.orchestration.display import Display
from hardneg.orchestration.output import output_folder, resumable
from hardneg.orchestration.tracking import Tracker
from hardneg.orchestration.tracking_store import TrackingStore


def train(request: Request, out: str | None, workers: int | None, display: Display) -> dict[str, Any]:
    """Start, resume or report a run. With `workers` 0 there is no Ray, and with None the cluster decides."""
    recipe, store = request.recipe(), TrackingStore.from_environment()
    run = Run(output_folder(out, recipe.name, store))
    run.refuse_to_overwrite()
    resuming = run.resumable
    if resuming:
        recipe = _resumed(request, run, display)

    display.status("reading the data")
    job = Job.prepare(recipe, run, display.progress)
    if resuming and request.gives("data.verdicts"):
        job.refuse_other_verdicts()
    if run.finished:
        display.say(f"{run} is already finished: there is nothing to train.")
        result = run.result()
        Tracker.catch_up(store, run.storage, display.say)
    else:
        display.status("trying the model")
        job.check()
        with resumable(run.storage):
            result = _execute(job, resuming, workers, store, display)
    display.say(f"The weights of epoch {result['best_epoch']} did best on validation data:")
    display.metrics(result, job.galleries())
    display.say(f"Report: {run}/{runs.REPORT}")
    display.say(f"MLflow: {store.how_to_open()}")
    return result


def _execute(job: Job, resuming: bool, asked: int | None, store: TrackingStore, display: Display) -> dict[str, Any]:
    run = job.run

    def on_epoch(record: Record) -> None:
        display.epoch(record, job.recipe.epochs)
        tracked.log_epochs(record)

    with ExitStack() as held, ExitStack() as ray_session:
        if resuming:
            held.enter_context(run.storage.locked())
        if asked == 0:
            runtime = Runtime.in_process(job, display.progress, on_epoch)
            where, loop = f"in this process, on {runtime.peers.device}", lambda: Trainer(job, runtime).run()
        else:
            display.status("starting Ray")
            joined = ray_session.enter_context(cluster.connect())
            from hardneg.orchestration import fitting, ray_train  # they import Ray, which `connect` must come before

            workers = fitting.fit_workers(job, asked, joined, display.say)
            where = f"on {joined}: {workers}"
            loop = partial(ray_train.train_on_ray, job, workers, joined, display.progress, on_epoch, display.say)

        display.status("opening MLflow")
        tracker = Tracker(store, run.storage, display.say)
        if not resuming:
            held.enter_context(run.storage.locked())
            if run.resumable:
                raise InputError(f"Another command has just started a run in {run}. Choose another --out.")
            run.start(job.data, job.digest, job.verdicts)
        run.write_recipe(job.recipe)  # on a resume too, since paths may have changed
        tracked = held.enter_context(held.enter_context(tracker.sending()).open_run(job).running())
        _introduce(job, where, display)
        if state := checkpoints.state_of(run, display.say):
            display.say(f"Resuming after epoch {state.epoch}.")
            tracked.log_epochs(*state.history)
        display.status("starting the workers")
        outcome = loop()
        display.status("writing the report")
        return conclude(job, outcome, tracked.log_result)


def _resumed(request: Request, run: Run, display: Display) -> Recipe:
    request = replace(request, stored_format=run.record["format"])
    recipe = request.resume(run.recipe(), str(run))
    defaults = request.recipe().flat()
    if kept := [f"{key}={value}" for key, value in recipe.flat().items() if defaults.get(key) != value]:
        display.say(f"Using the folder's own recipe, with {', '.join(kept)}.")
    return recipe


def _introduce(job: Job, where: str, display: Display) -> None:
    rows = ", ".join(f"{count:,} {name}" for name, count in job.counts().items())
    display.say(f"{job.recipe.name}: {rows} rows, into {job.run}")
    if SEEN in job.slices:
        seen = (job.data.manifest.column(SEEN) == "yes").sum()
        display.say(f"{seen:,} held-out queries repeat a training query. The slice {SEEN} scores them apart.")
    if job.verdicts is not None:
        display.say(how_many_apply(job.verdicts, job.data.split("train").manifest))
    if (job.recipe.build("planner").first_refresh() or 0) > job.recipe.epochs:
        display.say(
            "Note: the run ends before the planner's first refresh. To mine by embedding, lower planner.switch_epoch."
        )
    display.say(f"Training {where}")
