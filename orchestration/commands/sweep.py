"""`hardneg sweep`: runs a sweep's trials, and scores the best one on test data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hardneg.experiments import migrations
from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.config.request import Overrides
from hardneg.experiments.config.yaml_files import to_yaml
from hardneg.experiments.report.sweep import render
from hardneg.experiments.runs import folder
from hardneg.experiments.studies import ranking
from hardneg.experiments.studies.state import BEST_RECIPE_FILE, TRIALS_TABLE_FILE, StudyState, Trial
from hardneg.experiments.studies.sweep import Sweep
from hardneg.experiments.training.checks import check_job, check_settings
from hardneg.experiments.training.routines import sweep_trial, train_and_score
from hardneg.miners import InputError
from hardneg.orchestration.commands.output import output_folder
from hardneg.orchestration.commands.study import Study, StudySession
from hardneg.orchestration.display import Display
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.tracking.store import TrackingStore
from hardneg.orchestration.tracking.tracker import Tracker


def run_sweep(sweep: Sweep, out: str | None, display: Display) -> dict[str, Any]:
    """Start a sweep or resume one, and print its winner. A sweep that is already finished is only printed.

    Args:
        sweep: The recipe and the space to search.
        out: The sweep's folder, as a path or a URI. With None, a new folder under runs/.
        display: Where to print.

    Returns:
        The content of the sweep's `result.json`.

    Raises:
        InputError: If the folder holds another study, no point of the space is possible, or every trial failed.
        WorkerError: If the winner could not be scored.
    """
    store = TrackingStore.from_environment()
    storage = output_folder(out, sweep.name, store)

    display.status("reading the data")
    request = migrations.request(sweep.request, StudyState.stored_format(storage))
    sweep = replace(sweep, request=request)
    base_job = StudyState.base_job(storage, sweep.base_recipe(), display.progress)
    state = StudyState.open(storage, base_job, sweep.definition())

    if state.finished:
        display.say(f"{storage} is already finished: there is nothing to train.")
        result = state.result()
        Tracker.catch_up(store, storage, display.say)
    else:
        study = Study(base_job, state, sweep.recipe, display)
        result = _search(sweep, study, store)

    display.say(", ".join(f"{count} {status}" for status, count in result["trials"].items()))
    best_settings = ranking.format_settings(result["settings"])
    display.say(f"Trial {result['best_trial']} did best on validation data: {best_settings}")
    display.metrics(result, base_job.galleries())
    display.say(f"Recipe: {storage}/{BEST_RECIPE_FILE}")
    display.say(f"Report: {storage}/{folder.REPORT}")
    display.say(f"MLflow: {store.how_to_open()}")
    return result


def _search(sweep: Sweep, study: Study, store: TrackingStore) -> dict[str, Any]:
    """Run the trials that are left, score the winner, and write the sweep's files."""
    _check_first_trial(sweep, study)
    with study.session(sweep.settings.workers, store) as session:
        early_stopping = sweep.settings.early_stopping == "asha"
        session.run(_remaining_trials(sweep, study), sweep_trial, early_stopping=early_stopping)

        best = ranking.ranked(study.state)[0]
        study.display.status(f"scoring trial {best.number} on test data")
        session.run([best], train_and_score, announce=False)
        if best.status != "done":
            raise WorkerError(f"Trial {best.number} won, but could not be scored: {best.error}")
        return _finish(sweep, session, best)


def _check_first_trial(sweep: Sweep, study: Study) -> None:
    """Choose the first trial if there is none yet, and try its model, so that mistakes show before Ray starts."""
    state = study.state
    if not state.trials:
        point = _next_point(sweep, study)
        if point is None:
            raise InputError(f"No combination in the space is possible. {state.impossible[0]['reason']}")
        state.add(point)
    first_recipe = sweep.recipe(state.trials[0].settings)
    check_job(study.job(first_recipe))


def _remaining_trials(sweep: Sweep, study: Study) -> Iterator[Trial]:
    """Yield the trials to resume or retry, and then new ones. Each is chosen on demand, from the scores so far."""
    yield from study.state.with_status("unfinished", "failed")
    while True:
        point = _next_point(sweep, study)
        if point is None:
            return
        yield study.state.add(point)


def _next_point(sweep: Sweep, study: Study) -> Overrides | None:
    """Return the next point whose settings fit the data, or None if there is no more."""

    def check(recipe: Recipe) -> None:
        check_settings(study.job(recipe))

    return sweep.next_point(study.state, check)


def _finish(sweep: Sweep, session: StudySession, best: Trial) -> dict[str, Any]:
    """Write the sweep's files, and return its result: the winner's, with its settings and the counts of trials."""
    state = session.study.state
    counts: dict[str, int] = dict(Counter(trial.status for trial in state.trials))
    if state.impossible:
        counts["impossible"] = len(state.impossible)
    result = state.run_of(best).result()
    result |= {"best_trial": best.number, "settings": best.settings, "trials": counts}
    session.parent_run.log_best(result["best_epoch"], result["val"], result["test"])
    files = {
        BEST_RECIPE_FILE: to_yaml(sweep.recipe(best.settings)).encode(),
        TRIALS_TABLE_FILE: ranking.to_csv(state),
        folder.REPORT: render(sweep, state, result),
    }
    return session.finish(result, files)
