"""The rows that negatives are drawn from."""

from dataclasses import dataclass, replace

import numpy as np

from hardneg.miners.relations.rule import Relations
from hardneg.miners.search.vectors import BLOCK


@dataclass(frozen=True)
class CandidateSet:
    """Column c stands for `rows[c]` and, where `copies` is set, for `copies[first[c] : first[c] + count[c]]`.

    A trainer sees contents, not rows. So a column is a negative only if all the rows with its content are.
    """

    relations: Relations
    rows: np.ndarray
    copies: np.ndarray | None = None
    first: np.ndarray | None = None
    count: np.ndarray | None = None

    @classmethod
    def of(cls, relations: Relations, rows: np.ndarray | None = None, distinct: bool = True) -> CandidateSet:
        """With `distinct`, each content has one column: that of its first row."""
        rows = np.arange(relations.shape[1]) if rows is None else rows
        _, firsts, content = np.unique(relations.references.contents[rows], return_index=True, return_inverse=True)
        if len(firsts) == len(rows):
            return cls(relations, rows)
        # Copies that agree in all that the rule looks at are asked about once.
        traits = [content, np.where(np.isin(rows, relations.verdicts.pairs), rows, -1)]
        traits += [] if relations.references.labels is None else [relations.references.labels[rows]]
        if relations.places is not None:
            traits += [relations.places.sites[rows], *relations.places.points[rows].view(np.int64).T]
        order = np.lexsort(traits[::-1])
        unlike = order[np.r_[True, np.any([np.diff(trait[order]) != 0 for trait in traits], axis=0)]]
        count, columns = np.bincount(content[unlike]), np.sort(firsts) if distinct else slice(None)
        first = count.cumsum() - count
        return cls(relations, rows[columns], rows[unlike], first[content[columns]], count[content[columns]])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, columns: np.ndarray) -> CandidateSet:
        if self.first is None or self.count is None:
            return replace(self, rows=self.rows[columns])
        return replace(self, rows=self.rows[columns], first=self.first[columns], count=self.count[columns])

    def rows_of(self, columns: np.ndarray) -> np.ndarray:
        """-1 stays -1."""
        return np.append(self.rows, -1).astype(np.int32)[columns]

    def between(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """As `Relations.between`, for columns."""
        answer = self.relations.between(rows, self.rows[columns])
        if self.copies is None or self.first is None or self.count is None:
            return answer
        rows, columns = np.broadcast_arrays(rows, columns)
        at = np.nonzero((self.count[columns] > 1) & (columns >= 0))
        rows, first, count = rows[at], self.first[columns[at]], self.count[columns[at]]
        pieces = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(count.cumsum() // BLOCK)) + 1)
        for piece in pieces if len(rows) else ():
            starts, pair = count[piece].cumsum() - count[piece], np.repeat(piece, count[piece])
            copies = self.copies[first[pair] + np.arange(len(pair)) - np.repeat(starts, count[piece])]
            each = self.relations.between(rows[pair], copies)
            answer[tuple(axis[piece] for axis in at)] = np.maximum.reduceat(each, starts)
        return answer
