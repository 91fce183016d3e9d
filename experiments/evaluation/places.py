"""Average recall between traversals, by the protocol of PointNetVLAD's benchmark."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from pydantic import NonNegativeFloat

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.evaluation import Embed, Evaluator, Scores
from hardneg.experiments.evaluation.ranks import Ranker
from hardneg.miners import InputError


@dataclass(frozen=True)
class PlaceRecognition(Evaluator):
    """For each ordered pair of one site's runs, searches all of one run for the other's queries.

    The `run` column names a row's traversal. A match lies within `match_within` metres, and queries with none leave
    that pair. Each metric is the unweighted mean over the pairs, so `recall_at_1` is AR@1.
    """

    match_within: NonNegativeFloat = 25

    def check(self, data: Dataset, split: str) -> None:
        rows = data.split(split)
        if rows.manifest.places is None or "run" not in rows.manifest:
            raise InputError(
                f"The places evaluator needs positions and a run column in {data.manifest.source}. "
                "For a single gallery, set evaluator.use=retrieval."
            )
        ranker = Ranker(rows, self.match_within)
        if not any(ranker.can_rank(queries, database) for queries, database in _run_pairs(rows)):
            raise InputError(
                f"None of the {len(rows):,} {split} rows of {data.manifest.source} can be scored: a query needs, in "
                f"one other run, a row within evaluator.match_within ({self.match_within:g} m) and a row beyond it. "
                f"Hold out more (data.{split}_share), or whole places: name a column of their ids in data.holdout."
            )

    def gallery_size(self, data: Dataset, split: str) -> int:
        """That of the smallest run that is searched."""
        return min((len(database) for _, database in _run_pairs(data.split(split))), default=0)

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        rows, found = data.split(split), []
        ranker, table = Ranker(rows, self.match_within), embed(rows)
        for pair, (queries, database) in enumerate(_run_pairs(rows)):
            rank, cut = ranker.ranks(table, queries, database), max(1, round(len(database) / 100))
            found.append(np.stack(np.broadcast_arrays(queries, rank, cut, pair))[:, rank > 0])
        queries, rank, cuts, pairs = np.concatenate(found, axis=1)
        values = {f"recall_at_{k}": rank <= k for k in (1, 5, 10)} | {"recall_at_1_percent": rank <= cuts}
        return Scores(queries, values, pairs)


def _run_pairs(rows: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    table, role = rows.manifest.table, rows.manifest.column("role")
    for _, site in table.assign(site=table.get("site", "")).groupby("site"):
        for asking, searched in permutations([run.index.to_numpy() for _, run in site.groupby("run")], 2):
            queries, database = asking[role[asking] != "gallery"], searched[role[searched] != "query"]
            if len(queries) and len(database):
                yield queries, database
