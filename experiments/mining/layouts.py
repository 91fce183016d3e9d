"""Reads the formats of sentence-transformers and FlagEmbedding as manifests."""

import json
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hardneg.experiments.data.manifest import SPLITS
from hardneg.miners import InputError

INPUTS = ("manifest", "pairs", "triplet", "n-tuple", "labeled-pair", "labeled-list", "flag-embedding")
ANCHORS, POSITIVES = ("query", "anchor", "question"), ("reference", "positive", "answer", "passage", "document")
NAMES = (*ANCHORS, *POSITIVES, "negative", "negative_1", "pos", "labels")  # mark a header
OWN = ("id", "label", "split", "role", "site", "lat", "lon", "easting", "northing")  # never an anchor or a positive


@dataclass(frozen=True)
class Converted:
    """A manifest's table. Row i came from the file's row `origins[i]`, out of `records`. `spare` are its negatives."""

    table: pd.DataFrame
    origins: np.ndarray
    records: int
    spare: list[str]
    kind: str = "manifest"
    names: tuple[str, str] = ("query", "reference")
    had_scores: bool = False


def convert(table: pd.DataFrame, source: str, asked: str | None) -> Converted:
    """One row for each anchor and positive, whichever format the table is in."""
    negatives = [name for name in table.columns if re.fullmatch(r"negative(_\d+)?|neg", name)]
    texts = [name for name in table.columns if name not in (*OWN, *negatives, "score", "scores", "labels")]
    kind, origins = asked or _kind(table, texts, negatives, source), np.arange(len(table))
    if kind == "manifest":
        return Converted(table, origins, len(table), [])
    names = ("query", "pos") if kind == "flag-embedding" else _two_texts(texts)
    needed = {"labeled-pair": "label", "labeled-list": "scores" if "scores" in table else "labels"}.get(kind)
    if len(names) < 2 or any(name and name not in table for name in (*names, needed)):
        raise InputError(
            f"Cannot read {source} as {kind}, with the columns {', '.join(table.columns)}. Name the two texts with "
            "--column query=NAME --column reference=NAME, or choose another --input-format."
        )

    listed = [table[name].map(lambda c, name=name: _list(c, source) if name == "neg" else [c]) for name in negatives]
    positives: list[list[str]] = [[cell] for cell in table[names[1]]]
    if kind == "flag-embedding":
        positives = [[text for text in _list(cell, source) if text] or [""] for cell in table["pos"]]
    elif needed:
        documents = positives if kind == "labeled-pair" else [_list(cell, source) for cell in table[names[1]]]
        marks = [_marks(cell, len(row), needed, source) for cell, row in zip(table[needed], documents, strict=True)]
        pairs = [list(zip(*row, strict=True)) for row in zip(documents, marks, strict=True)]
        positives = [[text for text, positive in row if positive] for row in pairs]
        listed = [pd.Series([[text for text, positive in row if not positive] for row in pairs])]

    origins = np.repeat(origins, [len(row) for row in positives])
    stale = [*names, *negatives, "score", "scores", "labels", "pos_scores", "neg_scores", needed]
    rows = table.drop(columns=stale, errors="ignore").iloc[origins].reset_index(drop=True)
    rows = rows.assign(query=table[names[0]].to_numpy()[origins], reference=[t for row in positives for t in row])
    if "id" in rows and kind in ("flag-embedding", "labeled-list"):
        place = pd.Series(origins).groupby(origins).cumcount()
        rows["id"] = rows["id"].where(place == 0, rows["id"] + "#" + (place + 1).astype(str))
    keep = ~rows.duplicated().to_numpy() | (kind != "triplet")  # a triplet file repeats a pair for each negative
    spelled = [table.attrs.get("spelled", {}).get(name, name) for name in names]
    if not keep.any():
        raise InputError(f"{source} has no positive pair.")
    own = (spelled[0], "positive" if kind == "flag-embedding" else spelled[1])
    training = table["split"].str.lower().map(SPLITS) == "train" if "split" in table else slice(None)
    spare = list(dict.fromkeys(text for column in listed for row in column[training] for text in row if text))
    return Converted(
        rows[keep].reset_index(drop=True), origins[keep], len(table), spare, kind, own, "neg_scores" in table
    )


def _two_texts(texts: list[str]) -> tuple[str, ...]:
    """By name if they have the usual ones. Else by position, as the trainer takes them, if there are just two."""
    named = [next((name for name in usual if name in texts), None) for usual in (ANCHORS, POSITIVES)]
    rest = [name for name in texts if name not in named]
    return tuple(name or rest.pop(0) for name in named) if all(named) or len(texts) == 2 else ()


def _kind(table: pd.DataFrame, texts: list[str], negatives: list[str], source: str) -> str:
    if "pos" in table and "query" in table and "reference" not in table:
        return "flag-embedding"
    if negatives and len(texts) > 1:
        return "triplet" if negatives == ["negative"] else "n-tuple"
    if not (names := _two_texts(texts)):
        return "manifest"
    if ("labels" in table or "scores" in table) and table[names[1]].str.startswith("[").all():
        return "labeled-list"
    own, bare = names == ("query", "reference"), len(table.columns) == 3
    named = (names[0] in ANCHORS and names[1] in POSITIVES) or (len(table.columns) == 2 and names[0] != "query")
    if "score" in table and (named or bare) and table[names[0]].duplicated().any():
        raise InputError(
            f"{source} has a score in place of a label, so its positives cannot be told from its negatives. "
            "Add a label of 1 or 0 or, if every row is a positive pair, pass --input-format pairs."
        )
    if "label" in table and (named or bare) and set(table["label"].str.removesuffix(".0")) <= {"0", "1"}:
        mixed = table.groupby(names[0])["label"].nunique().drop("", errors="ignore").max() > 1
        if mixed or (named and not own):
            return "labeled-pair"
    return "pairs" if named and not own else "manifest"


def _list(cell: str, source: str) -> list[str]:
    """A cell that is no list is one text."""
    try:
        found = json.loads(cell) if cell.startswith("[") else None
    except ValueError:
        found = None
    if found and any(isinstance(item, dict | list) for item in found):
        raise InputError(f"{source}: a list of documents must hold texts, not {cell[:60]}.")
    if found is not None and all(isinstance(item, str | None) for item in found):
        return [(item or "").strip() for item in found]
    return [cell] if cell else []


def _marks(cell: str, count: int, column: str, source: str) -> list[bool]:
    if column == "scores":  # the positive comes first
        return [at == 0 for at in range(count)]
    marks = [mark.removesuffix(".0") for mark in re.findall(r'[^\[\],"\s]+', cell)]
    if len(marks) != count or set(marks) - {"0", "1"}:
        raise InputError(f"{source}: {column} must hold a 1 or a 0 for each document, not {cell[:60]!r}.")
    return [mark == "1" for mark in marks]
