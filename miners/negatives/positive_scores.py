"""Finds each query's positive and its score, from which margins and bands are measured."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.relations.positives import Pairs, close_pairs, pairs_within_groups
from hardneg.miners.relations.relation import POSITIVE
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import Index
from hardneg.miners.search.vectors import BLOCK, Vectors, as_matrix, score_pairs

LARGE = 16  # rows. A larger label is searched, and a smaller one's pairs are scored one by one


def nearest_positives(
    table: Embeddings, relations: Relations, anchors: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each anchor's own reference or, if it has none, its best-scoring positive.

    Args:
        table: The vectors of all queries and references.
        relations: Between them.
        anchors: [A] the queries to look up.
        candidates: The references that may be returned.

    Returns:
        [A] references and their [A] float64 scores. An anchor without a positive gets -1 and NaN.
    """
    best = np.full(len(relations), -1)
    scores = np.full(len(relations), -np.inf)
    is_asking = np.zeros(len(relations), bool)
    is_asking[anchors] = True
    is_candidate = np.zeros(relations.shape[1], bool)
    is_candidate[candidates] = True

    def offer(queries: np.ndarray, references: np.ndarray) -> None:
        usable = is_asking[queries] & is_candidate[references] & (relations.between(queries, references) == POSITIVE)
        queries = queries[usable]
        references = references[usable]
        offered = pair_scores(table, queries, references)
        np.maximum.at(scores, queries, offered)
        is_best = offered == scores[queries]
        best[queries[is_best]] = references[is_best]

    if relations.paired:
        offer(anchors, anchors)
        is_asking &= best < 0
    if is_asking.any():
        for pairs in _possible_positives(table, relations, np.flatnonzero(is_asking), np.flatnonzero(is_candidate)):
            offer(*pairs)
    return best[anchors], np.where(best < 0, np.nan, scores)[anchors]


def pair_scores(table: Embeddings, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the float64 score of each of the [P] `queries` with the one of the [P] `references` in its place."""
    scores = np.empty(len(queries))
    step = max(1, BLOCK // np.shape(table.references[:1])[1])
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        right_rows = as_matrix(table.references[references[part]], "references")
        left_rows = as_matrix(table.queries[queries[part]], "queries")
        right = Vectors.checked(right_rows, "the table", table.metric, right_rows.device)
        left = Vectors.checked(left_rows, "the table", table.metric, right_rows.device)
        every = torch.arange(len(left), device=right_rows.device)
        scores[part] = score_pairs(left, every, right, every[:, None], table.metric)[:, 0].cpu().numpy()
    return scores


def _possible_positives(
    table: Embeddings, relations: Relations, anchors: np.ndarray, candidates: np.ndarray
) -> Iterator[Pairs]:
    """Blocks of pairs, among which is each anchor's best positive."""
    sources = []
    query_labels = relations.queries.labels
    reference_labels = relations.references.labels
    if query_labels is not None and reference_labels is not None:
        small = LARGE if relations.paired else 0
        if small:
            sources.append(pairs_within_groups(query_labels, small - 1, np.random.default_rng(0), largest=small))
        large = np.bincount(reference_labels + 1)[reference_labels + 1] > small
        searched = np.where(large, reference_labels, -1)
        sources.append(_best_in_groups(table, relations, anchors, candidates, query_labels, searched))
    if relations.places is not None:
        crowds = relations.places.crowds(relations.positive_within)
        sources.append(_best_in_groups(table, relations, anchors, candidates, crowds, crowds))
        sources.append(close_pairs(relations.places, relations.positive_within, crowds))
    return chain(*sources, [tuple(relations.verdicts.pairs.T)])


def _best_in_groups(
    table: Embeddings,
    relations: Relations,
    anchors: np.ndarray,
    candidates: np.ndarray,
    query_groups: np.ndarray,
    reference_groups: np.ndarray,
) -> Iterator[Pairs]:
    """Each anchor with the few best candidates of its own group. -1 is no group."""
    verdict_counts = np.bincount(relations.verdicts.pairs[:, 0], minlength=len(relations))
    asking = _by_group(anchors, query_groups)
    for group, members in _by_group(candidates, reference_groups).items():
        if group in asking:
            queries = asking[group]
            depth = 2 + verdict_counts[queries].max()  # the row itself, and each judged pair, may stand in the way
            index = Index(table.references[members], table.metric, allow_zeros=True)
            found = index.search(table.queries[queries], depth).indices.cpu().numpy()
            yield np.repeat(queries, found.shape[1]), members[found.ravel()]


def _by_group(items: np.ndarray, groups: np.ndarray) -> dict[int, np.ndarray]:
    items = items[groups[items] >= 0]
    items = items[np.argsort(groups[items], kind="stable")]
    names, starts = np.unique(groups[items], return_index=True)
    return dict(zip(names.tolist(), np.split(items, starts[1:]), strict=False))
