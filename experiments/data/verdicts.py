"""Reads reviewers' verdicts on pairs, and settles them into one for each pair.

A line is one reviewer's answer about one pair, which it names by the rows' ids. A table of lines has all the `FIELDS`.
A table of settled verdicts has one row for each pair, and at least the columns in `SETTLED`.
"""

from pathlib import Path

import pandas as pd

from hardneg import __version__
from hardneg.experiments.data.audit_hashes import with_hashes_from_beside
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.data.verdict_rows import HASHES, PAIR, content_hashes, following_contents, with_restored_ids
from hardneg.experiments.io.tables import read_table
from hardneg.experiments.io.writing import unescaped
from hardneg.miners import InputError, Relation
from hardneg.miners.errors import choices
from hardneg.miners.relations.labels import normalise_text

FORMAT = 2  # of verdicts.csv. Format 1 ends at `audit`
FIELDS = [*PAIR, "verdict", "reviewer", "role", "audit", *HASHES, "answered_at", "alias", "hardneg_format"]
SETTLED = [*PAIR, "verdict"]
VERDICTS = ("positive", "negative", "unknown")
ROLES = ("model", "person", "adjudicator")  # each outranks those before it
VERDICT_BY_KEY = {"p": "positive", "n": "negative", "u": "unknown"}  # as on the review page
CORPUS = "corpus:"  # begins the id of a candidate that is no row of the manifest
REMOVED = "removed:"  # begins the id of a row that is gone, if another row has taken its id


def read_verdicts(path: Path, data: Dataset) -> pd.DataFrame:
    """Return a file's settled verdicts about `data`, with the hashes of their items where they are known.

    Raises:
        InputError: If the file is bad, or the manifest has no ids.
    """
    return deciding(lines_for(path, data), two_views=data.references is not None)[[*SETTLED, *HASHES]]


def lines_for(path: Path, data: Dataset) -> pd.DataFrame:
    """Return a file's lines, with the ids that their items have in `data`. Lines on rows that are gone do no harm.

    Raises:
        InputError: If the file is bad, or the manifest has no ids.
    """
    manifest = data.manifest
    given = read_lines(path, read_table(path, FIELDS, may_be_empty=True))
    if not manifest.has_ids:
        raise InputError(f"Verdicts are kept by id, so {manifest.source} needs an id column.")
    given = with_hashes_from_beside(given, path)
    given = with_restored_ids(given, manifest.table["id"], path)
    lines = following_contents(given, data)
    if lines.empty:  # kept under ids that no row has, so that the command can say that none of them applies
        return given.assign(**{name: REMOVED + given[name] for name in PAIR})
    return lines


def of_run(verdicts: pd.DataFrame | None, splits: pd.DataFrame, holds_paths: bool) -> pd.DataFrame | None:
    """Return a run's verdicts for use on other tables. An item without a hash gets that of its row's query.

    Args:
        verdicts: The run's settled verdicts, or None.
        splits: The run's rows, each with its `id` and the hash of its query as `content`.
        holds_paths: Whether the queries are files.
    """
    if verdicts is None:
        return None
    hash_by_id = pd.Series(content_hashes("query", holds_paths, splits["content"].to_numpy()), splits["id"], str)
    verdicts = verdicts.reindex(columns=[*SETTLED, *HASHES], fill_value="").astype(str)
    for id_column, hash_column in zip(PAIR, HASHES, strict=True):
        query_hashes = verdicts[id_column].map(hash_by_id).fillna("")
        verdicts[hash_column] = verdicts[hash_column].mask(verdicts[hash_column] == "", query_hashes)
    return verdicts


