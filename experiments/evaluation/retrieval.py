"""Recall and reciprocal rank in one gallery."""

from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.evaluation import Embed, Evaluator, Scores, recalls
from hardneg.experiments.evaluation.ranks import Ranker
from hardneg.miners import InputError


@dataclass(frozen=True)
class Retrieval(Evaluator):
    """Searches a split's gallery for each of its queries.

    A match is the query's own reference or a copy of it, an item with its label, or one within `match_within` metres.
    With two views, the gallery holds each distinct reference once. With one, a query and its copies are left out of
    its gallery. Queries with no match in the gallery are not scored.

    The metrics are recall at 1, 5, 10 and 1% of the gallery, and `mrr`, the mean reciprocal rank.

    Attributes:
        match_within: A gallery item within this many metres of the query is a match.
        average_precision: Whether to also report `ap`, as University-1652 defines it.
    """

    match_within: NonNegativeFloat = 0
    average_precision: bool = False

    def check(self, data: Dataset, split: str) -> None:
        """Raise `InputError` if `match_within` has no positions to go by, or if no query can be ranked."""
        rows = data.split(split)
        queries, gallery = _queries_and_gallery(rows)
        if self.match_within and rows.manifest.places is None:
            raise InputError(f"evaluator.match_within is set, but {data.manifest.source} has no positions.")
        if not Ranker(rows, self.match_within).can_rank(queries, gallery):
            raise InputError(
                f"The {split} rows of {data.manifest.source} cannot be scored: of {len(queries)} queries and "
                f"{len(gallery)} gallery items, none has both a match and a rival. Add rows, or give them a "
                "reference, several shared labels, or positions and evaluator.match_within."
            )

    def gallery_size(self, data: Dataset, split: str) -> int:
        """Return the number of items in the split's gallery."""
        _, gallery = _queries_and_gallery(data.split(split))
        return len(gallery)

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        """Score each query by the rank of its best match. See `Evaluator.score`."""
        rows = data.split(split)
        queries, gallery = _queries_and_gallery(rows)
        ranker = Ranker(rows, self.match_within)
        embeddings = embed(rows)

        ranks = ranker.ranks(embeddings, queries, gallery)
        has_match = ranks > 0
        queries = queries[has_match]
        ranks = ranks[has_match]

        values = recalls(ranks)
        values["recall_at_1_percent"] = ranks <= max(1, len(gallery) // 100)
        values["mrr"] = 1 / ranks
        if self.average_precision:
            values["ap"] = ranker.average_precisions(embeddings, queries, gallery)
        return Scores(queries, values)


def _queries_and_gallery(rows: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of a split's query rows and of its gallery rows. A row may be both."""
    roles = rows.manifest.column("role")
    queries = np.flatnonzero(roles != "gallery")
    gallery = np.flatnonzero(roles != "query")
    if rows.references is not None:
        _, first_copies = np.unique(rows.references.content[gallery], return_index=True)
        gallery = np.sort(gallery[first_copies])
    return queries, gallery
