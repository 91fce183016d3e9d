"""Average recall between traversals of a route, by the protocol of PointNetVLAD's benchmark."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from pydantic import NonNegativeFloat

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.evaluation import Embed, Evaluator, Scores, recalls
from hardneg.experiments.evaluation.ranks import Ranker
from hardneg.miners import InputError


@dataclass(frozen=True)
class PlaceRecognition(Evaluator):
    """For each ordered pair of one site's traversals, searches all of one for the other's queries.

    The manifest's `run` column names a row's traversal. A query that has no match in the searched traversal is left
    out of that pair. The metrics are recall at 1, 5, 10 and 1% of the gallery. Each is the unweighted mean over the
    pairs, so `recall_at_1` is the benchmark's AR@1.

    Attributes:
        match_within: A gallery item within this many metres of the query is a match.
    """

    match_within: NonNegativeFloat = 25

    def check(self, data: Dataset, split: str) -> None:
        """Raise `InputError` unless the split has positions, traversals, and a query that can be ranked."""
        rows = data.split(split)
        if rows.manifest.places is None or "run" not in rows.manifest:
            raise InputError(
                f"The places evaluator needs positions and a run column in {data.manifest.source}. "
                "For a single gallery, set evaluator.use=retrieval."
            )
        ranker = Ranker(rows, self.match_within)
        if not any(ranker.can_rank(queries, gallery) for queries, gallery in _traversal_pairs(rows)):
            raise InputError(
                f"None of the {len(rows):,} {split} rows of {data.manifest.source} can be scored: a query needs, in "
                f"one other run, a row within evaluator.match_within ({self.match_within:g} m) and a row beyond it. "
                f"Hold out more (data.{split}_share), or whole places: name a column of their ids in data.holdout."
            )

    def gallery_size(self, data: Dataset, split: str) -> int:
        """Return the size of the smallest traversal that is searched."""
        return min((len(gallery) for _, gallery in _traversal_pairs(data.split(split))), default=0)

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        """Score each query against each other traversal, with a group for each pair. See `Evaluator.score`."""
        rows = data.split(split)
        ranker = Ranker(rows, self.match_within)
        embeddings = embed(rows)

        scored_queries = []
        scored_ranks = []
        in_first_percent = []
        pair_numbers = []
        for pair_number, (queries, gallery) in enumerate(_traversal_pairs(rows)):
            ranks = ranker.ranks(embeddings, queries, gallery)
            has_match = ranks > 0
            ranks = ranks[has_match]
            one_percent = max(1, round(len(gallery) / 100))
            scored_queries.append(queries[has_match])
            scored_ranks.append(ranks)
            in_first_percent.append(ranks <= one_percent)
            pair_numbers.append(np.full(len(ranks), pair_number))

        values = recalls(np.concatenate(scored_ranks))
        values["recall_at_1_percent"] = np.concatenate(in_first_percent)
        return Scores(np.concatenate(scored_queries), values, np.concatenate(pair_numbers))


def _traversal_pairs(rows: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the query rows and the gallery rows of each ordered pair of traversals at one site."""
    table = rows.manifest.table
    roles = rows.manifest.column("role")
    for _, site in table.assign(site=table.get("site", "")).groupby("site"):
        traversals = [traversal.index.to_numpy() for _, traversal in site.groupby("run")]
        for query_traversal, gallery_traversal in permutations(traversals, 2):
            queries = query_traversal[roles[query_traversal] != "gallery"]
            gallery = gallery_traversal[roles[gallery_traversal] != "query"]
            if len(queries) and len(gallery):
                yield queries, gallery
