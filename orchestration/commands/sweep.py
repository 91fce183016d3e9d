"""`hardneg sweep`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hardneg.experiments import migrations
from hardneg.experiments.config.request import Overrides
from hardneg.experiments.config.yaml_files import to_yaml
from hardneg.experiments.report.sweep import render
from hardneg.experiments.runs import folder
from hardneg.experiments.studies import ranking
from hardneg.experiments.studies.state import BEST, TABLE, StudyState, Trial
from hardneg.experiments.studies.sweep import Sweep
from hardneg.experiments.training.checks import check_job, check_settings
from hardneg.experiments.training.routines import sweep_trial, train_and_score
from hardneg.miners import InputError
from hardneg.orchestration.commands.output import output_folder
from hardneg.orchestration.commands.study import Study
from hardneg.orchestration.display import Display
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.tracking.store import TrackingStore
from hardneg.orchestration.tracking.tracker import Tracker


def run_sweep(sweep: Sweep, out: str | None, display: Display) -> dict[str, Any]:
    store = TrackingStore.from_environment()
    storage = output_folder(out, sweep.name, store)
    display.status("reading the data")
    sweep = replace(sweep, request=migrations.request(sweep.request, StudyState.stored_format(storage)))
    base = StudyState.base_job(storage, sweep.base(), display.progress)
    ledger = StudyState.open(storage, base, sweep.definition())
    if ledger.finished:
        display.say(f"{storage} is already finished: there is nothing to train.")
        result = ledger.result()
        Tracker.catch_up(store, storage, display.say)
    else:
        result = _search(sweep, Study(base, ledger, sweep.recipe, display), store)
    display.say(", ".join(f"{count} {status}" for status, count in result["trials"].items()))
    display.say(f"Trial {result['best_trial']} did best on validation data: {ranking.described(result['settings'])}")
    display.metrics(result, base.galleries())
    display.say(f"Recipe: {storage}/{BEST}\nReport: {storage}/{folder.REPORT}\nMLflow: {store.how_to_open()}")
    return result


def _search(sweep: Sweep, study: Study, store: TrackingStore) -> dict[str, Any]:
    ledger = study.ledger

    def next_point() -> Overrides | None:
        return sweep.next_point(ledger, lambda recipe: check_settings(study.job(recipe)))

    def trials() -> Iterator[Trial]:
        yield from [trial for trial in ledger.trials if trial.status in ("unfinished", "failed")]
        while (point := next_point()) is not None:
            yield ledger.add(point)

    if not ledger.trials:
        if (point := next_point()) is None:
            raise InputError(f"No combination in the space is possible. {ledger.impossible[0]['reason']}")
        ledger.add(point)
    check_job(study.job(sweep.recipe(ledger.trials[0].settings)))
    with study.session(sweep.settings.workers, store) as session:
        session.run(trials(), sweep_trial, halve=sweep.settings.early_stopping == "asha")
        best = ranking.ranked(ledger)[0]
        study.display.status(f"scoring trial {best.number} on test data")
        session.run(iter([best]), train_and_score, announce=False)
        if best.status != "done":
            raise WorkerError(f"Trial {best.number} won, but could not be scored: {best.error}")
        counts = Counter(trial.status for trial in ledger.trials) | Counter(impossible=len(ledger.impossible))
        result = ledger.run_of(best).result()
        result |= {"best_trial": best.number, "settings": best.settings, "trials": dict(counts)}
        session.parent.log_best(result["best_epoch"], result["val"], result["test"])
        files = {BEST: to_yaml(sweep.recipe(best.settings)).encode(), TABLE: ranking.to_csv(ledger)}
        return session.finish(result, files | {folder.REPORT: render(sweep, ledger, result)})
