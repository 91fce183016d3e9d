"""The three answers that a pair can get."""

from enum import IntEnum


class Relation(IntEnum):
    """Whether a reference matches a query. Only negatives are mined, and only positives are trained towards."""

    NEGATIVE = -1
    UNKNOWN = 0
    POSITIVE = 1


NEGATIVE = Relation.NEGATIVE
UNKNOWN = Relation.UNKNOWN
POSITIVE = Relation.POSITIVE
