"""`SentenceBatches`, in sentence-transformers' own trainer."""

import numpy as np
import pytest
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from hardneg.miners import Graph, SentenceBatches
from tests.samples import WORDS

PAIRS = {"anchor": WORDS, "positive": [f"{word} w0" for word in WORDS]}


def batches_of(model, columns, folder, resume=None, **options):
    """The first token of each anchor of each batch that training sees."""
    seen = []

    class Noted(MultipleNegativesRankingLoss):
        def forward(self, features, labels):
            seen.append(features[0]["input_ids"][:, -2].tolist())
            return super().forward(features, labels)

    options = {"per_device_train_batch_size": 8, "report_to": "none", "use_cpu": True, "learning_rate": 0.05} | options
    sampler = SentenceBatches(model, planner=Graph(switch_epoch=1))
    arguments = SentenceTransformerTrainingArguments(str(folder), batch_sampler=sampler, **options)
    SentenceTransformerTrainer(model, arguments, Dataset.from_dict(columns), loss=Noted(model)).train(resume)
    return seen


def test_no_anchor_meets_its_positive_among_the_listed_negatives(text_model):
    dataset = Dataset.from_dict(PAIRS | {"negative": np.roll(PAIRS["positive"], 1), "more": np.roll(WORDS, 2)})
    sampler = SentenceBatches(SentenceTransformer(str(text_model)))(dataset, 4, True)
    for rows in (rows for _ in range(3) for rows in sampler):
        batch = dataset[rows]
        assert len(rows) == 4 and not {*batch["positive"], *batch["anchor"]} & {*batch["negative"], *batch["more"]}


def test_a_resume_within_a_mined_epoch_goes_on_with_its_batches(text_model, tmp_path):
    options = {"num_train_epochs": 2, "save_steps": 7}
    unbroken = batches_of(SentenceTransformer(str(text_model)), PAIRS, tmp_path / "first", **options)
    checkpoint = str(tmp_path / "first/checkpoint-7")
    resumed = batches_of(SentenceTransformer(str(text_model)), PAIRS, tmp_path / "second", checkpoint, **options)
    assert resumed == unbroken[7:] and len(np.unique(unbroken[5:7] + resumed)) == 40


@pytest.mark.parametrize(
    ("trained_with", "expected"), [(None, ("", "")), ("w3 ", ("w3 ", "w3 ")), ({"anchor": "w4 "}, ("w4 ", ""))]
)
def test_it_mines_with_the_prompts_of_training(trained_with, expected, text_model, tmp_path, monkeypatch):
    model = SentenceTransformer(
        str(text_model), prompts={"query": "w1 ", "document": "w2 "}, default_prompt_name="query"
    )
    used, encode = [], model.encode
    monkeypatch.setattr(
        model, "encode", lambda *given, **named: used.append(named["prompt"]) or encode(*given, **named)
    )
    batches_of(model, PAIRS, tmp_path, max_steps=1, save_strategy="no", prompts=trained_with)
    assert tuple(used[:2]) == expected
