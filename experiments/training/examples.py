"""Follows a few training rows through a run, so that the report can show what they were taught against."""

from typing import Any

import numpy as np
from torch import Tensor

from hardneg.miners import NEGATIVE, Index, Metric

ROWS = 6
NEGATIVES = 5  # for each row


class WatchedExamples:
    """One epoch's negatives of the same few rows: from the mined lists if there are any, else from their batch.

    Args:
        size: The number of training rows.
        neighbours: The epoch's [N, K] mined lists, or None.

    Attributes:
        negatives: Those of each watched row that has been met so far, hardest first.
    """

    def __init__(self, size: int, neighbours: np.ndarray | None) -> None:
        self.rows = np.random.default_rng(0).permutation(size)[:ROWS].tolist()
        self.mined = neighbours is not None
        self.negatives: dict[int, list[int]] = {}
        if neighbours is not None:
            for row in self.rows:
                self.negatives[row] = [int(other) for other in neighbours[row, :NEGATIVES] if other >= 0]

    def observe(self, rows: np.ndarray, embeddings: list[Tensor], relations: Tensor, metric: Metric) -> None:
        """Note the hardest negatives of any watched row in a batch, unless it already has some.

        Args:
            rows: [B] the batch.
            embeddings: For each view, its [B, ...] embeddings.
            relations: [B, B] among its rows.
            metric: How the embeddings are compared.
        """
        queries = embeddings[0]
        references = embeddings[-1]
        for row in set(self.rows).intersection(rows.tolist()).difference(self.negatives):
            if not (queries.isfinite().all() and references.isfinite().all()):
                return  # the `DivergenceCheck` will name the step
            place = int(np.argmax(rows == row))
            is_negative = relations[place] == NEGATIVE
            query = queries[place].reshape(-1, queries.shape[-1]).mean(dim=0, keepdim=True)  # a map's mean stands in
            index = Index(references[is_negative], metric, allow_zeros=True)
            hardest = index.search(query, NEGATIVES).indices[0]
            self.negatives[row] = rows[is_negative.cpu().numpy()][hardest.cpu().numpy()].tolist()

    def added_to(self, kept: list[dict[str, Any]], epoch: int, stage: str) -> list[dict[str, Any]]:
        """Return the examples `kept` so far, with this epoch's. Only each stage's first and the latest stay."""
        firsts = [old for at, old in enumerate(kept) if at == 0 or old["stage"] != kept[at - 1]["stage"]]
        rows = [[row, *self.negatives.get(row, [])] for row in self.rows]
        return [*firsts, {"epoch": epoch, "stage": stage, "mined": self.mined, "rows": rows}]
