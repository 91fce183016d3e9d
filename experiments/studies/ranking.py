"""A sweep's outcome."""

import json
from typing import Any

import pandas as pd

from hardneg.experiments.io.writing import escaped
from hardneg.experiments.studies.state import StudyState, Trial
from hardneg.miners import InputError

ORDER = ("done", "stopped", "failed", "unfinished")


def ranked(ledger: StudyState) -> list[Trial]:
    """Best first, by validation score. Trials that ran to their end come before those that did not."""
    trials = sorted(ledger.trials, key=lambda trial: (ORDER.index(trial.status), -max(trial.scores, default=0)))
    if trials[0].status == "failed":
        raise InputError(f"Every trial failed. Trial {trials[0].number}: {trials[0].error}")
    return trials


def shown(value: Any) -> str:
    """A setting as it would be typed."""
    return value if isinstance(value, str) else json.dumps(value)


def described(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in settings.items())


def rows(ledger: StudyState) -> list[dict[str, Any]]:
    return [
        {"trial": trial.number}
        | {key: shown(value) for key, value in trial.settings.items()}
        | {f"val/{ledger.metric}": round(trial.score, 4) if trial.scores else "", "epochs_run": len(trial.scores)}
        | {"seconds": round(trial.seconds, 1), "status": trial.status, "error": trial.error}
        for trial in ranked(ledger)
    ]


def to_csv(ledger: StudyState) -> bytes:
    table = pd.DataFrame(rows(ledger)).astype(str)
    return table.apply(escaped).to_csv(index=False).encode()
