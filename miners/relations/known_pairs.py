"""Pairs whose relation is listed, and not derived from labels or positions."""

from collections.abc import Mapping

import numpy as np

from hardneg.miners.errors import InputError
from hardneg.miners.relations.relation import NEGATIVE, UNKNOWN, Relation


class Verdicts:
    """Pairs that somebody has judged.

    Args:
        shape: How many queries and references there are.
        verdicts: The relation of each (query, reference) pair.

    Attributes:
        pairs: [P, 2] queries and references, in order.
        answers: [P] their relations, as int8.

    Raises:
        InputError: If a pair is out of range.
    """

    def __init__(self, shape: tuple[int, int], verdicts: Mapping[tuple[int, int], Relation]) -> None:
        ordered = sorted(verdicts)
        self.pairs = np.array(ordered, np.int64).reshape(-1, 2)
        self.answers = np.array([verdicts[pair] for pair in ordered], np.int8)
        outside = ((self.pairs < 0) | (self.pairs >= shape)).any(axis=1)
        for query, reference in self.pairs[outside][:1]:
            counts = f"{shape[0]} rows" if shape[0] == shape[1] else f"{shape[0]} queries and {shape[1]} references"
            raise InputError(f"A verdict names the pair ({query}, {reference}), but there are {counts}.")
        self._width = np.int64(shape[1])
        self._keys = self.pairs[:, 0] * self._width + self.pairs[:, 1]

    @classmethod
    def among_rows(cls, size: int, verdicts: Mapping[tuple[int, int], Relation], two_views: bool) -> Verdicts:
        """Return the verdicts on a table of `size` rows.

        With one view a verdict holds in both directions, and two that disagree make the pair unknown.

        Raises:
            InputError: If a pair is out of range, or a row is called a negative of itself.
        """
        settled: dict[tuple[int, int], Relation] = {}
        for (first, second), verdict in verdicts.items():
            if first == second and verdict == NEGATIVE:
                raise InputError(f"A verdict calls row {first} a negative of itself.")
            if first == second and 0 <= first < size:
                continue
            directions = [(first, second)] if two_views else [(first, second), (second, first)]
            for pair in directions:
                agrees = settled.get(pair, verdict) == verdict
                settled[pair] = verdict if agrees else UNKNOWN
        return cls((size, size), settled)

    def of_kind(self, relation: Relation) -> np.ndarray:
        """Return the [P, 2] pairs that were judged to have this relation."""
        return self.pairs[self.answers == relation]

    def apply(self, queries: np.ndarray, references: np.ndarray, answers: np.ndarray) -> None:
        """Overwrite `answers` wherever the pair of `queries` and `references`, broadcast, has a verdict."""
        if len(self._keys):
            places = find_sorted(self._keys, queries * self._width + references)
            answers[places >= 0] = self.answers[places[places >= 0]]


class MatchingContents:
    """Says which pairs are copies of each other, or copies of a known positive pair in either order.

    Args:
        queries: [Q] numbers of the queries' contents.
        references: [R] numbers of the references' contents.
        positives: [P, 2] the known positive pairs. None stands for query i and reference i, for every i.
    """

    def __init__(self, queries: np.ndarray, references: np.ndarray, positives: np.ndarray | None) -> None:
        self._queries = queries
        self._references = references
        self._paired = positives is None
        repeated = np.bincount(np.concatenate([queries, references])) > 1
        self.any_copies = bool(repeated.any())
        if positives is None:
            # `match` compares with the two rows' own contents directly. A third row can pair two contents only if
            # both of them occur more than once, so few pairs need looking up.
            self._needs_lookup = repeated
            ends = queries, references
        else:
            ends = queries[positives[:, 0]], references[positives[:, 1]]
            self._needs_lookup = np.isin(np.arange(len(repeated)), ends)
        listed = self._needs_lookup[ends[0]] & self._needs_lookup[ends[1]]
        self._keys = np.unique(self._key(ends[0][listed], ends[1][listed]))

    def match(self, queries: np.ndarray, references: np.ndarray) -> np.ndarray:
        """Return whether the contents of `queries` and `references`, broadcast, make them a positive pair."""
        query = self._queries[queries]
        reference = self._references[references]
        found = np.array(query == reference)
        if self._paired:
            found |= query == self._queries[references]
            found |= reference == self._references[queries]
        look_up = self._needs_lookup[query] & self._needs_lookup[reference]
        found[look_up] |= find_sorted(self._keys, self._key(query, reference)[look_up]) >= 0
        return found

    def _key(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """One number for a pair of contents, whichever comes first."""
        return np.minimum(first, second) * len(self._needs_lookup) + np.maximum(first, second)


def find_sorted(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return where each of `wanted` stands in the sorted `keys`, or -1 if it is not there."""
    if not len(keys):
        return np.full(np.shape(wanted), -1)
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[places] == wanted, places, -1)
