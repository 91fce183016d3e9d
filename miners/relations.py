"""The one rule for pairs: positive, negative or unknown."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hardneg.miners.codes import EMPTY, encode
from hardneg.miners.errors import InputError
from hardneg.miners.places import Places


class Relation(IntEnum):
    NEGATIVE = -1
    UNKNOWN = 0
    POSITIVE = 1


NEGATIVE, UNKNOWN, POSITIVE = Relation.NEGATIVE, Relation.UNKNOWN, Relation.POSITIVE

SAME_PLACE = 25.0  # metres. Place recognition's benchmarks count a result this close as right


def default_negative_beyond(positive_within: float, negative_beyond: float | None) -> float:
    """Return the distance beyond which rows are negatives, given the radii that the user set."""
    if negative_beyond is not None:
        return negative_beyond
    return positive_within or SAME_PLACE


class Relations:
    """Says of any block of pairs which are positive, negative or unknown, and holds nothing of size N×N.

    With two views, a pair is the query of row i and the reference of row j. With one view, it is the
    items i and j. The first rule that matches decides:

    1. A verdict.
    2. Positive: the two views of one row, the same label, or within `positive_within` metres at one site.
       Also two contents that are equal, or that some row pairs in either order. This is not transitive.
    3. Unknown: between the two radii; an empty label or position, unless the other shows the pair to be
       negative; and, with one view, an item and itself, or a copy that rule 2 left.
    4. `otherwise`.

    Args:
        size: the number of rows.
        two_views: whether each row is a query and its matching reference.
        labels: an identity for each row. None, NaN and "" are empty.
        places: a position for each row.
        positive_within: rows this many metres apart, or fewer, are positive.
        negative_beyond: rows further apart than this are negative. By default `positive_within` or, if that is
            0, 25 metres.
        query_content, reference_content: a key for each row, equal where the contents are.
        verdicts: settled pairs of rows. With one view they hold in both directions.
        otherwise: set it to `UNKNOWN`, and only verdicts make negatives.

    >>> places = Places.from_metres([0, 8, 16, 70], [0, 0, 0, 0])
    >>> relations = Relations(4, places=places, positive_within=10, negative_beyond=50)
    >>> relations.between(0, [1, 2, 3]).tolist() == [POSITIVE, UNKNOWN, NEGATIVE]
    True
    """

    def __init__(
        self,
        size: int,
        *,
        two_views: bool = False,
        labels: ArrayLike | None = None,
        places: Places | None = None,
        positive_within: float = 0.0,
        negative_beyond: float | None = None,
        query_content: Sequence[Any] | np.ndarray | None = None,
        reference_content: Sequence[Any] | np.ndarray | None = None,
        verdicts: Mapping[tuple[int, int], Relation] | None = None,
        otherwise: Relation = NEGATIVE,
    ) -> None:
        self.size, self.two_views, self.places, self.otherwise = size, two_views, places, otherwise
        self.labels = None if labels is None else encode(labels)
        self._any_unlabelled = self.labels is not None and EMPTY in self.labels
        self.positive_within = positive_within
        self.negative_beyond = default_negative_beyond(positive_within, negative_beyond)
        if not 0 <= self.positive_within <= self.negative_beyond:
            raise InputError(
                f"positive_within ({positive_within:g} m) must lie between 0 and "
                f"negative_beyond ({self.negative_beyond:g} m)."
            )
        columns = {"labels": self.labels, "places": places}
        columns |= {"query_content": query_content, "reference_content": reference_content}  # type: ignore[dict-item]
        for name, column in columns.items():
            if column is not None and len(column) != size:
                raise InputError(f"{name} has {len(column)} entries for {size} rows.")
        self.contents = _Contents(size, query_content, reference_content)
        self.verdicts = _Verdicts(size, verdicts or {}, two_views)

    def __len__(self) -> int:
        return self.size

    def between(self, i: ArrayLike, j: ArrayLike) -> np.ndarray:
        """The relations of rows `i` to rows `j`, broadcast against each other, as int8."""
        i, j = np.asarray(i), np.asarray(j)
        itself, positive, unknown = _equal(i, j), list[Any](), list[Any]()
        blank: Any = False
        apart: Any = False
        if self.labels is not None:
            a, b = self.labels[i], self.labels[j]
            positive.append(_equal(np.where(a == EMPTY, EMPTY - 1, a), b))
            if self.places is not None or self._any_unlabelled:
                blank = (a == EMPTY) | (b == EMPTY)
                apart = ~(blank | positive[0])
        if self.places is not None:
            metres = self.places.metres(i, j)
            positive.append(metres <= self.positive_within)
            unknown.append(metres <= self.negative_beyond)
            blank, apart = blank | np.isnan(metres), apart | (metres > self.negative_beyond)
        if blank is not False:
            unknown.append(blank & ~apart)
        if self.two_views:
            matches = reduce(np.logical_or, positive + self.contents.paired(i, j), itself)
        else:
            matches = reduce(np.logical_or, positive) & ~itself if positive else np.zeros_like(itself)
            unknown += [_equal(self.contents.queries[i], self.contents.queries[j]) if self.contents.repeat else itself]
        decided = reduce(np.logical_or, unknown, matches)
        answer = np.asarray(matches.view(np.int8) + (~decided).view(np.int8) * np.int8(self.otherwise))
        self.verdicts.apply(i, j, answer)
        return answer

    def among(self, rows: ArrayLike) -> np.ndarray:
        """The square block of relations within one batch."""
        rows = np.asarray(rows)
        return self.between(rows[:, None], rows[None, :])

    @property
    def candidate_contents(self) -> np.ndarray:
        """A number for the content that each row offers as a negative."""
        return self.contents.references if self.two_views else self.contents.queries

    @cached_property
    def identities(self) -> np.ndarray:
        """A number for each row's label or, without one, its content."""
        if self.labels is None:
            return self.candidate_contents
        return np.where(self.labels == EMPTY, self.size + self.candidate_contents, self.labels)

    def barred_identities(self, rows: np.ndarray) -> np.ndarray:
        """For each of `rows`, an identity that holds no negative of it, or -1 if a verdict says otherwise."""
        first, second = self.verdicts.pairs[self.verdicts.answers == NEGATIVE].T
        overruled = first[self.identities[first] == self.identities[second]]
        return np.where(np.isin(rows, overruled), -1, self.identities[rows])

    def most_negatives(self, rows: np.ndarray, limit: int) -> np.ndarray:
        """At most `limit` for each row, and fewer where only verdicts can make negatives, so that searches end."""
        known = [self.labels[rows] != EMPTY] if self.labels is not None else []
        if (places := self.places) is not None:  # another site is apart even without a position
            known.append(places.sites[rows] != EMPTY if places.sites.any() else places[rows].known)
        by_rule = (np.any(known, axis=0) if known else True) & (self.otherwise == NEGATIVE)
        reviewed = np.bincount(self.verdicts.pairs[self.verdicts.answers == NEGATIVE, 0], minlength=self.size)
        return np.where(by_rule, limit, np.minimum(reviewed[rows], limit))


