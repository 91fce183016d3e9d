"""Reviewers' verdicts on pairs, kept by id."""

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
KEYS = {"p": "positive", "n": "negative", "u": "unknown"}  # as on the review page
WORDS = {"verdict": ["positive", "negative", "unknown"], "role": ["model", "person", "adjudicator"]}
CORPUS = "corpus:"  # begins the id of a candidate that is no row of the manifest
REMOVED = "removed:"  # begins the id of a row that is gone, if another row has taken its id


def read_verdicts(path: Path, data: Dataset) -> pd.DataFrame:
    """Return one verdict for each pair that the file names, with the hashes of its items where they are known."""
    return deciding(lines_for(path, data), data.references is not None)[[*SETTLED, *HASHES]]


def lines_for(path: Path, data: Dataset) -> pd.DataFrame:
    """Return a file's lines, with the ids that their items have in `data`. Lines on rows that are gone do no harm.

    Raises:
        InputError: If the file is bad.
    """
    manifest = data.manifest
    given = read_lines(path, read_table(path, FIELDS, may_be_empty=True))
    if not manifest.has_ids:
        raise InputError(f"Verdicts are kept by id, so {manifest.source} needs an id column.")
    given = with_restored_ids(with_hashes_from_beside(given, path), manifest.table["id"], path)
    lines = following_contents(given, data)
    if lines.empty:  # kept under ids that no row has, so that the command can say that none of them applies
        return given.assign(**{name: REMOVED + given[name] for name in PAIR})
    return lines


def of_run(verdicts: pd.DataFrame | None, splits: pd.DataFrame, holds_paths: bool) -> pd.DataFrame | None:
    """Return a run's verdicts for use on other tables. An item without a hash gets that of its row's query."""
    if verdicts is None:
        return None
    hashes = pd.Series(content_hashes("query", holds_paths, splits["content"].to_numpy()), splits["id"], str)
    verdicts = verdicts.reindex(columns=[*SETTLED, *HASHES], fill_value="").astype(str)
    for name, hashed in zip(PAIR, HASHES, strict=True):
        verdicts[hashed] = verdicts[hashed].mask(verdicts[hashed] == "", verdicts[name].map(hashes).fillna(""))
    return verdicts


def read_lines(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """The `FIELDS` of the lines that have a verdict, in order."""
    for name in (*PAIR, "verdict"):
        if name not in table:
            raise InputError(f"{path} has no column {name!r}. {choices(name, table.columns)}")
    table = table.reindex(columns=FIELDS, fill_value="").astype(str)
    table.attrs = {}
    if (newest := pd.to_numeric(table["hardneg_format"], errors="coerce").max()) > FORMAT:
        raise InputError(f"{path} has format {newest:g}, and hardneg {__version__} reads up to {FORMAT}. Upgrade it.")
    table = table.assign(
        verdict=table["verdict"].str.lower().replace(KEYS), role=table["role"].str.lower().replace("", "person")
    )
    table = table[table["verdict"] != ""]  # the rest are not reviewed yet
    for name, words in WORDS.items():
        _refuse(table, ~table[name].isin(words), path, f"{name} must be one of {', '.join(words)}.")
    itself = (table[PAIR[0]] == table[PAIR[1]]) & (table["verdict"] == "negative")
    _refuse(table, itself, path, "a row is no negative of itself.")
    return table.assign(reviewer=unescaped(table["reviewer"]))


def unordered(table: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """With one view, a pair is the same either way round."""
    keep = (table[PAIR[0]] <= table[PAIR[1]]) | two_views
    turned = {}
    for first, second in (PAIR, HASHES):
        if first in table:
            turned[first] = table[first].where(keep, table[second])
            turned[second] = table[second].where(keep, table[first])
    return table.assign(**turned)


def with_one_name_each(lines: pd.DataFrame) -> pd.DataFrame:
    """`Ann` and `ann` are one reviewer, and so is the `alias` under which she exported before she gave a name."""
    names = lines["reviewer"].map(normalise_text).astype(str)
    named = lines["alias"] != ""
    names = names.replace(dict(zip(lines["alias"][named], names[named], strict=True)))
    return lines.assign(reviewer=names.mask(lines["role"] == "adjudicator", ""))


def latest(lines: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """A reviewer's last line on a pair counts, and only the last adjudicator's."""
    lines = with_one_name_each(unordered(lines, two_views))
    return lines.drop_duplicates([*PAIR, "role", "reviewer"], keep="last")


def deciding(lines: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """People outrank models, and an adjudicator outranks both. Equals who disagree make the pair unknown."""
    table = latest(lines, two_views)
    table = table.assign(rank=table["role"].map(WORDS["role"].index))
    table = table[table["rank"] == table.groupby(PAIR)["rank"].transform("max")]
    agreed = table.groupby(PAIR)["verdict"].transform("nunique") == 1
    return table.assign(verdict=table["verdict"].where(agreed, "unknown")).drop_duplicates(PAIR)


def by_row(verdicts: pd.DataFrame, manifest: Manifest) -> dict[tuple[int, int], Relation]:
    """Those verdicts whose rows are both in `manifest`."""
    ids = pd.Index(manifest.table["id"])
    anchors, candidates = (ids.get_indexer(pd.Index(verdicts[name])).tolist() for name in PAIR)
    return {
        (anchor, candidate): Relation[verdict.upper()]
        for anchor, candidate, verdict in zip(anchors, candidates, verdicts["verdict"], strict=True)
        if anchor >= 0 and candidate >= 0
    }


def how_many_apply(verdicts: pd.DataFrame, rows: Manifest) -> str:
    """A sentence that says how many of the verdicts are about the training `rows`."""
    used = len(by_row(verdicts, rows))
    return f"{used:,} of {len(verdicts):,} reviewed pairs are among the training rows, and are applied."


def as_list(verdicts: pd.DataFrame | None) -> list[list[str]]:
    """Each pair's two ids and its verdict, in order."""
    return [] if verdicts is None else sorted(verdicts[SETTLED].to_numpy().tolist())


def _refuse(lines: pd.DataFrame, bad: pd.Series, path: Path, problem: str) -> None:
    for anchor, candidate in lines.loc[bad, PAIR].head(1).itertuples(index=False):
        raise InputError(f"{path}, pair ({anchor!r}, {candidate!r}): {problem}")
