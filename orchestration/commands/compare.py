"""`hardneg compare`: trains each variant with each seed, and prints how it differs from the baseline."""

from dataclasses import replace
from typing import Any

from hardneg.experiments import migrations
from hardneg.experiments.report import label
from hardneg.experiments.report.comparison import render
from hardneg.experiments.runs import folder
from hardneg.experiments.studies.comparison import ALL_ROWS, BASELINE, BUDGETS, Comparison, summarise
from hardneg.experiments.studies.ranking import format_settings
from hardneg.experiments.studies.state import StudyState
from hardneg.experiments.training.checks import check_job
from hardneg.experiments.training.routines import comparison_run
from hardneg.orchestration.commands.output import output_folder
from hardneg.orchestration.commands.study import Study
from hardneg.orchestration.display import Display
from hardneg.orchestration.tracking.store import TrackingStore
from hardneg.orchestration.tracking.tracker import Tracker

BUDGET_WIDTH = max(len(name) for name in BUDGETS.values())  # of that column, in characters


def run_comparison(comparison: Comparison, out: str | None, workers: int, display: Display) -> dict[str, Any]:
    """Start a comparison or resume one, and print its tables. A comparison that is already finished is only printed.

    Args:
        comparison: The variants and the seeds.
        out: The comparison's folder, as a path or a URI. With None, a new folder under runs/.
        workers: How many each run has.
        display: Where to print.

    Returns:
        The content of the comparison's `result.json`.

    Raises:
        InputError: If the folder holds another study, a variant does not fit the data, or every run of the baseline
            failed.
    """
    name = comparison.request.recipe().name
    store = TrackingStore.from_environment()
    storage = output_folder(out, f"{name}-compare", store)

    display.status("reading the data")
    request = migrations.request(comparison.request, StudyState.stored_format(storage))
    comparison = replace(comparison, request=request)
    base_job = StudyState.base_job(storage, request.recipe(), display.progress)
    state = StudyState.open(storage, base_job, {"variants": comparison.arms, "seeds": comparison.seeds})

    if state.finished:
        display.say(f"{storage} is already finished: there is nothing to train.")
        result = state.result()
        Tracker.catch_up(store, storage, display.say)
    else:
        study = Study(base_job, state, comparison.recipe, display)
        result = _train_variants(comparison, study, workers, store)

    display.say(f"The baseline is {format_settings(comparison.arms[BASELINE])}. Differences are paired by seed.")
    gallery_size = base_job.galleries().get("test")
    if gallery_size:
        display.say(f"The test gallery holds {gallery_size:,} items.")
    _print_scores(result, display)
    _print_problems(result, display)
    display.say(f"Report: {storage}/{folder.REPORT}")
    display.say(f"MLflow: {store.how_to_open()}")
    return result


def _train_variants(comparison: Comparison, study: Study, workers: int, store: TrackingStore) -> dict[str, Any]:
    """Do the runs that are left, and write the comparison's report and result."""
    state = study.state
    points = comparison.points()
    # The first seed's points hold each variant once. Trying their models shows mistakes before Ray starts.
    for point in points[: len(comparison.arms)]:
        check_job(study.job(comparison.recipe(point)))
    for point in points[len(state.trials) :]:
        state.add(point)

    with study.session(workers, store) as session:
        remaining = [trial for trial in state.trials if trial.status != "done"]
        session.run(remaining, comparison_run)
        histories = comparison.histories(state)
        result = summarise(histories)
        result["failed"] = [trial.settings for trial in state.with_status("failed")]
        report = render(comparison, state, histories, result)
        return session.finish(result, {folder.REPORT: report})


def _print_scores(result: dict[str, Any], display: Display) -> None:
    """Print the scores under each budget. Those of the slices come first, so that the overall ones end the output."""
    slice_width = max(len(slice_name) for by_slice in result["budgets"].values() for slice_name in by_slice)
    variant_width = max(len(variant) for variant in result["warnings"])
    slice_lines = []
    overall_lines = []
    for budget, by_slice in result["budgets"].items():
        overall_lines.append(f"Test {label(result['metric'])} {BUDGETS[budget]}")
        for slice_name, by_variant in by_slice.items():
            for variant, row in by_variant.items():
                line = f"  {variant:<{variant_width}}  {_format_score(row)}"
                if slice_name == ALL_ROWS:
                    overall_lines.append(line)
                elif variant != BASELINE:
                    slice_lines.append(f"{BUDGETS[budget]:<{BUDGET_WIDTH}}  {slice_name:<{slice_width}}{line}")
    display.say("\n".join(slice_lines + overall_lines))


def _format_score(row: dict[str, Any]) -> str:
    """Return a variant's mean score and, where it has them, its difference from the baseline and the verdict."""
    difference = ""
    if "interval" in row:
        low, high = row["interval"]
        difference = f"{row['difference']:+.3f} (95%: {low:+.3f} to {high:+.3f})"
    return f"{row['mean']:.3f}  {difference}  {row.get('verdict', '')}".rstrip()


def _print_problems(result: dict[str, Any], display: Display) -> None:
    """Print which variants warned of a collapse, and which runs failed."""
    for variant, counts in result["warnings"].items():
        if counts["ever"]:
            display.say(
                f"{variant}: {counts['ever']} runs warned of a collapse, {counts['last_epoch']} in their last epoch."
            )
    for settings in result["failed"]:
        display.say(f"Failed, and left out: {format_settings(settings)}")