class _Contents:
    """Which query contents go with which reference contents."""

    def __init__(self, size: int, queries: Any, references: Any) -> None:
        given = [column for column in (queries, references) if column is not None]
        if not all(isinstance(column, np.ndarray) and column.dtype.kind == "i" for column in given):
            given = [np.fromiter(column, object) for column in given]
        codes = np.full(2 * size, EMPTY)
        if given:
            codes[size * (queries is None) :][: size * len(given)] = encode(np.concatenate(given))
        empty = codes == EMPTY
        codes[empty] = codes.max(initial=EMPTY) + 1 + np.arange(empty.sum())  # equal to nothing else
        self.queries, self.references = codes[:size], codes[size:]
        self._repeated = np.bincount(codes) > 1
        self.repeat = bool(self._repeated.any())
        both = self._repeated[self.queries] & self._repeated[self.references]
        self._pairs = np.unique(self._key(self.queries[both], self.references[both]))

    def _key(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.minimum(a, b) * len(self._repeated) + np.maximum(a, b)

    def paired(self, i: np.ndarray, j: np.ndarray) -> list[np.ndarray]:
        """One mask, or none if no content repeats."""
        if not self.repeat:
            return []
        query, reference = self.queries[i], self.references[j]
        found = np.array((query == reference) | (query == self.queries[j]) | (reference == self.references[i]))
        # A third row can pair the two only if both contents occur more than once.
        look = self._repeated[query] & self._repeated[reference]
        found[look] |= _find(self._pairs, self._key(query, reference)[look]) >= 0
        return [found]


class _Verdicts:
    """Pairs that somebody settled."""

    def __init__(self, size: int, verdicts: Mapping[tuple[int, int], Relation], two_views: bool) -> None:
        settled: dict[tuple[int, int], Relation] = {}
        for (i, j), verdict in verdicts.items():
            if not (0 <= i < size and 0 <= j < size):
                raise InputError(f"A verdict names the pair ({i}, {j}), but there are {size} rows.")
            if i == j and verdict == NEGATIVE:
                raise InputError(f"A verdict calls row {i} a negative of itself.")
            for pair in [(i, j)] if two_views else [(i, j), (j, i)]:
                settled[pair] = verdict if settled.get(pair, verdict) == verdict else UNKNOWN
        ordered = sorted(pair for pair in settled if pair[0] != pair[1])
        self.pairs = np.array(ordered, np.int64).reshape(-1, 2)
        self.answers = np.array([settled[pair] for pair in ordered], np.int8)
        self._size = np.int64(size)
        self._keys = self.pairs[:, 0] * size + self.pairs[:, 1]

    def apply(self, i: np.ndarray, j: np.ndarray, answer: np.ndarray) -> None:
        if len(self._keys):
            at = _find(self._keys, i * self._size + j)
            answer[at >= 0] = self.answers[at[at >= 0]]


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In 32 bits, which compare several times faster."""
    return np.asarray(a, np.int32) == np.asarray(b, np.int32)


def _find(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each of `wanted` stands in the sorted `keys`, or -1."""
    if not len(keys):
        return np.full(np.shape(wanted), -1)
    at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[at] == wanted, at, -1)
