"""Runs the steps of `hardneg audit`, and prints their results."""

import shlex
from pathlib import Path

from hardneg.experiments.audit import findings, folder
from hardneg.experiments.audit.findings import describe_proportion
from hardneg.experiments.audit.folder import Audit
from hardneg.experiments.audit.judge import ask
from hardneg.experiments.audit.start import start
from hardneg.experiments.config import parts
from hardneg.experiments.data.audit_hashes import AUDIT_LEDGER
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.mining.record import MiningRecord
from hardneg.miners import InputError
from hardneg.orchestration.display import Display


def draw(
    mined: str, out: str, budget: int, random_share: float, seed: int, family: str | None, display: Display
) -> None:
    """Start an audit, and say what to give the reviewers.

    Args:
        mined: The mined file, or its record.
        out: The audit's folder.
        budget: The most pairs to draw.
        random_share: The share of them that is drawn at random. The rest are suspects.
        seed: Decides the draw.
        family: The column that groups identities, or None for `family`.
        display: Gets the progress and the result.

    Raises:
        InputError: If the budget is too large, or the mined file cannot be audited.
    """
    if budget > folder.MOST_PAIRS:
        raise InputError(f"An audit holds at most {folder.MOST_PAIRS:,} pairs. Lower --budget.")
    display.status("looking for suspects")
    audit = start(Storage(out), MiningRecord.read(mined), budget, random_share, seed, family, display.progress)
    counts = audit.pairs["drawn"].value_counts()
    display.say(
        f"Drew {counts.get('random', 0):,} of the {audit.record['mined_pairs']:,} mined pairs at random, and "
        f"{counts.get('suspect', 0):,} suspects.\n"
        f"Give reviewers {Path(out, folder.PAGE)} or {Path(out, folder.SHEET)}, "
        f"and add what they send back with: hardneg audit add {shlex.quote(out)} FILE"
    )


def add(location: str, files: list[Path], reviewer: str | None, role: str | None, display: Display) -> None:
    """Add reviewers' files to an audit, and report.

    Args:
        location: The audit's folder.
        files: The review page's exports, or filled-in sheets.
        reviewer: The name for the lines that have none. With None, each file counts as a reviewer of its own.
        role: If given, the role for every line.
        display: Gets the result.

    Raises:
        InputError: If a file is bad. Those before it are added.
    """
    audit = Audit.open(location)
    for file in files:
        count = audit.add(file, reviewer, role)
        display.say(f"Added {count:,} new verdicts from {file}")
    report(location, display)


def judge(location: str, name: str, display: Display) -> None:
    """Have the function `name`, as in `module:function`, review the audit in the folder `location`, and report.

    Raises:
        InputError: If there is no such function, or it fails.
    """
    audit = Audit.open(location)
    function = parts.own(name, "The judge")
    if not callable(function):
        raise InputError(f"The judge {name} must be a function of an anchor and a candidate.")
    count = ask(audit, name, function, display.steps)
    display.say(f"Added {count:,} model-labelled verdicts from {name}")
    report(location, display)


def report(location: str, display: Display) -> None:
    """Write the report of the audit in the folder `location`, and print its main figures and the next step."""
    result = findings.report(Audit.open(location))
    by_models = f", of which {result['model_labelled']:,} are model-labelled" if result["model_labelled"] else ""
    display.say(f"{result['reviewed']:,} of {result['drawn']:,} pairs have a verdict{by_models}.")
    display.say(f"False negatives in the random sample: {describe_proportion(result['false_negatives'])}")
    proportions = {f"  {third}": proportion for third, proportion in result["by_hardness"].items()}
    proportions["Suspects that are in fact positive"] = result["suspects"]["all"]
    proportions["People disagree"] = result["disagreement"]
    proportions["Positive after adjudication"] = result["positive_after_adjudication"]
    for caption, proportion in proportions.items():
        if proportion["of"]:
            display.say(f"{caption}: {describe_proportion(proportion)}")
    if result["open_disputes"]:
        disputes = Path(location, folder.DISPUTES)
        display.say(f"{result['open_disputes']:,} disputes are unknown until {disputes} is answered.")
    if result["held_out_verdicts"]:
        display.say(
            f"{result['held_out_verdicts']:,} verdicts are about held-out rows. They are kept, and change no test set."
        )
    ledger = shlex.quote(str(Path(location, AUDIT_LEDGER)))
    display.say(
        f"Report: {Path(location, folder.REPORT)}\n"
        f"Next: hardneg mine ... --verdicts {ledger}, or hardneg train ... data.verdicts={ledger}"
    )
