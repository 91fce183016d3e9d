"""Random relations, and the same rule written pair by pair."""

import math

import numpy as np

from hardneg.miners import NEGATIVE, POSITIVE, UNKNOWN, Places, Relations


def random_columns(seed, size=60, two_views=None):
    rng = np.random.default_rng(seed)
    two_views = bool(rng.integers(2)) if two_views is None else two_views

    def holed(values, empty):
        return [empty if rng.random() < 0.1 else value for value in values.tolist()]

    columns = {"size": size, "two_views": two_views, "positive_within": 10, "negative_beyond": 25}
    if rng.random() < 0.7 or not two_views:
        columns["labels"] = holed(rng.integers(size // 3, size=size), None)
    if rng.random() < 0.7:
        x, y = holed(rng.integers(120, size=size), math.nan), rng.integers(60, size=size)
        columns["places"] = Places.from_metres(x, y, holed(rng.integers(2, size=size), "") if seed % 2 else None)
    if rng.random() < 0.7:
        columns["query_content"] = rng.integers(size, size=size).tolist()
        columns["reference_content"] = rng.integers(size // 2, 2 * size, size=size).tolist() if two_views else None
    pairs = [(int(i), int(j)) for i, j in rng.integers(size, size=(20, 2)) if i < j]
    columns["verdicts"] = {pair: [NEGATIVE, UNKNOWN, POSITIVE][rng.integers(3)] for pair in pairs}
    return columns


def random_relations(seed, **options):
    return Relations(**random_columns(seed, **options))


def plain_relation(columns, i, j):
    two_views, verdicts = columns["two_views"], columns["verdicts"]
    if i == j:
        return POSITIVE if two_views else UNKNOWN
    for pair in [(i, j)] if two_views else [(i, j), (j, i)]:
        if pair in verdicts:
            return verdicts[pair]
    said = []
    if labels := columns.get("labels"):
        said.append("empty" if None in (labels[i], labels[j]) else "same" if labels[i] == labels[j] else "apart")
    if (places := columns.get("places")) is not None:
        metres, sites = math.dist(places.points[i], places.points[j]), places.sites[[i, j]]
        if -1 in sites or (math.isnan(metres) and sites[0] == sites[1]):
            said.append("empty")
        else:
            said.append("apart" if sites[0] != sites[1] or metres > 25 else "same" if metres <= 10 else "between")
    if queries := columns.get("query_content"):
        if not two_views:
            said.append("between" if queries[i] == queries[j] else "")
        else:
            references = columns["reference_content"]
            rows = [{*row} for row in zip(queries, references, strict=True)]
            said.append("same" if queries[i] == references[j] or {queries[i], references[j]} in rows else "")
    if "same" in said:
        return POSITIVE
    if "between" in said or ("empty" in said and "apart" not in said):
        return UNKNOWN
    return columns.get("otherwise", NEGATIVE)