def read_lines(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Return the lines of a table that have a verdict, in order. A line without a role is a person's.

    Args:
        path: The table's file, for messages.
        table: As `read_table` returns it.

    Raises:
        InputError: If a column is missing, a verdict or a role is bad, or the format is newer than ours.
    """
    for name in SETTLED:
        if name not in table:
            raise InputError(f"{path} has no column {name!r}. {choices(name, table.columns)}")
    table = table.reindex(columns=FIELDS, fill_value="").astype(str)
    table.attrs = {}
    newest = pd.to_numeric(table["hardneg_format"], errors="coerce").max()
    if newest > FORMAT:
        raise InputError(f"{path} has format {newest:g}, and hardneg {__version__} reads up to {FORMAT}. Upgrade it.")
    table = table.assign(
        verdict=table["verdict"].str.lower().replace(VERDICT_BY_KEY),
        role=table["role"].str.lower().replace("", "person"),
    )
    table = table[table["verdict"] != ""]  # the rest are not reviewed yet
    for name, allowed in (("verdict", VERDICTS), ("role", ROLES)):
        _refuse(table, ~table[name].isin(allowed), path, f"{name} must be one of {', '.join(allowed)}.")
    is_own_negative = (table["anchor_id"] == table["candidate_id"]) & (table["verdict"] == "negative")
    _refuse(table, is_own_negative, path, "a row is no negative of itself.")
    return table.assign(reviewer=unescaped(table["reviewer"]))


def unordered(table: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """Return the table with the smaller id of each pair first, if there is one view and so order means nothing."""
    stays = (table["anchor_id"] <= table["candidate_id"]) | two_views
    swapped = {}
    for first, second in (PAIR, HASHES):
        if first in table:
            swapped[first] = table[first].where(stays, table[second])
            swapped[second] = table[second].where(stays, table[first])
    return table.assign(**swapped)


def with_one_name_each(lines: pd.DataFrame) -> pd.DataFrame:
    """Return the lines with one name for each reviewer.

    `Ann` and `ann` are one reviewer, and so is the `alias` under which she exported before she gave a name. All
    adjudicators count as one.
    """
    names = lines["reviewer"].map(normalise_text).astype(str)
    has_alias = lines["alias"] != ""
    names = names.replace(dict(zip(lines["alias"][has_alias], names[has_alias], strict=True)))
    return lines.assign(reviewer=names.mask(lines["role"] == "adjudicator", ""))


def latest(lines: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """Return each reviewer's last line on each pair. Of the adjudicators, only the last one's line is kept."""
    lines = with_one_name_each(unordered(lines, two_views))
    return lines.drop_duplicates([*PAIR, "role", "reviewer"], keep="last")


def deciding(lines: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """Return the line that decides each pair.

    People outrank models, and an adjudicator outranks both. If reviewers of the top rank disagree, the verdict becomes
    `unknown`.
    """
    table = latest(lines, two_views)
    table = table.assign(rank=table["role"].map(ROLES.index))
    table = table[table["rank"] == table.groupby(PAIR)["rank"].transform("max")]
    is_agreed = table.groupby(PAIR)["verdict"].transform("nunique") == 1
    return table.assign(verdict=table["verdict"].where(is_agreed, "unknown")).drop_duplicates(PAIR)


def by_row(verdicts: pd.DataFrame, manifest: Manifest) -> dict[tuple[int, int], Relation]:
    """Return the settled verdicts by their pairs of rows, as `Relations` takes them, if `manifest` has both rows."""
    ids = pd.Index(manifest.table["id"])
    anchors, candidates = (ids.get_indexer(pd.Index(verdicts[name])).tolist() for name in PAIR)
    return {
        (anchor, candidate): Relation[verdict.upper()]
        for anchor, candidate, verdict in zip(anchors, candidates, verdicts["verdict"], strict=True)
        if anchor >= 0 and candidate >= 0
    }


def how_many_apply(verdicts: pd.DataFrame, rows: Manifest) -> str:
    """Return a sentence that says how many of the settled verdicts are about the training `rows`."""
    used = len(by_row(verdicts, rows))
    return f"{used:,} of {len(verdicts):,} reviewed pairs are among the training rows, and are applied."


def as_list(verdicts: pd.DataFrame | None) -> list[list[str]]:
    """Return each pair's two ids and its verdict, sorted, so that two sets of verdicts can be compared."""
    return [] if verdicts is None else sorted(verdicts[SETTLED].to_numpy().tolist())


def _refuse(lines: pd.DataFrame, is_bad: pd.Series, path: Path, message: str) -> None:
    if is_bad.any():
        anchor, candidate = lines.loc[is_bad, PAIR].iloc[0]
        raise InputError(f"{path}, pair ({anchor!r}, {candidate!r}): {message}")
