"""Ranks a sweep's trials, and writes them out as text and as a table."""

import json
from typing import Any

import pandas as pd

from hardneg.experiments.io.writing import escaped
from hardneg.experiments.studies.state import StudyState, Trial
from hardneg.miners import InputError

STATUS_ORDER = ("done", "stopped", "failed", "unfinished")


def ranked(state: StudyState) -> list[Trial]:
    """Return the trials by validation score, best first. Those that ran to their end come before those that did not.

    Raises:
        InputError: If every trial failed.
    """

    def rank(trial: Trial) -> tuple[int, float]:
        return STATUS_ORDER.index(trial.status), -max(trial.scores, default=0)

    trials = sorted(state.trials, key=rank)
    best = trials[0]
    if best.status == "failed":
        raise InputError(f"Every trial failed. Trial {best.number}: {best.error}")
    return trials


def format_value(value: Any) -> str:
    """Return a setting's value as a user would type it."""
    return value if isinstance(value, str) else json.dumps(value)


def format_settings(settings: dict[str, Any]) -> str:
    """Return settings as a user would type them, such as `planner.k=8 epochs=3`."""
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def table_rows(state: StudyState) -> list[dict[str, Any]]:
    """Return a row for each trial, best first, with its number, its settings, its score and how it ended."""
    rows = []
    for trial in ranked(state):
        row: dict[str, Any] = {"trial": trial.number}
        for key, value in trial.settings.items():
            row[key] = format_value(value)
        row[f"val/{state.metric}"] = round(trial.score, 4) if trial.scores else ""
        row["epochs_run"] = len(trial.scores)
        row["seconds"] = round(trial.seconds, 1)
        row["status"] = trial.status
        row["error"] = trial.error
        rows.append(row)
    return rows


def to_csv(state: StudyState) -> bytes:
    """Return the content of `trials.csv`. Text that a spreadsheet would take for a formula is escaped."""
    table = pd.DataFrame(table_rows(state)).astype(str)
    return table.apply(escaped).to_csv(index=False).encode()
