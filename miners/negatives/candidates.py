"""The references that negatives are drawn from."""

from dataclasses import dataclass, replace

import numpy as np

from hardneg.miners.relations.rule import Relations
from hardneg.miners.search.vectors import BLOCK


@dataclass(frozen=True)
class CandidateSet:
    """The references that a search may return. A search knows each by its column, which is its place in this set.

    Several rows may have the same content, such as one passage under two ids. A model sees contents, not rows. So in
    a set that `of` made, a column is a negative only if all the rows with its content are.

    Attributes:
        relations: Between all queries and references.
        rows: [C] the reference that each column stands for.
        copies: The rows to ask `relations` about, grouped by content. It is None if no content repeats.
        copy_starts: [C] where each column's content starts in `copies`.
        copy_counts: [C] how many entries it has there.
    """

    relations: Relations
    rows: np.ndarray
    copies: np.ndarray | None = None
    copy_starts: np.ndarray | None = None
    copy_counts: np.ndarray | None = None

    @classmethod
    def of(cls, relations: Relations, rows: np.ndarray | None = None, distinct: bool = True) -> CandidateSet:
        """Return a set that knows which of its references are copies of each other.

        Args:
            relations: Between all queries and references.
            rows: The references to include. By default, all.
            distinct: Whether each content gets only one column, which stands for its first row.
        """
        if rows is None:
            rows = np.arange(relations.shape[1])
        _, firsts, contents = np.unique(relations.references.contents[rows], return_index=True, return_inverse=True)
        if len(firsts) == len(rows):
            return cls(relations, rows)
        differing = _differing_copies(relations, rows, contents)
        counts = np.bincount(contents[differing])
        starts = counts.cumsum() - counts
        kept = np.sort(firsts) if distinct else slice(None)
        return cls(relations, rows[kept], rows[differing], starts[contents[kept]], counts[contents[kept]])

    def __len__(self) -> int:
        """Return the number of columns."""
        return len(self.rows)

    def __getitem__(self, columns: np.ndarray) -> CandidateSet:
        """Return the set of these columns only, which are numbered anew from 0."""
        if self.copy_starts is None or self.copy_counts is None:
            return replace(self, rows=self.rows[columns])
        return replace(
            self, rows=self.rows[columns], copy_starts=self.copy_starts[columns], copy_counts=self.copy_counts[columns]
        )

    def rows_of(self, columns: np.ndarray) -> np.ndarray:
        """Return the reference that each of `columns` stands for, as int32. -1 stays -1."""
        return np.append(self.rows, -1).astype(np.int32)[columns]

    def between(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the relations of the queries `rows` to `columns`, broadcast against each other, as int8.

        A column with copies is positive if any of them is, and otherwise unknown if any of them is.
        """
        answers = self.relations.between(rows, self.rows[columns])
        if self.copies is None or self.copy_starts is None or self.copy_counts is None:
            return answers
        rows, columns = np.broadcast_arrays(rows, columns)
        with_copies = np.nonzero((self.copy_counts[columns] > 1) & (columns >= 0))
        queries = rows[with_copies]
        if not len(queries):
            return answers
        starts = self.copy_starts[columns[with_copies]]
        counts = self.copy_counts[columns[with_copies]]

        # Each pair becomes one question for each copy. Blocks of about `BLOCK` questions bound the memory.
        block_starts = np.flatnonzero(np.diff(counts.cumsum() // BLOCK)) + 1
        for block in np.split(np.arange(len(queries)), block_starts):
            first_questions = counts[block].cumsum() - counts[block]
            pairs = np.repeat(block, counts[block])
            copy_numbers = np.arange(len(pairs)) - np.repeat(first_questions, counts[block])
            by_copy = self.relations.between(queries[pairs], self.copies[starts[pairs] + copy_numbers])
            places = tuple(axis[block] for axis in with_copies)
            answers[places] = np.maximum.reduceat(by_copy, first_questions)  # NEGATIVE < UNKNOWN < POSITIVE
        return answers


def _differing_copies(relations: Relations, rows: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """Indices into `rows`, sorted by content, with only one of the copies that agree in all that `relations` uses."""
    is_judged = np.isin(rows, relations.verdicts.pairs)
    traits = [contents, np.where(is_judged, rows, -1)]  # a verdict sets a row apart from all its copies
    if relations.references.labels is not None:
        traits.append(relations.references.labels[rows])
    if relations.places is not None:
        traits.append(relations.places.sites[rows])
        traits.extend(relations.places.points[rows].view(np.int64).T)  # as integers, so that NaN equals NaN
    order = np.lexsort(traits[::-1])
    differs_from_previous = np.any([np.diff(trait[order]) != 0 for trait in traits], axis=0)
    return order[np.append(True, differs_from_previous)]
