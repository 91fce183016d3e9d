"""Chooses the pairs to review: a random sample to estimate the false-negative rate and, apart from it, suspects.

A table of pairs has the rows of each pair's `anchor` and `candidate`, its `score`, and the anchor's `positive_score`.
"""

from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data.verdict_rows import PAIR, with_restored_ids
from hardneg.experiments.io.tables import read_table
from hardneg.experiments.mining.inputs import MiningInputs
from hardneg.experiments.mining.record import MiningRecord
from hardneg.miners import NEGATIVE, Embeddings, InputError, Metric
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.negatives.neighbours import NegativeSearch
from hardneg.miners.negatives.positive_scores import nearest_positives, pair_scores

SIGNS = ("closer_than_positive", "near_duplicate", "mutual")  # of a false negative
HARDNESS = ("hardest third", "middle third", "easiest third")
MOST_ANCHORS = 50_000  # that are searched for suspects
CLOSEST = 3  # suspects are sought among this many negatives of each anchor
NEAR_DUPLICATE = 0.25  # a near-duplicate's distance, as a share of the usual distance to a close negative
MOST_SUPPLIERS = 20


def mined_pairs(record: MiningRecord, mining_inputs: MiningInputs) -> pd.DataFrame:
    """Return the table of the pairs that a mining wrote, with each one's `hardness`.

    Raises:
        InputError: If there are none, or their file has changed.
    """
    path = record.pairs_file()
    if not record.content["counts"]["pairs"]:
        raise InputError(f"{path} holds no pairs to audit.")
    ids = mining_inputs.rows.data.manifest.table["id"]
    table = pd.read_parquet(path) if path.suffix == ".parquet" else read_table(path, ["anchor_id", "negative_id"])
    table = with_restored_ids(table.rename(columns={"negative_id": "candidate_id"}), ids, path)
    anchors, candidates = (pd.Index(ids).get_indexer(pd.Index(table[name])) for name in PAIR)
    pairs = pd.DataFrame({"anchor": anchors, "candidate": candidates})
    for name in ("score", "positive_score"):
        pairs[name] = pd.to_numeric(table[name]).astype(float)
    ranks = pairs["score"].rank(ascending=False, method="first")
    thirds = (len(HARDNESS) * (ranks - 1) // len(pairs)).astype(int)
    return pairs.assign(hardness=pd.Categorical.from_codes(thirds, categories=pd.Index(HARDNESS)))


def draw(mining_inputs: MiningInputs, pairs: pd.DataFrame, budget: int, random_share: float, seed: int) -> pd.DataFrame:
    """Choose the pairs to review.

    Args:
        mining_inputs: What was mined.
        pairs: The mined pairs.
        budget: The most pairs to return.
        random_share: The share of the budget for the random sample. The rest is for suspects. If either kind runs out,
            the other takes up its share.
        seed: Decides the sample and the order.

    Returns:
        A shuffled table of pairs. Its column `drawn` says `random` or `suspect`, and a suspect has its `SIGNS`.
    """
    rng = np.random.default_rng(seed)
    two_views = mining_inputs.relations.two_views
    # With one view a pair may be mined both ways round, so twice the budget is sure to hold enough distinct pairs.
    sample = pairs.iloc[rng.choice(len(pairs), min(len(pairs), 2 * budget), replace=False)]
    sample = sample[~_keys(sample, two_views).duplicated()].head(budget).assign(drawn="random")
    random_count = round(budget * random_share)
    suspects = sample.head(0)
    if random_count < budget:
        suspects = _suspects(mining_inputs, rng).assign(drawn="suspect")
    chosen = pd.concat([sample.head(random_count), suspects], ignore_index=True)
    chosen = chosen[~_keys(chosen, two_views).duplicated()].head(budget)
    # The sample stays a prefix of one random order, and so stays fair, even where it takes over a suspect.
    for _, pair in sample.iloc[random_count:].iterrows():
        if len(chosen) == budget:
            break
        chosen = pd.concat([chosen, pair.to_frame().T.astype(sample.dtypes)], ignore_index=True)
        chosen = chosen[~_keys(chosen, two_views).duplicated(keep="last")]
    return chosen.iloc[rng.permutation(len(chosen))].reset_index(drop=True)


def suppliers(table: pd.DataFrame, pairs: pd.DataFrame, columns: list[str]) -> dict[str, list[dict[str, Any]]]:
    """Return, for each column, the values that supply the most negatives.

    Args:
        table: The manifest's.
        pairs: The mined pairs.
        columns: Those of the table to count by, such as `label`.
    """
    by_column = {}
    for column in columns:
        codes, values = pd.factorize(table[column])
        as_negative = np.bincount(codes[pairs["candidate"]], minlength=len(values))
        as_anchor = np.bincount(codes[pairs["anchor"]], minlength=len(values))
        by_column[column] = [
            {
                "value": values[code],
                "as_negative": int(as_negative[code]),
                "as_anchor": int(as_anchor[code]),
                "share": as_negative[code] / len(pairs),
            }
            for code in np.argsort(-as_negative, kind="stable")[:MOST_SUPPLIERS]
            if as_negative[code]
        ]
    return by_column


def _keys(pairs: pd.DataFrame, ordered: bool, identities: np.ndarray | None = None) -> pd.DataFrame:
    """Return two columns that are equal for equal pairs: of rows or, if they are given, of the rows' identities."""
    ends = pairs[["anchor", "candidate"]].to_numpy(np.int64)
    if identities is not None:
        ends = identities[ends]
    return pd.DataFrame(ends if ordered else np.sort(ends, axis=1), pairs.index)


def _suspects(mining_inputs: MiningInputs, rng: np.random.Generator) -> pd.DataFrame:
    """Return the closest negatives that show a sign and have no verdict, likeliest first."""
    relations = mining_inputs.relations
    pairs, positives = _closest_negatives(mining_inputs, rng)
    anchors = pairs["anchor"].to_numpy()
    candidates = pairs["candidate"].to_numpy()

    # With two views, a candidate is a near-duplicate of the anchor's own reference.
    originals = positives if relations.two_views else anchors
    distances = _distances(mining_inputs.embeddings, originals, candidates)
    has_original = originals >= 0
    usual_distance = np.median(distances[has_original]) if has_original.any() else 0
    size = len(relations)
    pair_numbers = anchors * size + candidates
    pairs = pairs.assign(
        closer_than_positive=pairs["score"] > pairs["positive_score"],
        near_duplicate=distances <= NEAR_DUPLICATE * usual_distance,
        mutual=np.isin(candidates * size + anchors, pair_numbers),
    )

    sign_counts = pairs[list(SIGNS)].to_numpy().sum(axis=1)
    has_verdict = np.isin(pair_numbers, relations.verdicts.pairs @ [size, 1])
    is_suspect = (sign_counts > 0) & (relations.between(anchors, candidates) == NEGATIVE) & ~has_verdict
    likeliest_first = np.lexsort([distances, -sign_counts])
    pairs = pairs.iloc[likeliest_first[is_suspect[likeliest_first]]]
    # A second pair of the same two identities tells less than the first pair of two others.
    repeats = _keys(pairs, ordered=False, identities=relations.reference_identities).groupby([0, 1]).cumcount()
    return pairs.iloc[np.argsort(repeats.to_numpy(), kind="stable")]


def _closest_negatives(mining_inputs: MiningInputs, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table of each anchor's closest negatives, and for each pair the row of the anchor's positive, or -1.

    No filter applies: a margin keeps the worst of them out of the mined file, but training still meets them.
    """
    rows = mining_inputs.rows
    relations = mining_inputs.relations
    embeddings = mining_inputs.embeddings
    anchors = np.sort(rng.permutation(rows.anchors)[:MOST_ANCHORS])
    candidate_set = CandidateSet.of(relations, rows.candidates)
    references = embeddings.references[candidate_set.rows]
    index = NegativeSearch(candidate_set, references, embeddings.metric, mining_inputs.settings.index)
    found = index.search(anchors, embeddings.queries[anchors], CLOSEST)[0]
    positives, positive_scores = nearest_positives(embeddings, relations, anchors, rows.candidates)
    in_anchors, ranks = np.nonzero(found.columns >= 0)
    pairs = {
        "anchor": anchors[in_anchors],
        "candidate": candidate_set.rows[found.columns[in_anchors, ranks]],
        "score": found.scores[in_anchors, ranks].astype(float),
        "positive_score": positive_scores[in_anchors],
    }
    return pd.DataFrame(pairs), positives[in_anchors]


def _distances(embeddings: Embeddings, originals: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the distances between these rows' references, which are infinite where the original is -1.

    Unless the metric is Euclidean, they are those between the unit vectors.
    """
    metric: Metric = "euclidean" if embeddings.metric == "euclidean" else "cosine"
    among_references = Embeddings(embeddings.references, embeddings.references, metric)
    scores = pair_scores(among_references, np.where(originals < 0, candidates, originals), candidates)
    distances = -scores if metric == "euclidean" else np.sqrt(np.abs(2 - 2 * scores))
    return np.where(originals < 0, np.inf, distances)
