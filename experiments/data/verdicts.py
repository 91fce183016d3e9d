"""Reviewers' verdicts on pairs, kept by id."""

from pathlib import Path

import pandas as pd

from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.data.tables import read_table
from hardneg.miners import InputError, Relation
from hardneg.miners.errors import choices

PAIR = ["anchor_id", "candidate_id"]
WORDS = {"verdict": ["positive", "negative", "unknown"], "role": ["model", "person", "adjudicator"]}


def read_verdicts(path: Path, manifest: Manifest, two_views: bool) -> pd.DataFrame:
    """One verdict for each pair that the file names.

    A reviewer's last line counts. People outrank models, and the last adjudicator outranks both. Equals who
    disagree make the pair unknown.
    """
    table = read_table(path, [*PAIR, "verdict", "reviewer", "role"])
    for name in (*PAIR, "verdict"):
        if name not in table:
            raise InputError(f"{path} has no column {name!r}. {choices(name, table.columns)}")
    if not manifest.has_ids:
        raise InputError(f"Verdicts are kept by id, so {manifest.source} needs an id column.")
    table = table.assign(reviewer=table.get("reviewer", ""), role=table.get("role", ""))
    table = table.assign(verdict=table["verdict"].str.lower(), role=table["role"].str.lower().replace("", "person"))
    table = table[table["verdict"] != ""]  # not reviewed yet

    def refuse(bad: pd.Series, problem: str) -> None:
        for anchor, candidate in table.loc[bad, PAIR].head(1).itertuples(index=False):
            raise InputError(f"{path}, pair ({anchor!r}, {candidate!r}): {problem}")

    for name, words in WORDS.items():
        refuse(~table[name].isin(words), f"{name} must be one of {', '.join(words)}.")
    for name in PAIR:
        refuse(~table[name].isin(manifest.table["id"]), f"{manifest.source} has no row with this {name}.")
    refuse((table[PAIR[0]] == table[PAIR[1]]) & (table["verdict"] == "negative"), "a row is no negative of itself.")

    if not two_views:
        table = table.assign(anchor_id=table[PAIR].min(axis=1), candidate_id=table[PAIR].max(axis=1))
    table = table.assign(rank=table["role"].map(WORDS["role"].index))
    table = table.assign(reviewer=table["reviewer"].mask(table["role"] == "adjudicator", ""))
    table = table.drop_duplicates([*PAIR, "role", "reviewer"], keep="last")
    table = table[table["rank"] == table.groupby(PAIR)["rank"].transform("max")]
    agreed = table.groupby(PAIR)["verdict"].transform("nunique") == 1
    return table.assign(verdict=table["verdict"].where(agreed, "unknown")).drop_duplicates(PAIR)[[*PAIR, "verdict"]]


def by_row(verdicts: pd.DataFrame, manifest: Manifest) -> dict[tuple[int, int], Relation]:
    """Those verdicts whose rows are both in `manifest`."""
    rows = {name: row for row, name in enumerate(manifest.column("id"))}
    return {
        (rows[anchor], rows[candidate]): Relation[verdict.upper()]
        for anchor, candidate, verdict in verdicts.itertuples(index=False)
        if anchor in rows and candidate in rows
    }
