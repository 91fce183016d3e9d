"""Chooses the pairs to review: a random sample for the rate and, apart from it, the suspects."""

from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data.verdict_rows import PAIR, with_restored_ids
from hardneg.experiments.io.tables import read_table
from hardneg.experiments.mining.inputs import MiningInputs
from hardneg.experiments.mining.record import MiningRecord
from hardneg.miners import NEGATIVE, Embeddings, InputError
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.negatives.neighbours import NegativeSearch
from hardneg.miners.negatives.positive_scores import nearest_positives, pair_scores

SIGNS = ("closer_than_positive", "near_duplicate", "mutual")
HARDNESS = ("hardest third", "middle third", "easiest third")
ANCHORS, CLOSEST = 50_000, 3  # suspects are sought among the closest few negatives of at most this many anchors
NEAR = 0.25  # a near-duplicate's distance, as a share of the usual distance to a close negative
SUPPLIERS = 20


def mined_pairs(record: MiningRecord, problem: MiningInputs) -> pd.DataFrame:
    """Each mined pair's `anchor` and `candidate` rows, `score`, `positive_score` and `hardness`."""
    path, manifest = record.pairs_file(), problem.source.data.manifest
    if not record.content["counts"]["pairs"]:
        raise InputError(f"{path} holds no pairs to audit.")
    table = pd.read_parquet(path) if path.suffix == ".parquet" else read_table(path, ["anchor_id", "negative_id"])
    table = with_restored_ids(table.rename(columns={"negative_id": PAIR[1]}), manifest.table["id"], path)
    rows = [pd.Index(manifest.table["id"]).get_indexer(pd.Index(table[name])) for name in PAIR]
    pairs = pd.DataFrame({"anchor": rows[0], "candidate": rows[1]})
    pairs = pairs.assign(**{name: pd.to_numeric(table[name]).astype(float) for name in ("score", "positive_score")})
    third = (3 * (pairs["score"].rank(ascending=False, method="first") - 1) // len(pairs)).astype(int)
    return pairs.assign(hardness=pd.Categorical.from_codes(third, categories=pd.Index(HARDNESS)))


def draw(problem: MiningInputs, pairs: pd.DataFrame, budget: int, random_share: float, seed: int) -> pd.DataFrame:
    """At most `budget` pairs, shuffled. If either kind runs out, the other takes up its share."""
    rng, two_views = np.random.default_rng(seed), problem.relations.two_views
    sample = pairs.iloc[rng.choice(len(pairs), min(len(pairs), 2 * budget), replace=False)]
    sample = sample[~_keys(sample, two_views).duplicated()].head(budget).assign(drawn="random")
    first = round(budget * random_share)
    suspects = _suspects(problem, rng).assign(drawn="suspect") if first < budget else sample.head(0)
    chosen = pd.concat([sample.head(first), suspects], ignore_index=True)
    chosen = chosen[~_keys(chosen, two_views).duplicated()].head(budget)
    # The sample stays a prefix of one random order, and so stays fair, even where it takes over a suspect.
    for _, row in sample.iloc[first:].iterrows() if len(chosen) < budget else ():
        chosen = pd.concat([chosen, row.to_frame().T.astype(sample.dtypes)], ignore_index=True)
        chosen = chosen[~_keys(chosen, two_views).duplicated(keep="last")]
        if len(chosen) == budget:
            break
    return chosen.iloc[rng.permutation(len(chosen))].reset_index(drop=True)


def suppliers(problem: MiningInputs, pairs: pd.DataFrame, columns: list[str]) -> dict[str, list[dict[str, Any]]]:
    """For each column, the values that are the negative in most pairs."""
    found = {}
    for column in columns:
        codes, values = pd.factorize(problem.source.data.manifest.table[column])
        negative, anchor = (np.bincount(codes[pairs[end]], minlength=len(values)) for end in ("candidate", "anchor"))
        found[column] = [
            {"value": values[at], "as_negative": int(negative[at]), "as_anchor": int(anchor[at])}
            | {"share": negative[at] / len(pairs)}
            for at in np.argsort(-negative, kind="stable")[:SUPPLIERS]
            if negative[at]
        ]
    return found


def _keys(pairs: pd.DataFrame, ordered: bool, names: np.ndarray | None = None) -> pd.DataFrame:
    ends = pairs[["anchor", "candidate"]].to_numpy(np.int64)
    ends = ends if names is None else names[ends]
    return pd.DataFrame(ends if ordered else np.sort(ends, axis=1), pairs.index)


def _suspects(problem: MiningInputs, rng: np.random.Generator) -> pd.DataFrame:
    """The closest negatives that show a sign and have no verdict, likeliest first.

    No filter applies: a margin keeps the worst of them out of the mined file, but training still meets them.
    """
    source, relations, table = problem.source, problem.relations, problem.table
    anchors, candidate_set = (
        np.sort(rng.permutation(source.anchors)[:ANCHORS]),
        CandidateSet.of(relations, source.candidates),
    )
    search = NegativeSearch(
        candidate_set, table.references[candidate_set.rows], table.metric, problem.order.index
    ).search
    found = search(anchors, table.queries[anchors], CLOSEST)[0]
    positives, positive_scores = nearest_positives(table, relations, anchors, source.candidates)
    at, place = np.nonzero(found.columns >= 0)
    a, c, score = anchors[at], candidate_set.rows[found.columns[at, place]], found.scores[at, place].astype(float)

    # With two views, a candidate is a near-duplicate of the anchor's own reference.
    like = positives[at] if relations.two_views else a
    metric: Any = "euclidean" if table.metric == "euclidean" else "cosine"
    likeness = pair_scores(Embeddings(table.references, table.references, metric), np.where(like < 0, c, like), c)
    distance = np.where(like < 0, np.inf, -likeness if metric == "euclidean" else np.sqrt(np.abs(2 - 2 * likeness)))
    usual = np.median(distance[like >= 0]) if (like >= 0).any() else 0
    size, judged = len(relations), relations.verdicts.pairs
    signs = score > positive_scores[at], distance <= NEAR * usual, np.isin(c * size + a, a * size + c)
    pairs = pd.DataFrame({"anchor": a, "candidate": c, "score": score, "positive_score": positive_scores[at]})
    pairs = pairs.assign(**dict(zip(SIGNS, signs, strict=True)))
    keep = np.any(signs, axis=0) & (relations.between(a, c) == NEGATIVE) & ~np.isin(a * size + c, judged @ [size, 1])
    pairs = pairs.iloc[np.lexsort([distance, -np.sum(signs, axis=0)])].loc[lambda table: keep[table.index]]
    # A second pair of the same two identities tells less than the first pair of two others.
    repeat = _keys(pairs, False, relations.reference_identities).groupby([0, 1]).cumcount()
    return pairs.iloc[np.argsort(repeat.to_numpy(), kind="stable")]
