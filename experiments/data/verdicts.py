"""Reviewers' verdicts on pairs, kept by id."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.data.tables import read_table
from hardneg.experiments.data.writing import unescaped
from hardneg.miners import InputError, Relation
from hardneg.miners.errors import choices

PAIR = ["anchor_id", "candidate_id"]
FIELDS = [*PAIR, "verdict", "reviewer", "role", "audit"]
KEYS = {"p": "positive", "n": "negative", "u": "unknown"}  # as on the review page
WORDS = {"verdict": ["positive", "negative", "unknown"], "role": ["model", "person", "adjudicator"]}
CORPUS = "corpus:"  # begins the id of a candidate that is no row of the manifest


def read_verdicts(path: Path, manifest: Manifest, two_views: bool) -> pd.DataFrame:
    """One verdict for each pair that the file names."""
    lines = read_lines(path, read_table(path, FIELDS, may_be_empty=True))
    if not manifest.has_ids:
        raise InputError(f"Verdicts are kept by id, so {manifest.source} needs an id column.")
    return settled(with_known_ids(lines, path, manifest.table["id"], manifest.source), two_views)


def read_lines(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """The `FIELDS` of the lines that have a verdict, in order."""
    for name in (*PAIR, "verdict"):
        if name not in table:
            raise InputError(f"{path} has no column {name!r}. {choices(name, table.columns)}")
    table = table.reindex(columns=FIELDS, fill_value="").astype(str)
    table = table.assign(
        verdict=table["verdict"].str.lower().replace(KEYS), role=table["role"].str.lower().replace("", "person")
    )
    table = table[table["verdict"] != ""]  # the rest are not reviewed yet
    for name, words in WORDS.items():
        _refuse(table, ~table[name].isin(words), path, f"{name} must be one of {', '.join(words)}.")
    itself = (table[PAIR[0]] == table[PAIR[1]]) & (table["verdict"] == "negative")
    _refuse(table, itself, path, "a row is no negative of itself.")
    return table.assign(reviewer=unescaped(table["reviewer"]))


def with_known_ids(lines: pd.DataFrame, path: Path, ids: Collection[str], source: str) -> pd.DataFrame:
    """Takes off the apostrophe that kept an id from running as a formula.

    An audit has checked the ids of the lines that it wrote, so their rows may since have left the manifest.
    """
    for name in PAIR:
        plain = unescaped(lines[name])
        lines = lines.assign(**{name: plain.where(plain.isin(ids), lines[name])})
        known = lines[name].isin(ids) | lines[name].str.startswith(CORPUS)
        if "audit" in lines and known.any():
            known |= lines["audit"] != ""
        _refuse(lines, ~known, path, f"{source} has no row with this {name}.")
    return lines


def unordered(table: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """With one view, a pair is the same either way round."""
    first, second = (table[name] for name in PAIR)
    keep = (first <= second) | two_views
    return table.assign(anchor_id=first.where(keep, second), candidate_id=second.where(keep, first))


def latest(lines: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """A reviewer's last line on a pair counts, and only the last adjudicator's."""
    lines = unordered(lines, two_views)
    lines = lines.assign(reviewer=lines["reviewer"].mask(lines["role"] == "adjudicator", ""))
    return lines.drop_duplicates([*PAIR, "role", "reviewer"], keep="last")


def deciding(lines: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """People outrank models, and an adjudicator outranks both. Equals who disagree make the pair unknown."""
    table = latest(lines, two_views)
    table = table.assign(rank=table["role"].map(WORDS["role"].index))
    table = table[table["rank"] == table.groupby(PAIR)["rank"].transform("max")]
    agreed = table.groupby(PAIR)["verdict"].transform("nunique") == 1
    return table.assign(verdict=table["verdict"].where(agreed, "unknown")).drop_duplicates(PAIR)


def settled(lines: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    return deciding(lines, two_views)[[*PAIR, "verdict"]]


def by_row(verdicts: pd.DataFrame, manifest: Manifest) -> dict[tuple[int, int], Relation]:
    """Those verdicts whose rows are both in `manifest`."""
    ids = pd.Index(manifest.table["id"])
    anchors, candidates = (ids.get_indexer(pd.Index(verdicts[name])).tolist() for name in PAIR)
    return {
        (anchor, candidate): Relation[verdict.upper()]
        for anchor, candidate, verdict in zip(anchors, candidates, verdicts["verdict"], strict=True)
        if anchor >= 0 and candidate >= 0
    }


def _refuse(lines: pd.DataFrame, bad: pd.Series, path: Path, problem: str) -> None:
    for anchor, candidate in lines.loc[bad, PAIR].head(1).itertuples(index=False):
        raise InputError(f"{path}, pair ({anchor!r}, {candidate!r}): {problem}")
