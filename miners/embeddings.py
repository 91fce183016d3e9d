"""The vectors of the queries and the references."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hardneg.miners.errors import InputError
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import Metric
from hardneg.miners.search.vectors import refuse_zero_vectors


@dataclass(frozen=True)
class Embeddings:
    """A vector for each query and for each reference.

    Attributes:
        queries: A [Q, D] tensor or array.
        references: An [R, D] tensor or array. With one view, it is the same as `queries`.
        metric: How they are compared: `cosine`, `dot` or `euclidean`.
    """

    queries: Any
    references: Any
    metric: Metric = "cosine"

    def check(self, relations: Relations) -> None:
        """Raise `InputError` unless there is a vector for each query and reference of `relations`."""
        if (len(self.queries), len(self.references)) != relations.shape:
            queries, references = relations.shape
            wanted = f"{queries} rows" if relations.paired else f"{queries} queries and {references} references"
            raise InputError(f"The table needs a vector for each of the {wanted}.")

    def refuse_zeros(self) -> None:
        """Raise `InputError`, naming the row, if the metric is the cosine and a vector is all zeros."""
        refuse_zero_vectors(self.queries, "queries", self.metric)
        refuse_zero_vectors(self.references, "references", self.metric)

    def queries_of(self, rows: np.ndarray) -> Any:
        """Return the vectors of these queries, without a copy if they are consecutive."""
        consecutive = len(rows) and (np.diff(rows) == 1).all()
        return self.queries[rows[0] : rows[-1] + 1] if consecutive else self.queries[rows]
