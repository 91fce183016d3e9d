"""`hardneg sweep`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hardneg.experiments import runs
from hardneg.experiments.overrides import Layer, to_yaml
from hardneg.experiments.report.sweep import render
from hardneg.experiments.studies import ranking
from hardneg.experiments.studies.ledger import BEST, TABLE, Ledger, Trial
from hardneg.experiments.studies.sweep import Sweep
from hardneg.miners import InputError
from hardneg.orchestration.display import Display
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.output import output_folder
from hardneg.orchestration.study import Study
from hardneg.orchestration.tracking import Tracker
from hardneg.orchestration.tracking_store import TrackingStore


def run_sweep(sweep: Sweep, out: str | None, display: Display) -> dict[str, Any]:
    store = TrackingStore.from_environment()
    storage = output_folder(out, sweep.name, store)
    display.status("reading the data")
    sweep = replace(sweep, request=replace(sweep.request, stored_format=Ledger.stored_format(storage)))
    base = Ledger.base_job(storage, sweep.base(), display.progress)
    ledger = Ledger.open(storage, base, sweep.definition())
    if ledger.finished:
        display.say(f"{storage} is already finished: there is nothing to train.")
        result = ledger.result()
        Tracker.catch_up(store, storage, display.say)
    else:
        result = _search(sweep, Study(base, ledger, sweep.recipe, display), store)
    display.say(", ".join(f"{count} {status}" for status, count in result["trials"].items()))
    display.say(f"Trial {result['best_trial']} did best on validation data: {ranking.described(result['settings'])}")
    display.metrics(result, base.galleries())
    display.say(f"Recipe: {storage}/{BEST}\nReport: {storage}/{runs.REPORT}\nMLflow: {store.how_to_open()}")
    return result


def _search(sweep: Sweep, study: Study, store: TrackingStore) -> dict[str, Any]:
    ledger = study.ledger

    def next_point() -> Layer | None:
        return sweep.next_point(ledger, lambda recipe: study.job(recipe).check_settings())

    def trials() -> Iterator[Trial]:
        yield from [trial for trial in ledger.trials if trial.status in ("unfinished", "failed")]
        while (point := next_point()) is not None:
            yield ledger.add(point)

    if not ledger.trials:
        if (point := next_point()) is None:
            raise InputError(f"No combination in the space is possible. {ledger.impossible[0]['reason']}")
        ledger.add(point)
    study.job(sweep.recipe(ledger.trials[0].settings)).check()
    with study.session(sweep.settings.workers, store) as session:
        session.run(trials(), "sweep", halve=sweep.settings.early_stopping == "asha")
        best = ranking.ranked(ledger)[0]
        study.display.status(f"scoring trial {best.number} on test data")
        session.run(iter([best]), "train")
        if best.status != "done":
            raise WorkerError(f"Trial {best.number} won, but could not be scored: {best.error}")
        counts = Counter(trial.status for trial in ledger.trials) | Counter(impossible=len(ledger.impossible))
        result = ledger.run_of(best).result()
        result |= {"best_trial": best.number, "settings": best.settings, "trials": dict(counts)}
        session.parent.log_best(result["best_epoch"], result["val"], result["test"])
        files = {BEST: to_yaml(sweep.recipe(best.settings)).encode(), TABLE: ranking.to_csv(ledger)}
        return session.finish(result, files | {runs.REPORT: render(sweep, ledger, result)})
