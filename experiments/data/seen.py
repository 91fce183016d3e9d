"""Marks the held-out queries that repeat a training query, so that they can be scored apart."""

import numpy as np

from hardneg.experiments.data.dataset import Dataset

SEEN = "seen_in_training"  # the name of the column, and of its slice of the metrics


def mark_seen(data: Dataset, trained_on: np.ndarray) -> tuple[Dataset, list[str]]:
    """Add the `SEEN` column.

    Args:
        data: Rows with their splits.
        trained_on: The content hashes of the training queries.

    Returns:
        The data with that column, and a list that holds its name if any row is marked.
    """
    is_held_out = np.isin(data.manifest.column("split"), ["val", "test"])
    is_seen = is_held_out & np.isin(data.queries.content, trained_on)
    marked = data.with_columns(**{SEEN: np.where(is_seen, "yes", "no")})
    return marked, [SEEN] if is_seen.any() else []
