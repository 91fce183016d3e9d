"""Recall and reciprocal rank in one gallery."""

from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.evaluation import Embed, Evaluator, Scores
from hardneg.experiments.evaluation.ranks import Ranker
from hardneg.miners import InputError


@dataclass(frozen=True)
class Retrieval(Evaluator):
    """Searches a split's gallery for each of its queries.

    A match is the query's own reference or a copy of it, an item with its label, or one within
    `match_within` metres. With two views, the gallery holds each distinct reference once. With one, a
    query and its copies leave its gallery. Queries with no match in the gallery are not scored.
    `average_precision` adds `ap`, as University-1652 defines it.
    """

    match_within: NonNegativeFloat = 0
    average_precision: bool = False

    def check(self, data: Dataset, split: str) -> None:
        queries, gallery = _queries_and_gallery(rows := data.split(split))
        if self.match_within and rows.manifest.places is None:
            raise InputError(f"evaluator.match_within is set, but {data.manifest.source} has no positions.")
        if not Ranker(rows, self.match_within).can_rank(queries, gallery):
            raise InputError(
                f"The {split} rows of {data.manifest.source} cannot be scored: of {len(queries)} queries and "
                f"{len(gallery)} gallery items, none has both a match and a rival. Add rows, or give them a "
                "reference, several shared labels, or positions and evaluator.match_within."
            )

    def gallery_size(self, data: Dataset, split: str) -> int:
        return len(_queries_and_gallery(data.split(split))[1])

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        queries, gallery = _queries_and_gallery(rows := data.split(split))
        ranker, table = Ranker(rows, self.match_within), embed(rows)
        rank = ranker.ranks(table, queries, gallery)
        queries, rank = queries[rank > 0], rank[rank > 0]
        values = {f"recall_at_{k}": rank <= k for k in (1, 5, 10)}
        values |= {"recall_at_1_percent": rank <= max(1, len(gallery) // 100), "mrr": 1 / rank}
        if self.average_precision:
            values["ap"] = ranker.average_precisions(table, queries, gallery)
        return Scores(queries, values)


def _queries_and_gallery(rows: Dataset) -> tuple[np.ndarray, np.ndarray]:
    role = rows.manifest.column("role")
    queries, gallery = np.flatnonzero(role != "gallery"), np.flatnonzero(role != "query")
    if rows.references is not None:
        gallery = np.sort(gallery[np.unique(rows.references.content[gallery], return_index=True)[1]])
    return queries, gallery
