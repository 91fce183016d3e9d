"""Ranks each question's true answer among a frozen list of candidates (AVSD, arXiv:1901.09107)."""

import logging
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from zlib import crc32

import numpy as np
import torch
from pydantic import NonNegativeInt

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.evaluation import Embed, Evaluator, Scores, recalls
from hardneg.experiments.evaluation.ranks import TIE_TOLERANCE, comparable
from hardneg.miners import Distractors, Embeddings, InputError, Mix
from hardneg.models.encoders.words import DEFAULT_WORDS, question_vectors

MAIN_MIX = ""  # the key of the lists that have the evaluator's own mix of wrong answers
QUESTIONS_AT_ONCE = 64

# A mark before a digit is not matched, so that 1.5 and -5 stay different from 15 and 5.
_PUNCTUATION = re.compile(r"""['’"“”]|[.,;:](?!\d)|[!?…()]|-(?!\d)""")
_APOSTROPHES = "'’"

logger = logging.getLogger(__name__)


class CandidateLists(NamedTuple):
    """The candidate answers of Q questions, with L in each list.

    Attributes:
        options: The [Q, L] rows whose answers are offered.
        true_positions: The [Q] positions of the true answers in their lists.
    """

    options: np.ndarray
    true_positions: np.ndarray


@dataclass(frozen=True)
class CandidateRanking(Evaluator):
    """Ranks each question's true answer in a list with wrong ones. Questions are queries, and answers are references.

    Wrong answers come from the training rows only, and are the same for every model and training seed. They are
    drawn once and kept, so an instance serves one data set. The metrics are `mrr`, recall at 1, 5 and 10,
    `mean_rank`, and `ties`: the share of true answers that tie with a wrong one. Ties count against the model.

    Attributes:
        near: How many wrong answers in a list are those of the most similar questions.
        popular: How many are the most frequent answers.
        random: How many are answers to random questions.
        words: The word vectors by which questions are compared: a GloVe or fastText text file, or a hub model.
        seed: Decides the lists.
        other_mixes: Whether to also report test MRR on lists of the same length with one kind of wrong answer each.
    """

    near: NonNegativeInt = 50
    popular: NonNegativeInt = 30
    random: NonNegativeInt = 19
    words: str = DEFAULT_WORDS
    seed: NonNegativeInt = 0
    other_mixes: bool = True

    # These caches are containers because the fields of a frozen dataclass cannot be assigned.
    _cached_distractors: list[Distractors] = field(default_factory=list, init=False, repr=False, compare=False)
    _cached_lists: dict[str, dict[str, CandidateLists]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        self._mix()  # refuses a list without wrong answers

    def check(self, data: Dataset, split: str) -> None:
        """Raise `InputError` unless the split has questions in text, and the training rows have enough answers."""
        if data.references is None or data.references.decoded or not len(question_rows(data, "train")):
            raise InputError(
                f"Candidate lists need text in the query and reference columns of {data.manifest.source}, "
                "and training rows to draw wrong answers from."
            )
        if not len(question_rows(data, split)):
            raise InputError(f"No {split} row of {data.manifest.source} has both a question and an answer.")
        available = len(self._distractors(data).by_popularity)
        needed = self.near + self.popular + self.random
        if available < needed:
            raise InputError(
                f"A list needs {needed} wrong answers, but the training rows have only {available} distinct ones. "
                "Lower near, popular or random."
            )

    def gallery_size(self, data: Dataset, split: str) -> int:
        """Return the length of a list, with its true answer."""
        return self._mix().size

    def lists(self, data: Dataset, split: str) -> dict[str, CandidateLists]:
        """Return the candidate lists for `question_rows(data, split)`, and draw them if this is the first call.

        Returns:
            The lists of the evaluator's own mix under `MAIN_MIX`, and those of any other mixes under their metrics'
            names. Their rows are counted in `data`, not within the split.
        """
        if split not in self._cached_lists:
            self._cached_lists[split] = self._draw_lists(data, split)
        return self._cached_lists[split]

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        """Rank the true answer of each of the split's questions. See `Evaluator.score`."""
        questions = question_rows(data, split)
        lists = self.lists(data, split)
        assert data.references is not None

        # An answer that many rows give is embedded once, at the first of those rows.
        _, first_rows, answer_of_row = np.unique(data.references.index, return_index=True, return_inverse=True)
        options_by_mix = {name: first_rows[answer_of_row[drawn.options]] for name, drawn in lists.items()}
        answers = np.unique(np.concatenate([options.ravel() for options in options_by_mix.values()]))
        embedded_rows, embeddings = _embed_only(data, questions, answers, embed)

        ranked = {}
        for name, options in options_by_mix.items():
            ranked[name] = _rank_true_answers(
                embeddings,
                np.searchsorted(embedded_rows, questions),
                np.searchsorted(embedded_rows, options),
                lists[name].true_positions,
            )
        ranks, is_tied = ranked.pop(MAIN_MIX)
        values = {"mrr": 1 / ranks} | recalls(ranks) | {"mean_rank": ranks, "ties": is_tied}
        for name, (other_ranks, _) in ranked.items():
            values[name] = 1 / other_ranks

        split_rows = np.flatnonzero(data.manifest.column("split") == split)
        return Scores(np.searchsorted(split_rows, questions), values)

    def _mix(self) -> Mix:
        return Mix(self.near, self.popular, self.random)

    def _draw_lists(self, data: Dataset, split: str) -> dict[str, CandidateLists]:
        questions = question_rows(data, split)
        logger.info("Drawing candidate lists for %d %s questions.", len(questions), split)
        mixes = {MAIN_MIX: self._mix()}
        if self.other_mixes and split == "test":
            wrong_count = mixes[MAIN_MIX].size - 1
            mixes["mrr_all_near"] = Mix(wrong_count, 0, 0)
            mixes["mrr_all_popular"] = Mix(0, wrong_count, 0)
            mixes["mrr_all_random"] = Mix(0, 0, wrong_count)

        distractors = self._distractors(data)
        near = distractors.near(questions, max(mix.near for mix in mixes.values()))  # one search serves every mix
        # A question's random draws follow from its id, and not from its place in the table.
        keys = [crc32(row_id.encode()) for row_id in data.manifest.column("id")[questions]]
        lists = {}
        for name, mix in mixes.items():
            options, true_positions = distractors.lists(questions, mix, self.seed, keys, near)
            lists[name] = CandidateLists(options, true_positions)
        return lists

    def _distractors(self, data: Dataset) -> Distractors:
        if not self._cached_distractors:
            vectors = question_vectors(data.manifest.column("query"), self.words)
            answers = [_plain(answer) for answer in data.manifest.column("reference")]
            relations = data.relations(negative_beyond=0)
            self._cached_distractors.append(Distractors(vectors, answers, relations, question_rows(data, "train")))
        return self._cached_distractors[0]


def question_rows(data: Dataset, split: str) -> np.ndarray:
    """Return the rows of `data` that are in this split, and have both a question and an answer."""
    in_split = data.manifest.column("split") == split
    return np.flatnonzero(in_split & data.queries.present & data.views[-1].present)


def _plain(answer: str) -> str:
    """Normalise an answer, so that those that differ only in case, spaces or punctuation are one answer."""
    bare = _PUNCTUATION.sub(lambda mark: "" if mark[0] in _APOSTROPHES else " ", answer)
    return " ".join(bare.casefold().split()) or answer


def _embed_only(
    data: Dataset, questions: np.ndarray, answers: np.ndarray, embed: Embed
) -> tuple[np.ndarray, Embeddings]:
    """Embed the queries of some rows and the references of others. Return all those rows, sorted, and the result."""
    rows = np.union1d(questions, answers)
    subset = data[rows]
    assert subset.references is not None
    queries = subset.queries.only(np.isin(rows, questions))
    references = subset.references.only(np.isin(rows, answers))
    return rows, embed(replace(subset, queries=queries, references=references))


def _rank_true_answers(
    embeddings: Embeddings, questions: np.ndarray, options: np.ndarray, true_positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each true answer's rank, with ties counted against it, and whether there was a tie.

    The [Q] `questions` and the [Q, L] `options` are rows of `embeddings`.
    """
    entries = np.arange(len(questions))
    score_blocks = []
    for block in np.array_split(entries, 1 + len(questions) // QUESTIONS_AT_ONCE):
        question_embeddings = comparable(embeddings.queries[questions[block], None], embeddings)  # [B, 1, D]
        option_embeddings = comparable(embeddings.references[options[block]], embeddings)  # [B, L, D]
        if embeddings.metric == "euclidean":
            score_blocks.append(-(option_embeddings - question_embeddings).norm(dim=2))
        else:
            score_blocks.append((option_embeddings * question_embeddings).sum(2))
    scores = torch.cat(score_blocks).cpu().numpy()

    # The true answer is among the options, so both sums count it too.
    lead_over_true = scores - scores[entries, true_positions, None]
    ranks = (lead_over_true >= -TIE_TOLERANCE).sum(axis=1)
    is_tied = (np.abs(lead_over_true) <= TIE_TOLERANCE).sum(axis=1) > 1
    return ranks, is_tied
