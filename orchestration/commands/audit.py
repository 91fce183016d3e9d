"""The steps of `hardneg audit`, and what they print."""

import shlex
from pathlib import Path

from hardneg.experiments.audit import findings, folder
from hardneg.experiments.audit.findings import spelled
from hardneg.experiments.audit.folder import Audit
from hardneg.experiments.audit.judge import ask
from hardneg.experiments.audit.start import start
from hardneg.experiments.config import parts
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.mining.record import MiningRecord
from hardneg.miners import InputError
from hardneg.orchestration.display import Display


def draw(mined: str, out: str, budget: int, share: float, seed: int, family: str | None, display: Display) -> None:
    if budget > folder.MOST:
        raise InputError(f"An audit holds at most {folder.MOST:,} pairs. Lower --budget.")
    display.status("looking for suspects")
    audit = start(Storage(out), MiningRecord.read(mined), budget, share, seed, family, display.progress)
    counts = audit.pairs["drawn"].value_counts()
    display.say(
        f"Drew {counts.get('random', 0):,} of the {audit.content['mined_pairs']:,} mined pairs at random, and "
        f"{counts.get('suspect', 0):,} suspects.\n"
        f"Give reviewers {Path(out, folder.PAGE)} or {Path(out, folder.SHEET)}, "
        f"and add what they send back with: hardneg audit add {shlex.quote(out)} FILE"
    )


def add(location: str, files: list[Path], reviewer: str | None, role: str | None, display: Display) -> None:
    for file in files:
        display.say(f"Added {Audit.open(location).add(file, reviewer, role):,} new verdicts from {file}")
    report(location, display)


def judge(location: str, name: str, display: Display) -> None:
    audit = Audit.open(location)
    if not callable(function := parts.own(name, "The judge")):
        raise InputError(f"The judge {name} must be a function of an anchor and a candidate.")
    display.say(f"Added {ask(audit, name, function, display.steps):,} model-labelled verdicts from {name}")
    report(location, display)


def report(location: str, display: Display) -> None:
    result, say = findings.report(Audit.open(location)), display.say
    by_models = f", of which {result['model_labelled']:,} are model-labelled" * bool(result["model_labelled"])
    say(f"{result['reviewed']:,} of {result['drawn']:,} pairs have a verdict{by_models}.")
    say(f"False negatives in the random sample: {spelled(result['false_negatives'])}")
    for name, found in result["by_hardness"].items():
        if found["of"]:
            say(f"  {name}: {spelled(found)}")
    lines = {
        "Suspects that are in fact positive": result["suspects"]["all"],
        "People disagree": result["disagreement"],
        "Positive after adjudication": result["positive_after_adjudication"],
    }
    for name, found in lines.items():
        if found["of"]:
            say(f"{name}: {spelled(found)}")
    if result["open_disputes"]:
        say(f"{result['open_disputes']:,} disputes are unknown until {Path(location, folder.DISPUTES)} is answered.")
    if result["held_out_verdicts"]:
        say(f"{result['held_out_verdicts']:,} verdicts are about held-out rows. They are kept, and change no test set.")
    ledger = shlex.quote(str(Path(location, folder.LEDGER)))
    say(
        f"Report: {Path(location, folder.REPORT)}\n"
        f"Next: hardneg mine ... --verdicts {ledger}, or hardneg train ... data.verdicts={ledger}"
    )
