"""Follows a few training rows through a run, so that the report can show what they were taught against."""

from typing import Any

import numpy as np
from torch import Tensor

from hardneg.miners import NEGATIVE, Index, Metric

ROWS, NEGATIVES = 6, 5


class Examples:
    """One epoch's negatives of the same few rows: from the mined lists if there are any, else from the batch."""

    def __init__(self, size: int, neighbours: np.ndarray | None) -> None:
        self.watched = np.random.default_rng(0).permutation(size)[:ROWS].tolist()
        self.mined = neighbours is not None
        self.found: dict[int, list[int]] = {}
        if neighbours is not None:
            self.found = {row: [int(n) for n in neighbours[row, :NEGATIVES] if n >= 0] for row in self.watched}

    def see(self, rows: np.ndarray, queries: Tensor, references: Tensor, relations: Tensor, metric: Metric) -> None:
        for row in set(self.watched).intersection(rows.tolist()).difference(self.found):
            at = int(np.argmax(rows == row))
            negative = relations[at] == NEGATIVE
            if not (queries.isfinite().all() and references.isfinite().all()):
                return  # the loop will name the step
            query = queries[at].reshape(-1, queries.shape[-1]).mean(dim=0, keepdim=True)  # a map's mean stands for it
            hardest = Index(references[negative], metric, allow_zeros=True).search(query, NEGATIVES).indices[0]
            self.found[row] = rows[negative.cpu().numpy()][hardest.cpu().numpy()].tolist()

    def added_to(self, kept: list[dict[str, Any]], epoch: int, stage: str) -> list[dict[str, Any]]:
        """`kept` with this epoch. Only the first epoch of each stage and the latest are kept."""
        firsts = [old for at, old in enumerate(kept) if at == 0 or old["stage"] != kept[at - 1]["stage"]]
        rows = [[row, *self.found.get(row, [])] for row in self.watched]
        return [*firsts, {"epoch": epoch, "stage": stage, "mined": self.mined, "rows": rows}]
