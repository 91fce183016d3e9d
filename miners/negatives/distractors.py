"""Frozen lists of candidate answers, for ranked evaluation (Audio-Visual Scene-Aware Dialog, arXiv:1901.09107)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hardneg.miners.errors import InputError
from hardneg.miners.relations.labels import encode_labels
from hardneg.miners.relations.relation import NEGATIVE
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import nearest


@dataclass(frozen=True)
class Mix:
    """How many wrong answers of each kind stand beside the true one. Random ones make up for any overlap."""

    near: int = 50
    popular: int = 30
    random: int = 19

    def __post_init__(self) -> None:
        if min(self.near, self.popular, self.random) < 0 or self.size < 2:
            raise InputError("near, popular and random must each be at least 0, and together at least 1.")

    @property
    def size(self) -> int:
        return 1 + self.near + self.popular + self.random


def question_vector(words: np.ndarray) -> np.ndarray:
    """The vectors of the first three words, then the sum of the rest. Missing words are zeros."""
    vector = np.zeros((4, words.shape[1]), np.float32)
    vector[: min(3, len(words))], vector[3] = words[:3], words[3:].sum(axis=0)
    return vector.ravel()


class Distractors:
    """Draws wrong answers from the rows of `pool`, which should be the training rows.

    Args:
        vectors: one for each row's question.
        answers: a key for each row's answer. Answers with one key count as one.
        relations: among all the rows. Only a question's negatives are offered to it.
        pool: the rows whose answers may be drawn.
    """

    def __init__(self, vectors: np.ndarray, answers: Sequence[Any], relations: Relations, pool: np.ndarray) -> None:
        self.vectors, self.answers, self.relations, self.pool = (
            vectors,
            encode_labels(answers),
            relations,
            np.asarray(pool),
        )
        _, first, counts = np.unique(self.answers[self.pool], return_index=True, return_counts=True)
        self.by_popularity = self.pool[first[np.lexsort((first, -counts))]]
        self._barred: dict[int, np.ndarray] = {}
        # Equal questions are searched once, however often they were asked.
        questions = relations.queries.contents[self.pool]
        order = np.argsort(questions, kind="stable")
        self.askers = np.split(self.pool[order], np.flatnonzero(np.diff(questions[order])) + 1)

    def near(self, rows: np.ndarray, count: int) -> list[np.ndarray]:
        """For each row, the pool's rows with the first `count` distinct wrong answers, nearest question first."""
        found, pending, depth = [self.pool[:0]] * len(rows), list(range(len(rows))), 2 * count
        table = self.vectors[[askers[0] for askers in self.askers]]
        while pending and count:
            for block in np.array_split(pending, 1 + len(pending) * depth // (1 << 22)):
                ranking = nearest(self.vectors[rows[block]], table, depth, "euclidean")[1]
                for at, questions in zip(block, ranking, strict=True):
                    found[at] = self._wrong(rows[at], np.concatenate([self.askers[q] for q in questions]))[:count]
            pending = [at for at in pending if len(found[at]) < count and depth < len(table)]
            depth *= 4
        return found

    def lists(
        self, rows: np.ndarray, mix: Mix, seed: int = 0, keys: Any = None, near: list[np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each of `rows`, the rows whose answers are its options, shuffled, and the place of its own.

        A list depends on `seed` and its question's entry in `keys`, which by default is its row. `near` spares the
        search when several mixes are drawn.
        """
        rows = np.asarray(rows)
        near = self.near(rows, mix.near) if near is None else near
        options = np.empty((len(rows), mix.size), np.int64)
        for at, (row, key) in enumerate(zip(rows, rows if keys is None else keys, strict=True)):
            rng = np.random.default_rng([seed, int(key)])
            chosen = np.concatenate([self.by_popularity[: mix.popular], near[at][: mix.near]])
            for more in self._random(rng, mix.size):
                if len(chosen := self._wrong(row, np.concatenate([chosen, more]))) >= mix.size - 1:
                    break
            else:
                raise InputError(
                    f"A list needs {mix.size - 1} wrong answers, but the training rows have only {len(chosen)} "
                    "distinct ones for some question. Lower near, popular or random."
                )
            options[at] = rng.permutation([row, *chosen[: mix.size - 1]])
        return options, (options == rows[:, None]).argmax(axis=1)

    def _random(self, rng: np.random.Generator, count: int) -> Iterator[np.ndarray]:
        """The answers of random questions and, should those keep repeating, every answer."""
        for _ in range(4):
            yield rng.choice(self.pool, 2 * count)
        yield rng.permutation(self.pool)

    def _wrong(self, row: int, offered: np.ndarray) -> np.ndarray:
        """`offered`, in order, with each answer once, less the answers of every row that is no negative of `row`."""
        if row not in self._barred:
            doubtful = self.pool[self.relations.between(row, self.pool) != NEGATIVE]
            self._barred[row] = np.unique(self.answers[np.append(doubtful, row)])
        first = np.sort(np.unique(self.answers[offered], return_index=True)[1])
        return offered[first[~np.isin(self.answers[offered[first]], self._barred[row])]]
