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

LEADING_WORDS = 3  # of a question, which keep vectors of their own
RESULTS_AT_ONCE = 1 << 22  # of one search for near questions
DEPTH_GROWTH = 4  # a search that found too few answers is repeated this many times as deep
RANDOM_DRAWS = 4  # batches of random answers that are tried before the whole pool is


@dataclass(frozen=True)
class Mix:
    """How many wrong answers of each kind stand beside the true one. Random ones make up for any overlap.

    Args:
        near: Answers to the most similar questions.
        popular: The most frequent answers.
        random: Answers to random questions.

    Raises:
        InputError: If a count is below 0, or all are 0.
    """

    near: int = 50
    popular: int = 30
    random: int = 19

    def __post_init__(self) -> None:
        if min(self.near, self.popular, self.random) < 0 or self.size < 2:
            raise InputError("near, popular and random must each be at least 0, and together at least 1.")

    @property
    def size(self) -> int:
        """How many answers a list holds, with the true one."""
        return 1 + self.near + self.popular + self.random


def question_vector(words: np.ndarray) -> np.ndarray:
    """Return one vector for a question, by which similar questions are found.

    Args:
        words: [W, D] the vectors of its words.

    Returns:
        [4·D] float32: the vectors of the first three words, then the sum of the rest. Missing words are zeros.
    """
    parts = np.zeros((LEADING_WORDS + 1, words.shape[1]), np.float32)
    leading = words[:LEADING_WORDS]
    parts[: len(leading)] = leading
    parts[LEADING_WORDS] = words[LEADING_WORDS:].sum(axis=0)
    return parts.ravel()


class Distractors:
    """Draws wrong answers for questions. Each of N rows holds a question and its true answer.

    Args:
        vectors: [N, D] a vector for each row's question, such as its `question_vector`.
        answers: A key for each row's answer. Answers with the same key count as one.
        relations: Among all the rows. Only a question's negatives are offered to it.
        pool: The rows whose answers may be drawn, which should be the training rows.

    Attributes:
        by_popularity: One of the pool's rows for each distinct answer, the most frequent answer first.
    """

    def __init__(self, vectors: np.ndarray, answers: Sequence[Any], relations: Relations, pool: np.ndarray) -> None:
        self.vectors = vectors
        self.answers = encode_labels(answers)
        self.relations = relations
        self.pool = np.asarray(pool)
        self._barred_answers: dict[int, np.ndarray] = {}

        _, firsts, counts = np.unique(self.answers[self.pool], return_index=True, return_counts=True)
        self.by_popularity = self.pool[firsts[np.lexsort((firsts, -counts))]]

        # Equal questions are searched once, however often they were asked.
        questions = relations.queries.contents[self.pool]
        order = np.argsort(questions, kind="stable")
        question_starts = np.flatnonzero(np.diff(questions[order])) + 1
        self._rows_by_question = np.split(self.pool[order], question_starts)

    def near(self, rows: np.ndarray, count: int) -> list[np.ndarray]:
        """Return the wrong answers that were given to the most similar questions.

        Args:
            rows: The rows whose questions need wrong answers.
            count: How many distinct answers each should get.

        Returns:
            For each of `rows`, up to `count` of the pool's rows, nearest question first.
        """
        found = [self.pool[:0]] * len(rows)
        pending = list(range(len(rows)))
        depth = 2 * count
        question_vectors = self.vectors[[same[0] for same in self._rows_by_question]]
        while pending and count:
            for block in np.array_split(pending, 1 + len(pending) * depth // RESULTS_AT_ONCE):
                rankings = nearest(self.vectors[rows[block]], question_vectors, depth, "euclidean")[1]
                for place, ranking in zip(block, rankings, strict=True):
                    offered = np.concatenate([self._rows_by_question[question] for question in ranking])
                    found[place] = self._wrong_answers(rows[place], offered)[:count]
            if depth >= len(question_vectors):
                break
            pending = [place for place in pending if len(found[place]) < count]
            depth *= DEPTH_GROWTH
        return found

    def lists(
        self, rows: np.ndarray, mix: Mix, seed: int = 0, keys: Any = None, near: list[np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a shuffled list of answers for each question, among which is the true one.

        Args:
            rows: The Q rows whose questions need lists.
            mix: How many wrong answers of each kind a list holds.
            seed: Seeds the random answers and the shuffle.
            keys: A whole number for each of `rows`, by default the row itself. A list's random draws depend only on
                `seed` and its key.
            near: What the method `near` returned for `rows`. It spares the search when several mixes are drawn.

        Returns:
            [Q, mix.size] the rows whose answers are the options, and [Q] the place of the true answer in each list.

        Raises:
            InputError: If the pool has too few distinct wrong answers for some question.
        """
        rows = np.asarray(rows)
        if keys is None:
            keys = rows
        if near is None:
            near = self.near(rows, mix.near)
        options = np.empty((len(rows), mix.size), np.int64)
        for place, (row, key) in enumerate(zip(rows, keys, strict=True)):
            rng = np.random.default_rng([seed, int(key)])
            wrong = self._draw_wrong_answers(row, mix, near[place], rng)
            options[place] = rng.permutation([row, *wrong])
        true_places = (options == rows[:, None]).argmax(axis=1)
        return options, true_places

    def _draw_wrong_answers(self, row: int, mix: Mix, near: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The popular answers, the `near` ones, and as many random ones as it takes to fill the row's list."""
        wanted = mix.size - 1
        chosen = np.concatenate([self.by_popularity[: mix.popular], near[: mix.near]])
        for more in self._random_rows(rng, mix.size):
            chosen = self._wrong_answers(row, np.concatenate([chosen, more]))
            if len(chosen) >= wanted:
                return chosen[:wanted]
        raise InputError(
            f"A list needs {wanted} wrong answers, but the training rows have only {len(chosen)} "
            "distinct ones for some question. Lower near, popular or random."
        )

    def _random_rows(self, rng: np.random.Generator, count: int) -> Iterator[np.ndarray]:
        """Batches of random rows and, in case their answers keep repeating, the whole pool at the end."""
        for _ in range(RANDOM_DRAWS):
            yield rng.choice(self.pool, 2 * count)
        yield rng.permutation(self.pool)

    def _wrong_answers(self, row: int, offered: np.ndarray) -> np.ndarray:
        """`offered`, in order, with each answer once, less the answers of every row that is no negative of `row`."""
        if row not in self._barred_answers:
            doubtful = self.pool[self.relations.between(row, self.pool) != NEGATIVE]
            self._barred_answers[row] = np.unique(self.answers[np.append(doubtful, row)])
        _, firsts = np.unique(self.answers[offered], return_index=True)
        distinct = offered[np.sort(firsts)]
        return distinct[~np.isin(self.answers[distinct], self._barred_answers[row])]
