"""`hardneg compare`."""

from dataclasses import replace
from typing import Any

from hardneg.experiments import migrations
from hardneg.experiments.report import label
from hardneg.experiments.report.comparison import render
from hardneg.experiments.runs import folder
from hardneg.experiments.studies.comparison import BASELINE, BUDGETS, Comparison, summarise
from hardneg.experiments.studies.ranking import described
from hardneg.experiments.studies.state import StudyState
from hardneg.experiments.training.checks import check_job
from hardneg.experiments.training.routines import comparison_run
from hardneg.orchestration.commands.output import output_folder
from hardneg.orchestration.commands.study import Study
from hardneg.orchestration.display import Display
from hardneg.orchestration.tracking.store import TrackingStore
from hardneg.orchestration.tracking.tracker import Tracker


def run_comparison(comparison: Comparison, out: str | None, workers: int, display: Display) -> dict[str, Any]:
    recipe, store = comparison.request.recipe(), TrackingStore.from_environment()
    storage = output_folder(out, f"{recipe.name}-compare", store)
    display.status("reading the data")
    comparison = replace(comparison, request=migrations.request(comparison.request, StudyState.stored_format(storage)))
    base = StudyState.base_job(storage, comparison.request.recipe(), display.progress)
    ledger = StudyState.open(storage, base, {"variants": comparison.arms, "seeds": comparison.seeds})
    if ledger.finished:
        display.say(f"{storage} is already finished: there is nothing to train.")
        result = ledger.result()
        Tracker.catch_up(store, storage, display.say)
    else:
        study = Study(base, ledger, comparison.recipe, display)
        for point in comparison.points()[: len(comparison.arms)]:
            check_job(study.job(comparison.recipe(point)))
        for point in comparison.points()[len(ledger.trials) :]:
            ledger.add(point)
        with study.session(workers, store) as session:
            session.run(iter([trial for trial in ledger.trials if trial.status != "done"]), comparison_run)
            histories = comparison.histories(ledger)
            result = summarise(histories) | {"failed": [t.settings for t in ledger.trials if t.status == "failed"]}
            result = session.finish(result, {folder.REPORT: render(comparison, ledger, histories, result)})
    display.say(f"The baseline is {described(comparison.arms[BASELINE])}. Differences are paired by seed.")
    if size := base.galleries().get("test"):
        display.say(f"The test gallery holds {size:,} items.")
    _print(result, display)
    display.say(f"Report: {storage}/{folder.REPORT}\nMLflow: {store.how_to_open()}")
    return result


def _print(result: dict[str, Any], display: Display) -> None:
    """Slices first, so that the overall figures end the output."""
    tables = [(part, budget, rows) for budget, parts in result["budgets"].items() for part, rows in parts.items()]
    overall, by_slice = [], []
    wide = max(len(part) for part, *_ in tables), max(map(len, result["warnings"]))
    for part, budget, rows in tables:
        if part == "all":
            overall.append(f"Test {label(result['metric'])} {BUDGETS[budget]}")
        for name, row in rows.items():
            gap = (
                f"{row['difference']:+.3f} (95%: {row['interval'][0]:+.3f} to {row['interval'][1]:+.3f})"
                if "interval" in row
                else ""
            )
            line = f"  {name:<{wide[1]}}  {row['mean']:.3f}  {gap}  {row.get('verdict', '')}".rstrip()
            if part == "all":
                overall.append(line)
            elif name != BASELINE:
                by_slice.append(f"{BUDGETS[budget]:<14}  {part:<{wide[0]}}{line}")
    display.say("\n".join(by_slice + overall))
    for name, count in result["warnings"].items():
        if count["ever"]:
            display.say(
                f"{name}: {count['ever']} runs warned of a collapse, {count['last_epoch']} in their last epoch."
            )
    for settings in result["failed"]:
        display.say(f"Failed, and left out: {described(settings)}")
