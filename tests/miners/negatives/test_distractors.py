import gzip
import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.evaluation.candidates import CandidateRanking, _plain
from hardneg.miners import NEGATIVE, Distractors, Embeddings, InputError, Mix, Relations, question_vector
from hardneg.models.encoders.words import question_vectors
from tests.samples import dialog_project, refuses, succeeds


@pytest.fixture(scope="module")
def drawn():
    """3,000 training rows whose answers repeat, and 1,500 held-out ones."""
    rng = np.random.default_rng(0)
    vectors, answers = rng.normal(size=(4500, 6)), (rng.random(4500) ** 3 * 900).astype(int)
    relations = Relations(4500, two_views=True, labels=answers // 2, reference_content=answers)
    distractors = Distractors(vectors, answers, relations, np.arange(3000))
    return distractors, answers, *distractors.lists(np.arange(3000, 4500), Mix())


def test_a_list_has_the_true_answer_the_near_the_popular_and_only_training_negatives(drawn):
    distractors, answers, options, places = drawn
    popular = pd.Series(answers[:3000]).value_counts(sort=False).sort_values(ascending=False, kind="stable").index[:30]
    for row, offered, place in zip(range(3000, 3200), options, places, strict=False):
        wrong = np.delete(offered, place)
        assert offered[place] == row and len(set(answers[offered])) == 100 and wrong.max() < 3000
        assert (distractors.relations.between(row, wrong) == NEGATIVE).all()
        order = np.argsort(np.linalg.norm(distractors.vectors[:3000] - distractors.vectors[row], axis=1))
        near = [answer for answer in dict.fromkeys(answers[order]) if answer // 2 != answers[row] // 2][:50]
        assert {*near, *(answer for answer in popular if answer // 2 != answers[row] // 2)} <= set(answers[wrong])


def test_the_true_answers_place_gives_nothing_away(drawn):
    assert chisquare(np.bincount(drawn[3] % 10)).pvalue > 0.01 and chisquare(np.bincount(drawn[3] // 10)).pvalue > 0.01


def test_a_list_depends_on_its_own_question_and_the_seed_alone(drawn):
    distractors, _, options, _ = drawn
    assert (
        distractors.lists([3007], Mix())[0].tolist()
        == [options[7].tolist()]
        != distractors.lists([3007], Mix(), 1)[0].tolist()
    )
    assert distractors.lists([3007], Mix(200, 0, 5))[0].shape == (1, 206)
    with pytest.raises(InputError, match="needs 2000 wrong answers"):
        distractors.lists([3007], Mix(2000, 0, 0))


def test_an_answer_that_training_gives_to_the_same_question_is_never_wrong():
    questions, answers = ["sound?", "cat?", "dog?", "rain?", "sound?"], ["yes", "Yes.", "Yes.", "no", "it is"]
    relations = Relations(5, two_views=True, query_content=questions, reference_content=answers)
    distractors = Distractors(np.eye(5), list(map(_plain, answers)), relations, np.arange(4))
    assert sorted(distractors.lists([4], Mix(0, 1, 0))[0][0]) == [3, 4]
    assert len({_plain(answer) for answer in ("-5", "5", "5%", "1.5", "15", "C++", "C#", "दिन", "दान")}) == 9


def test_a_question_is_its_first_three_words_and_the_sum_of_the_rest(tmp_path, text_model):
    assert question_vector(np.arange(1.0, 6)[:, None]).tolist() == [1, 2, 3, 9]
    glove = ". . . 7 7\nis 1 2\nIt 3 4\nit 5 6\n? 0 1\n".replace(". . . 7 7\nis 1 2", "is 1 2\n. . . 7 7")
    (tmp_path / "glove.txt").write_text(glove)
    (tmp_path / "fast.vec.gz").write_bytes(gzip.compress(f"5 2\r\n{glove}".replace("\n", " \n").encode()))
    for name in ("glove.txt", "fast.vec.gz"):
        assert question_vectors(["Is it", "odd. it? ?"], str(tmp_path / name)).tolist() == [
            [1, 2, 3, 4, 0, 0, 0, 0],
            [0, 0, 0, 0, 3, 4, 0, 2],
        ]
    assert question_vectors(["w1 w2"], str(text_model)).shape == (1, 64)
    (tmp_path / "bad.txt").write_text("is 1 2\nit 3 x\n")
    with pytest.raises(InputError, match="line 2"):
        question_vectors(["it"], str(tmp_path / "bad.txt"))


def test_the_command_writes_the_lists_that_the_evaluator_scores(tmp_path, text_model):
    manifest = dialog_project(tmp_path, text_model).with_name("dialogs.csv")
    arguments = "distractors", manifest, "--out", tmp_path / "lists", "--words", text_model
    succeeds(*arguments)
    written = json.loads((tmp_path / "lists/test.json").read_text())
    texts, rounds = written["data"], [turn for dialog in written["data"]["dialogs"] for turn in dialog["dialog"]]
    data, evaluator = (
        Dataset.load(DataSettings(manifest=str(manifest)), Texts()),
        CandidateRanking(words=str(text_model)),
    )
    table, options = data.split("test").manifest.table, evaluator.lists(data, "test")[""][0]
    assert [texts["questions"][turn["question"]] for turn in rounds] == table["query"].tolist()
    assert [texts["answers"][turn["answer_options"][turn["gt_index"]]] for turn in rounds] == table[
        "reference"
    ].tolist()
    offered = [[texts["answers"][option] for option in turn["answer_options"]] for turn in rounds]
    assert offered == data.manifest.column("reference")[options].tolist() and len(texts["dialogs"]) == 6
    assert all(len({text.lower().rstrip("!") for text in answers}) == 100 for answers in offered)

    collapsed = evaluator.score(data, "test", lambda rows: Embeddings(*np.ones((2, len(rows), 3)))).mean()
    assert (collapsed["mean_rank"], collapsed["ties"], collapsed["recall_at_10"]) == (100, 1, 0)
    assert "--overwrite" in refuses(*arguments)
    assert "only" in refuses(*arguments, "--overwrite", "--random", 5000)
