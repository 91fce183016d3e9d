"""Runs `hardneg mine`, and prints its summary."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hardneg.experiments.data.verdicts import how_many_apply
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.mining import record
from hardneg.experiments.mining.blocks import BlockSearch
from hardneg.experiments.mining.executor import Executor
from hardneg.experiments.mining.inputs import CACHE, MiningInputs
from hardneg.experiments.mining.output import MiningOutput
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.miners import InputError
from hardneg.orchestration.display import Display
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.ray import jobs

FILTER_WORDS = {
    "positive": "positives, by the rule for pairs",
    "unknown": "unknown pairs, by the rule for pairs",
    "margin": "above the margin",
    "band": "outside the band",
    "max_score": "above --max-score",
    "min_score": "lists ended by --min-score",
    "rank_window": "before --min-rank",
    "per_identity": "over the cap per identity",
}
SHORTFALL_WORDS = {
    "too_few_candidates": "there are no more negatives",
    "no_positive": "they have no positive to start the band from",
    "one_to_one": "their candidates went to other anchors",
    "margin": "the rest score above the margin",
    "band": "the band holds no more",
    "max_score": "the rest score above --max-score",
    "min_score": "the rest score below --min-score",
    "rank_window": "the rank window holds no more",
    "per_identity": "the cap per identity was reached",
}


def run_mining(
    request: MiningSettings | record.MiningRecord, out: str, workers: int, overwrite: bool, display: Display
) -> None:
    """Mine negatives, write them with their record, and print a summary.

    Args:
        request: The settings, or the record of an earlier mining to repeat.
        out: The mined file.
        workers: The number of Ray workers that embed and search. With 0, this process does.
        overwrite: Whether an earlier output may be replaced.
        display: Gets the progress and the summary.

    Raises:
        InputError: If an input or the output cannot be used.
        WorkerError: If a worker fails. The same command then goes on from the last finished block.
    """
    settings = request if isinstance(request, MiningSettings) else request.settings
    earlier = request if isinstance(request, record.MiningRecord) else None
    path = Storage(out).on_disk()
    if jobs.is_temporary(path):
        raise InputError(f"{out} would land in the job's temporary folder, and be lost. Give --out a path that lasts.")
    output = MiningOutput(path, settings)
    executor = None
    with ExitStack() as stack:
        stack.enter_context(output.claimed(overwrite))
        if workers:
            from hardneg.orchestration.ray.executor import RayExecutor

            executor = RayExecutor(workers, stack, display)
        try:
            written = _mine(output, earlier, executor, display)
        except (KeyboardInterrupt, WorkerError) as error:
            error.add_note("The same command goes on from here.")
            raise
    _summarise(written, settings, Path(out), display)
    if settings.model:
        folder = earlier.path.parent if earlier else Path(out).parent
        display.say(f"The vectors are cached in {folder / CACHE}, which you may delete.")
    # Only files of one type can have the same bytes.
    if earlier and earlier.path.name.endswith("".join(path.suffixes) + record.SUFFIX):
        comparison = "is identical to" if written["sha256"] == earlier.content["sha256"] else "differs from"
        display.say(f"The output {comparison} the one that the record describes.")


def _mine(
    output: MiningOutput, earlier: record.MiningRecord | None, executor: Executor | None, display: Display
) -> dict[str, Any]:
    """Read, search and write, and return the new record."""
    settings = output.settings
    display.status("reading the data")
    if earlier:
        mining_inputs = earlier.load_inputs(display.steps, executor, check=output.check)
    else:
        mining_inputs = MiningInputs.load(settings, output.path.parent, display.steps, executor, check=output.check)
    _describe_inputs(mining_inputs, display)

    search = BlockSearch(mining_inputs, output.block_folder)
    if settings.format != "pairs" and (search.positives < 0).all():
        raise InputError(f"--format {settings.format} needs positives: give --references, or shared labels.")
    if search.done:
        display.say(f"Resuming after {len(search.done):,} of {len(search.spans):,} blocks.")
    mined = search.mine(executor, display.steps)
    display.status("writing")
    return output.write(mining_inputs, search, mined)


def _describe_inputs(mining_inputs: MiningInputs, display: Display) -> None:
    """Say in which format the table was read, and how many verdicts apply."""
    rows = mining_inputs.rows
    input_format = rows.converted.input_format
    if input_format != "manifest":
        anchors, positives = rows.converted.names
        table_name = mining_inputs.settings.manifest
        display.say(f"Read {table_name} as {input_format}: anchors in {anchors}, positives in {positives}.")
    verdicts = mining_inputs.verdicts
    if verdicts is not None and len(verdicts):
        display.say(how_many_apply(verdicts, rows.data.manifest[~rows.held_out]))


def _summarise(written: dict[str, Any], settings: MiningSettings, out: Path, display: Display) -> None:
    counts = written["counts"]
    display.say(
        f"Mined {counts['pairs']:,} negatives for {counts['anchors']:,} anchors, "
        f"from {counts['candidates']:,} candidates."
    )
    notes = {
        "held_out": "held-out rows took no part.",
        "copies": "candidates repeat another's content, which counts once.",
        "without_a_positive": "anchors have no positive.",
        "not_in_the_format": f"anchors lack a positive or enough negatives for {settings.format}, "
        f"and are only in {out}{record.PAIRS_SUFFIX}.",
        "escaped_ids": "ids got an apostrophe, lest a spreadsheet run them. Write Parquet to keep them as they are.",
    }
    for name, note in notes.items():
        if counts[name]:
            display.say(f"{counts[name]:,} {note}")
    removed = [f"  {count:>13,}  {FILTER_WORDS[name]}" for name, count in written["removed"].items() if count]
    if removed:
        display.say("\n".join(["Removed by the filters:", *removed]))
    rank = written["median_unfiltered_rank"]
    if rank is not None:
        display.say(f"The median unfiltered rank of what was kept is {rank:,g}.")
    if "recall" in written:
        display.say(
            f"On a sample, the {settings.index} index found {written['recall']:.1%} of what exact search finds."
        )
    for reason, missing_by_anchor in written["shortfalls"].items():
        total = sum(missing_by_anchor.values())
        display.say(
            f"Shortfall of {total:,} in all, at {len(missing_by_anchor):,} of the anchors: {SHORTFALL_WORDS[reason]}."
        )
    display.say(f"Wrote {counts['rows']:,} rows to {out}, and the record to {out}{record.SUFFIX}")
