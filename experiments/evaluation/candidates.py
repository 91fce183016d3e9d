"""Ranks each question's true answer among a frozen list of candidates (AVSD, arXiv:1901.09107)."""

import re
from dataclasses import dataclass, field, replace
from zlib import crc32

import numpy as np
import torch
from pydantic import NonNegativeInt

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.evaluation import Embed, Evaluator, Scores
from hardneg.experiments.evaluation.ranks import comparable
from hardneg.miners import Distractors, Embeddings, InputError, Mix
from hardneg.models.encoders.words import DEFAULT_WORDS, question_vectors

CandidateLists = tuple[np.ndarray, np.ndarray]  # for each question, its options' rows and the place of the true one


@dataclass(frozen=True)
class CandidateRanking(Evaluator):
    """Wrong answers come from the training rows only, and are the same for every model and training seed.

    Args:
        near, popular, random: how many wrong answers of each kind a list has.
        words: where word vectors come from: a GloVe or fastText text file, or a hub model.
        seed: of the lists.
        other_mixes: also report test MRR on lists of the same length with one kind of wrong answer each.
    """

    near: NonNegativeInt = 50
    popular: NonNegativeInt = 30
    random: NonNegativeInt = 19
    words: str = DEFAULT_WORDS
    seed: NonNegativeInt = 0
    other_mixes: bool = True

    _made: list[Distractors] = field(default_factory=list, init=False, repr=False, compare=False)
    _frozen: dict[str, dict[str, CandidateLists]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        Mix(self.near, self.popular, self.random)

    def check(self, data: Dataset, split: str) -> None:
        if data.references is None or data.references.decoded or not len(questions(data, "train")):
            raise InputError(
                f"Candidate lists need text in the query and reference columns of {data.manifest.source}, "
                "and training rows to draw wrong answers from."
            )
        if not len(questions(data, split)):
            raise InputError(f"No {split} row of {data.manifest.source} has both a question and an answer.")
        answers = len(self._distractors(data).by_popularity)
        if answers < (needed := self.near + self.popular + self.random):
            raise InputError(
                f"A list needs {needed} wrong answers, but the training rows have only {answers} distinct ones. "
                "Lower near, popular or random."
            )

    def gallery_size(self, data: Dataset, split: str) -> int:
        return Mix(self.near, self.popular, self.random).size

    def lists(self, data: Dataset, split: str) -> dict[str, CandidateLists]:
        """The lists for `questions(data, split)`, under "", and those of any other mixes under their metrics' names."""
        if split not in self._frozen:
            asked, mixes = questions(data, split), {"": Mix(self.near, self.popular, self.random)}
            if self.other_mixes and split == "test":
                wrong = mixes[""].size - 1
                mixes |= {"mrr_all_near": Mix(wrong, 0, 0), "mrr_all_popular": Mix(0, wrong, 0)}
                mixes |= {"mrr_all_random": Mix(0, 0, wrong)}
            distractors = self._distractors(data)
            near = distractors.near(asked, max(mix.near for mix in mixes.values()))
            keys = [crc32(name.encode()) for name in data.manifest.column("id")[asked]]
            self._frozen[split] = {
                name: distractors.lists(asked, mix, self.seed, keys, near) for name, mix in mixes.items()
            }
        return self._frozen[split]

    def _distractors(self, data: Dataset) -> Distractors:
        if not self._made:
            vectors = question_vectors(data.manifest.column("query"), self.words)
            answers = [_plain(answer) for answer in data.manifest.column("reference")]
            self._made.append(
                Distractors(vectors, answers, data.relations(negative_beyond=0), questions(data, "train"))
            )
        return self._made[0]

    def score(self, data: Dataset, split: str, embed: Embed) -> Scores:
        asked, lists = questions(data, split), self.lists(data, split)
        assert data.references is not None
        # Each question is embedded, and each distinct answer that is offered.
        _, first, copy = np.unique(data.references.index, return_index=True, return_inverse=True)
        offered = np.unique(first[copy[np.concatenate([options.ravel() for options, _ in lists.values()])]])
        rows = np.union1d(asked, offered)
        some = data[rows]
        views = [view.only(np.isin(rows, wanted)) for view, wanted in zip(some.views, (asked, offered), strict=True)]
        table = embed(replace(some, queries=views[0], references=views[1]))

        ranked = {
            name: _ranks(table, np.searchsorted(rows, asked), np.searchsorted(rows, first[copy[options]]), places)
            for name, (options, places) in lists.items()
        }
        rank, tied = ranked.pop("")
        values = (
            {"mrr": 1 / rank} | {f"recall_at_{k}": rank <= k for k in (1, 5, 10)} | {"mean_rank": rank, "ties": tied}
        )
        within = np.searchsorted(np.flatnonzero(data.manifest.column("split") == split), asked)
        return Scores(within, values | {name: 1 / other for name, (other, _) in ranked.items()})


def questions(data: Dataset, split: str) -> np.ndarray:
    """The split's rows that have both a question and an answer."""
    return np.flatnonzero((data.manifest.column("split") == split) & data.queries.present & data.views[-1].present)


def _plain(answer: str) -> str:
    """Answers that differ only in case, spaces or punctuation are one answer."""
    bare = re.sub(r"""['’"“”]|[.,;:](?!\d)|[!?…()]|-(?!\d)""", lambda mark: " " * (mark[0] not in "'’"), answer)
    return " ".join(bare.casefold().split()) or answer


def _ranks(table: Embeddings, asked: np.ndarray, options: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each true answer's rank, with ties counted against it, and whether there was a tie."""
    scores = []
    for block in np.array_split(np.arange(len(asked)), 1 + len(asked) // 64):
        left, right = (
            comparable(table.queries[asked[block], None], table),
            comparable(table.references[options[block]], table),
        )
        scores.append(-(right - left).norm(dim=2) if table.metric == "euclidean" else (right * left).sum(2))
    every = torch.cat(scores).cpu().numpy()
    gap = every - every[np.arange(len(asked)), places, None]
    return (gap >= -1e-12).sum(axis=1), (np.abs(gap) <= 1e-12).sum(axis=1) > 1
