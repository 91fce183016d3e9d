"""`hardneg mine`, from the order to the summary."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from hardneg.experiments.data.verdicts import how_many_apply
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.mining import record
from hardneg.experiments.mining.blocks import BlockSearch
from hardneg.experiments.mining.inputs import CACHE, MiningInputs
from hardneg.experiments.mining.output import MiningOutput
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.miners import InputError
from hardneg.orchestration.display import Display
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.ray import jobs

FILTERS = {
    "positive": "positives, by the rule for pairs",
    "unknown": "unknown pairs, by the rule for pairs",
    "margin": "above the margin",
    "band": "outside the band",
    "max_score": "above --max-score",
    "min_score": "lists ended by --min-score",
    "rank_window": "before --min-rank",
    "per_identity": "over the cap per identity",
}
REASONS = {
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
    asked: MiningSettings | record.MiningRecord, out: str, workers: int, overwrite: bool, display: Display
) -> None:
    order, earlier = (asked, None) if isinstance(asked, MiningSettings) else (asked.order, asked)
    path = Storage(out).on_disk()
    if jobs.is_temporary(path):
        raise InputError(f"{out} would land in the job's temporary folder, and be lost. Give --out a path that lasts.")
    output, spread = MiningOutput(path, order), None
    with ExitStack() as stack:
        stack.enter_context(output.claimed(overwrite))
        if workers:
            from hardneg.orchestration.ray.executor import RayExecutor

            spread = RayExecutor(workers, stack, display)
        try:
            display.status("reading the data")
            load = earlier.problem if earlier else partial(MiningInputs.load, order, path.parent)
            problem = load(display.steps, spread=spread, check=output.check)
            if (read := problem.source.converted).kind != "manifest":
                display.say(
                    f"Read {order.manifest} as {read.kind}: anchors in {read.names[0]}, positives in {read.names[1]}."
                )
            if problem.verdicts is not None and len(problem.verdicts):
                display.say(how_many_apply(problem.verdicts, problem.source.data.manifest[~problem.source.held_out]))
            blocks = BlockSearch(problem, output.work)
            if order.format != "pairs" and (blocks.positives < 0).all():
                raise InputError(f"--format {order.format} needs positives: give --references, or shared labels.")
            if blocks.done:
                display.say(f"Resuming after {len(blocks.done):,} of {len(blocks.spans):,} blocks.")
            mined = blocks.mine(spread, display.steps)
            display.status("writing")
            written = output.write(problem, blocks, mined)
        except (KeyboardInterrupt, WorkerError) as error:
            error.add_note("The same command goes on from here.")
            raise
    _summarise(written, order, Path(out), display)
    if order.model:
        folder = earlier.path.parent if earlier else Path(out).parent
        display.say(f"The vectors are cached in {folder / CACHE}, which you may delete.")
    if earlier and earlier.path.name.endswith("".join(path.suffixes) + record.SUFFIX):
        same = written["sha256"] == earlier.content["sha256"]
        display.say(f"The output {'is identical to' if same else 'differs from'} the one that the record describes.")


def _summarise(written: dict[str, Any], order: MiningSettings, out: Path, display: Display) -> None:
    counts, say = written["counts"], display.say
    say(
        f"Mined {counts['pairs']:,} negatives for {counts['anchors']:,} anchors, "
        f"from {counts['candidates']:,} candidates."
    )
    notes = {
        "held_out": "held-out rows took no part.",
        "copies": "candidates repeat another's content, which counts once.",
        "without_a_positive": "anchors have no positive.",
        "not_in_the_format": f"anchors lack a positive or enough negatives for {order.format}, "
        f"and are only in {out}{record.PAIRS}.",
        "escaped_ids": "ids got an apostrophe, lest a spreadsheet run them. Write Parquet to keep them as they are.",
    }
    for name, note in notes.items():
        if counts[name]:
            say(f"{counts[name]:,} {note}")
    if removed := [f"  {count:>13,}  {FILTERS[name]}" for name, count in written["removed"].items() if count]:
        say("\n".join(["Removed by the filters:", *removed]))
    if (rank := written["median_unfiltered_rank"]) is not None:
        say(f"The median unfiltered rank of what was kept is {rank:,g}.")
    if "recall" in written:
        say(f"On a sample, the {order.index} index found {written['recall']:.1%} of what exact search finds.")
    for reason, missing in written["shortfalls"].items():
        say(f"Shortfall of {sum(missing.values()):,} in all, at {len(missing):,} of the anchors: {REASONS[reason]}.")
    say(f"Wrote {counts['rows']:,} rows to {out}, and the record to {out}{record.SUFFIX}")
