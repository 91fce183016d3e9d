"""The one rule for pairs: whether a reference is a positive, a negative or unknown for a query."""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hardneg.miners.errors import InputError
from hardneg.miners.relations.items import Items, encode_contents
from hardneg.miners.relations.known_pairs import MatchingContents, Verdicts
from hardneg.miners.relations.labels import EMPTY, encode_labels
from hardneg.miners.relations.places import CROWD, Places
from hardneg.miners.relations.relation import NEGATIVE, POSITIVE, Relation

SAME_PLACE = 25.0  # metres. Place recognition's benchmarks count a result this close as right

Keys = Sequence[Any] | np.ndarray  # one of any type for each item


def default_negative_beyond(positive_within: float, negative_beyond: float | None) -> float:
    """Return the distance in metres beyond which rows are negatives, given the radii that the user set."""
    if negative_beyond is not None:
        return negative_beyond
    return positive_within or SAME_PLACE


class Relations:
    """Says of any pairs of queries and references which are positive, negative or unknown.

    There are two ways to make one. The constructor takes a table of rows: row i is query i and reference i. With
    two views these are two items that match, and with one view they are the same item. `from_judgements` takes
    queries and a corpus, which may differ in number. Neither holds anything of size queries × references.

    The first of these rules that applies decides:

    1. A verdict on the pair.
    2. Positive: the two views of one row, the same label, or within `positive_within` metres at one site. With two
       views, also equal contents, and copies of a positive pair in either order. This is not transitive.
    3. Unknown: between the two radii; or an empty label or position, unless the other of the two shows the pair to be
       negative. With one view, also an item and itself or its copy.
    4. `otherwise`.

    Args:
        size: The number of rows.
        two_views: Whether each row is a query and its matching reference.
        labels: An identity for each row. None, NaN and "" are empty.
        places: A position for each row.
        positive_within: Rows this many metres apart, or fewer, are positive.
        negative_beyond: Rows further apart than this are negative. By default `positive_within` or, if that is 0,
            25 metres.
        query_content: A key for each row's query, equal where two are copies.
        reference_content: The same for the references.
        verdicts: Judged pairs of rows. With one view they hold in both directions.
        otherwise: Set it to `UNKNOWN`, and only verdicts make negatives.

    Attributes:
        queries: What is known of the queries.
        references: What is known of the references.
        paired: Whether query i and reference i are one row, as planners need.

    Raises:
        InputError: If a column has another length than `size`, or the radii or the verdicts are impossible.

    >>> places = Places.from_metres([0, 8, 16, 70], [0, 0, 0, 0])
    >>> relations = Relations(4, places=places, positive_within=10, negative_beyond=50)
    >>> [Relation(answer).name for answer in relations.between(0, [1, 2, 3])]
    ['POSITIVE', 'UNKNOWN', 'NEGATIVE']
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
        query_content: Keys | None = None,
        reference_content: Keys | None = None,
        verdicts: Mapping[tuple[int, int], Relation] | None = None,
        otherwise: Relation = NEGATIVE,
    ) -> None:
        self.paired = True
        self.two_views = two_views
        self.otherwise = otherwise
        self.places = places
        self.positive_within = positive_within
        self.negative_beyond = default_negative_beyond(positive_within, negative_beyond)
        if not 0 <= self.positive_within <= self.negative_beyond:
            raise InputError(
                f"positive_within ({positive_within:g} m) must lie between 0 and "
                f"negative_beyond ({self.negative_beyond:g} m)."
            )
        numbers = None if labels is None else encode_labels(labels)
        _check_lengths(
            size, labels=numbers, places=places, query_content=query_content, reference_content=reference_content
        )
        query_contents, reference_contents = encode_contents([query_content, reference_content], [size, size])
        self.queries = Items(query_contents, numbers)
        self.references = Items(reference_contents, numbers) if two_views else self.queries
        self.verdicts = Verdicts.among_rows(size, verdicts or {}, two_views)
        self._contents = MatchingContents(query_contents, reference_contents, positives=None)

    @classmethod
    def from_judgements(
        cls,
        shape: tuple[int, int],
        judgements: Mapping[tuple[int, int], Relation],
        *,
        query_labels: Keys | None = None,
        reference_labels: Keys | None = None,
        query_content: Keys | None = None,
        reference_content: Keys | None = None,
        otherwise: Relation = NEGATIVE,
    ) -> Relations:
        """Return the relations between some queries and a corpus of references.

        Args:
            shape: How many queries and references there are.
            judgements: The relation of each judged (query, reference) pair. A query may have any number of them.
            query_labels: An identity for each query. Give it together with `reference_labels`.
            reference_labels: An identity for each reference.
            query_content: A key for each query, equal where two items are copies.
            reference_content: The same for the references.
            otherwise: The relation of the pairs that nothing else decides.

        Raises:
            InputError: If a column has the wrong length, or a judgement is out of range.

        >>> relations = Relations.from_judgements((1, 3), {(0, 2): POSITIVE}, reference_content=["a", "b", "a"])
        >>> relations.between(0, [0, 1, 2]).tolist()
        [1, -1, 1]
        """
        if (query_labels is None) != (reference_labels is None):
            raise InputError("Give both query_labels and reference_labels, or neither.")
        _check_lengths(shape[0], query_labels=query_labels, query_content=query_content)
        _check_lengths(shape[1], reference_labels=reference_labels, reference_content=reference_content)
        contents = encode_contents([query_content, reference_content], list(shape))
        labels: list[Any] = [None, None]
        if query_labels is not None and reference_labels is not None:
            labels = np.split(encode_labels([*query_labels, *reference_labels]), shape[:1])

        relations = cls(0, two_views=True, otherwise=otherwise)
        relations.paired = False
        relations.queries = Items(contents[0], labels[0])
        relations.references = Items(contents[1], labels[1])
        relations.verdicts = Verdicts(shape, judgements)
        relations._contents = MatchingContents(contents[0], contents[1], relations.verdicts.of_kind(POSITIVE))
        return relations

    def __len__(self) -> int:
        """Return the number of queries, which for a table is the number of rows."""
        return len(self.queries)

    @property
    def shape(self) -> tuple[int, int]:
        """How many queries and references there are."""
        return len(self.queries), len(self.references)

    def between(self, i: ArrayLike, j: ArrayLike) -> np.ndarray:
        """Return the relations of the queries `i` to the references `j`, broadcast against each other, as int8."""
        i = np.asarray(i)
        j = np.asarray(j)
        same_row = _equal(i, j if self.paired else np.full_like(j, -1))
        positive, unknown = self._by_label_and_place(i, j)
        if self.two_views:
            if self._contents.any_copies:
                positive.append(self._contents.match(i, j))
            is_positive = reduce(np.logical_or, positive, same_row)
        else:
            is_positive = reduce(np.logical_or, positive) & ~same_row if positive else np.zeros_like(same_row)
            contents = self.queries.contents
            unknown.append(_equal(contents[i], contents[j]) if self._contents.any_copies else same_row)
        is_undecided = ~reduce(np.logical_or, unknown, is_positive)
        answers = np.asarray(is_positive.view(np.int8) + is_undecided.view(np.int8) * np.int8(self.otherwise))
        self.verdicts.apply(i, j, answers)
        return answers

    def among(self, rows: ArrayLike, references: ArrayLike | None = None) -> np.ndarray:
        """Return a batch's block of relations, as int8.

        Args:
            rows: The batch's B queries.
            references: Its R references. By default, those of the same rows.

        Returns:
            [B, R] relations.
        """
        rows = np.asarray(rows)
        references = rows if references is None else np.asarray(references)
        return self.between(rows[:, None], references[None, :])

    def refuse_unpaired(self, user: str) -> None:
        """Raise `InputError`, which names the `user` of these relations, unless they are among a table's rows."""
        if not self.paired:
            raise InputError(f"{user} needs relations among rows, Relations(size, ...). For a corpus, use mine().")

    @cached_property
    def reference_identities(self) -> np.ndarray:
        """[R] a number for each reference's label or, if it has none, for its content."""
        labels = self.references.labels
        if labels is None:
            return self.references.contents
        return np.where(labels == EMPTY, self._label_count + self.references.contents, labels)

    @cached_property
    def query_identities(self) -> np.ndarray:
        """[Q] the identity that each query is looking for: its label's or, if it has none, that of a positive."""
        if self.paired:
            return self.reference_identities
        identities = self._label_count + self.queries.contents
        queries, references = self.verdicts.of_kind(POSITIVE).T
        identities[queries] = self.reference_identities[references]
        labels = self.queries.labels
        return identities if labels is None else np.where(labels == EMPTY, identities, labels)

    @cached_property
    def reference_groups(self) -> np.ndarray:
        """[R] groups of references, each of which a search can skip as a whole. See `skipped_groups`.

        A group is an identity, unless a row is one of a larger crowd: of rows with one query, with one reference, or
        at one place. A search that met such positives one by one would take quadratic time.
        """
        groups = self.reference_identities
        if not self.paired:
            return groups
        crowds = [self.queries.contents, self.references.contents]
        if self.places is not None:
            crowds.append(self.places.crowds(self.negative_beyond))
        sizes = np.bincount(groups)[groups]
        for crowd in crowds:
            crowd_sizes = np.where(crowd >= 0, np.bincount(crowd + 1)[crowd + 1], 0)
            is_larger = crowd_sizes > np.maximum(sizes, CROWD)
            groups = np.where(is_larger, groups.max(initial=0) + 1 + crowd, groups)
            sizes = np.where(is_larger, crowd_sizes, sizes)
        return groups

    def skipped_groups(self, queries: np.ndarray) -> np.ndarray:
        """Return, for each of `queries`, one of the `reference_groups` that holds no negative of it, or -1."""
        groups = self.reference_groups if self.paired else self.query_identities
        judged, references = self.verdicts.of_kind(NEGATIVE).T
        overruled = judged[groups[judged] == self.reference_groups[references]]
        return np.where(np.isin(queries, overruled), -1, groups[queries])

    def most_negatives(self, queries: np.ndarray, limit: int) -> np.ndarray:
        """Return how many negatives each of `queries` can have, up to `limit`, so that a search for more can end.

        A query has fewer where only verdicts can make negatives.
        """
        known = []
        if self.queries.labels is not None:
            known.append(self.queries.labels[queries] != EMPTY)
        if self.places is not None and self.places.sites.any():  # another site is apart even without a position
            known.append(self.places.sites[queries] != EMPTY)
        elif self.places is not None:
            known.append(self.places[queries].known)
        by_rule = (np.any(known, axis=0) if known else True) & (self.otherwise == NEGATIVE)
        by_verdict = np.bincount(self.verdicts.of_kind(NEGATIVE)[:, 0], minlength=len(self))
        return np.where(by_rule, limit, np.minimum(by_verdict[queries], limit))

    @cached_property
    def _label_count(self) -> int:
        sides = [side.labels for side in (self.queries, self.references) if side.labels is not None]
        return 1 + max((int(labels.max(initial=EMPTY)) for labels in sides), default=EMPTY)

    @cached_property
    def _any_unlabelled(self) -> bool:
        return any(side.labels is not None and EMPTY in side.labels for side in (self.queries, self.references))

    def _by_label_and_place(self, i: np.ndarray, j: np.ndarray) -> tuple[list[Any], list[Any]]:
        """Masks of the pairs that labels and positions make positive, and of those that they leave unknown."""
        positive = []
        unknown = []
        lacks_data: Any = False
        surely_apart: Any = False
        if self.queries.labels is not None and self.references.labels is not None:
            first = self.queries.labels[i]
            second = self.references.labels[j]
            same_label = _equal(np.where(first == EMPTY, EMPTY - 1, first), second)  # two empty labels differ
            positive.append(same_label)
            if self.places is not None or self._any_unlabelled:
                lacks_data = (first == EMPTY) | (second == EMPTY)
                surely_apart = ~(lacks_data | same_label)
        if self.places is not None:
            metres = self.places.metres(i, j)
            positive.append(metres <= self.positive_within)
            unknown.append(metres <= self.negative_beyond)
            lacks_data = lacks_data | np.isnan(metres)
            surely_apart = surely_apart | (metres > self.negative_beyond)
        if lacks_data is not False:
            unknown.append(lacks_data & ~surely_apart)
        return positive, unknown


def _check_lengths(size: int, **columns: Any) -> None:
    for name, column in columns.items():
        if column is not None and len(column) != size:
            raise InputError(f"{name} has {len(column)} entries for {size} rows.")


def _equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compares in 32 bits, which is several times faster."""
    return np.asarray(first, np.int32) == np.asarray(second, np.int32)
