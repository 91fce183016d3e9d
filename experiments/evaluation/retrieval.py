"""Recall and reciprocal rank. Ties count against the model, so a collapsed one scores at the bottom."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.evaluation import Embed, Evaluator, Scores
from hardneg.miners import POSITIVE, Embeddings, InputError, Relations, sample_positives

PAIRS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Retrieval(Evaluator):
    """Searches a split's gallery for each of its queries.

    A match is the query's own reference or a copy of it, an item with its label, or one within
    `match_within` metres. With two views, the gallery holds each distinct reference once. With one, a
    query and its copies leave its gallery. Queries with no match in the gallery are not scored.
    """

    match_within: NonNegativeFloat = 0

    def check(self, data: Dataset, split: str) -> None:
        queries, gallery = queries_and_gallery(data)
        relations = data.relations(positive_within=self.match_within)
        blocks = np.array_split(queries, 1 + len(queries) // 16)
        if len(gallery) < 2 or not any(_matches(data, relations, rows[:, None], gallery).any() for rows in blocks):
            raise InputError(
                f"The {split} rows of {data.manifest.source} cannot be scored: of {len(queries)} queries and "
                f"{len(gallery)} gallery items, none has both a match and a rival. Add rows, or give them a "
                "reference, shared labels, or positions and evaluator.match_within."
            )

    def score(self, data: Dataset, embed: Embed) -> Scores:
        queries, gallery = queries_and_gallery(data)
        rank = ranks(data, data.relations(positive_within=self.match_within), embed(data), queries, gallery)
        queries, rank = queries[rank > 0], rank[rank > 0]
        values = {f"recall_at_{k}": rank <= k for k in (1, 5, 10)}
        values["recall_at_1_percent"] = rank <= max(1, len(gallery) // 100)
        return Scores(queries, values | {"mrr": 1 / rank})


def queries_and_gallery(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    role = data.manifest.column("role")
    queries, gallery = np.flatnonzero(role != "gallery"), np.flatnonzero(role != "query")
    if data.references is not None:
        gallery = np.sort(gallery[np.unique(data.references.content[gallery], return_index=True)[1]])
    return queries, gallery


def ranks(
    data: Dataset, relations: Relations, table: Embeddings, queries: np.ndarray, gallery: np.ndarray
) -> np.ndarray:
    """1 + the wrong items that score at least as high as each query's best match, or 0 if it has none."""
    content, found = data.views[-1].content, np.zeros(len(queries), np.int64)
    known = _known_matches(data, relations, queries, gallery)
    for block, scores, tie in score_blocks(table, queries, gallery):
        # Nothing below a known match can matter, so few pairs need their relation looked up.
        columns = torch.as_tensor(known[block], device=scores.device)
        floor = scores.gather(1, columns.clamp(min=0)).where(columns >= 0, -torch.inf).amax(1)
        pairs = (scores >= (floor - tie)[:, None]).nonzero(as_tuple=True)
        at, column, score = (part.cpu().numpy() for part in (*pairs, scores[pairs]))
        query, item = queries[block][at], gallery[column]

        match = _matches(data, relations, query, item)
        best, answer = np.full(len(scores), -np.inf), np.zeros(len(scores), np.int64)
        np.maximum.at(best, at[match], score[match])
        is_best = match & (score == best[at])
        answer[at[is_best]] = content[item[is_best]]
        wrong = ~match & ~_copies(data, query, item) & (content[item] != answer[at])
        wrong &= score >= (best - tie.cpu().numpy())[at]
        found[block] = np.where(np.isfinite(best), 1 + np.bincount(at[wrong], minlength=len(scores)), 0)
    return found


def score_blocks(table: Embeddings, queries: np.ndarray, gallery: np.ndarray) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Blocks of float64 scores, each with the gap below which a query's scores count as tied."""
    left, right = (torch.as_tensor(side).double() for side in (table.queries[queries], table.references[gallery]))
    if table.metric == "cosine":
        left, right = torch.nn.functional.normalize(left), torch.nn.functional.normalize(right)
    reach = right.norm(dim=1).max()
    bias = right.square().sum(1) * (-0.5 if table.metric == "euclidean" else 0)
    step = max(16, PAIRS_AT_ONCE // len(gallery))
    for start in range(0, len(queries), step):
        block = slice(start, start + step)
        yield (
            block,
            torch.addmm(bias, left[block], right.T),
            1e-12 * reach * (reach + left[block].norm(dim=1)),
        )


def _copies(data: Dataset, query: np.ndarray, item: np.ndarray) -> np.ndarray:
    return (data.queries.content[query] == data.queries.content[item]) & (data.references is None)


def _matches(data: Dataset, relations: Relations, query: np.ndarray, item: np.ndarray) -> np.ndarray:
    return (relations.between(query, item) == POSITIVE) & ~_copies(data, query, item)


def _known_matches(data: Dataset, relations: Relations, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """The gallery positions of a few matches of each query, or -1."""
    place = np.full(len(data) + 1, -1)
    place[gallery] = np.arange(len(gallery))
    others = sample_positives(relations, 8, np.random.default_rng(0))[queries]
    known = np.where(_copies(data, queries[:, None], others), -1, place[others])
    if data.references is None:
        return known
    by_content = dict(zip(data.references.content[gallery].tolist(), range(len(gallery)), strict=True))
    return np.column_stack([known, [by_content.get(key, -1) for key in data.references.content[queries].tolist()]])
