"""The library in other people's loops: DataLoader, DDP, sentence-transformers and pytorch-metric-learning."""

import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from hardneg.miners import (
    DSS,
    GPS,
    NEGATIVE,
    POSITIVE,
    Assignment,
    Embeddings,
    Epoch,
    Graph,
    HardBatches,
    InputError,
    Places,
    Random,
    Relations,
    Selection,
    SemiHard,
    SentenceBatches,
    batch_hard,
    mine,
    semi_hard,
)
from hardneg.models import InfoNCE, Triplet
from tests.pairs import random_relations
from tests.samples import WORDS, succeeds

POINTS = torch.randn(256, 3, generator=torch.manual_seed(0))


def both(rows):
    return POINTS[rows], POINTS[rows]


def hardness(batches):
    unit = torch.nn.functional.normalize(POINTS)
    return np.mean([(unit[rows] @ unit[rows].T).fill_diagonal_(-1).amax(1).mean() for rows in batches])


@pytest.mark.parametrize("planner", [Graph(switch_epoch=2), DSS(switch_epoch=2)])
def test_a_data_loader_gets_random_batches_and_then_hard_ones(planner):
    loader = DataLoader(range(256), batch_sampler=HardBatches(Relations(256, two_views=True), 8, both, planner))
    first, second = list(loader), list(loader)
    assert len(first) == len(second) == len(loader) == 32 and len(torch.cat(second).unique()) == 256
    assert hardness(second) > hardness(first) + 0.1


def test_gps_batches_need_no_embeddings():
    places = Places.from_metres(100 * np.arange(256), np.zeros(256))
    batches = HardBatches(Relations(256, two_views=True, places=places), 8, planner=GPS())
    assert np.median([np.diff(sorted(rows)) for rows in batches]) <= 2


def test_epochs_differ_and_the_same_seed_and_epoch_repeat():
    def batches(seed, epoch):
        sampler = HardBatches(Relations(32, two_views=True), 4, both, seed=seed)
        sampler.set_epoch(epoch)
        assert list(sampler) == list(sampler)
        return list(sampler)

    assert batches(0, 3) == batches(0, 3) and len({str(batches(s, e)) for s in (0, 1) for e in range(4)}) == 8


@pytest.mark.parametrize("planner", [Graph(), DSS(switch_epoch=2), SemiHard(switch_epoch=2), Assignment()])
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 6, 7])  # seed 5 has too many unknown pairs, and is refused
def test_the_length_is_exact_and_no_batch_holds_a_doubtful_pair(seed, planner):
    relations = random_relations(seed)
    sampler = HardBatches(relations, 4, both if relations.two_views else POINTS.__getitem__, planner, epochs=3)
    for _ in range(3):
        batches = list(sampler)
        assert [len(rows) for rows in batches] == [4] * len(sampler)
        if relations.two_views and not isinstance(planner, Assignment):
            assert all((relations.among(rows) == NEGATIVE).sum() == 12 for rows in batches)


def test_rows_that_share_one_anchor_are_refused_unless_the_loss_masks_them():
    relations = Relations(8, two_views=True, query_content=["q"] * 8, reference_content=range(8))
    with pytest.raises(InputError, match="separate=False"):
        HardBatches(relations, 4)
    assert len(list(sampler := HardBatches(relations, 4, separate=False))) == len(sampler) == 2


def test_labels_too_skewed_to_keep_apart_are_refused():
    with pytest.raises(InputError, match="separate=False"):
        HardBatches(Relations(2000, two_views=True, labels=np.random.default_rng(0).zipf(1.5, 2000)), 32)


def test_every_batch_has_positives_and_negatives():
    relations = Relations(12, labels=np.arange(12) // 4)
    sampler = HardBatches(relations, 4, POINTS.__getitem__)
    assert all({POSITIVE, NEGATIVE} <= set(relations.among(rows).flat) for _ in range(30) for rows in sampler)


def test_the_state_restores_the_lists_that_older_weights_found():
    first, second = (HardBatches(Relations(256, two_views=True), 8, planner=DSS(switch_epoch=1)) for _ in range(2))
    with pytest.raises(InputError, match="call refresh"):
        list(first)
    first.refresh(POINTS, POINTS)
    list(first)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert list(second) == list(first)


DDP = """
import sys, torch
from hardneg.miners import HardBatches, Relations, gather
from hardneg.models import InfoNCE

rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
torch.manual_seed(0)
inputs, model = torch.randn(2, 41, 5).double(), torch.nn.Linear(5, 3).double()
relations = Relations(41, two_views=True, labels=torch.arange(41) // 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if ranks > 1:
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks)
wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
sampler = HardBatches(relations, 6 // ranks, lambda rows: tuple(model(inputs[:, rows])), separate=False)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for rows in sampler:
        queries, references = map(gather, wrapped(inputs[:, rows]))
        optimizer.zero_grad()
        InfoNCE()(queries, references, relations.among(gather(torch.tensor(rows)))).value.backward()
        optimizer.step()
torch.save(model.weight, f"{folder}/{rank}-of-{ranks}")
"""


def test_two_ranks_train_as_one_process_does(tmp_path):
    commands = [[sys.executable, "-c", DDP, *ranks, tmp_path] for ranks in ("02", "12", "01")]
    jobs = [subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for command in commands]
    assert [job.wait(120) for job in jobs] == [0, 0, 0]
    for name in ("0-of-2", "1-of-2"):
        torch.testing.assert_close(torch.load(tmp_path / name), torch.load(tmp_path / "0-of-1"))


def test_metric_learnings_losses_take_our_triplets():
    from pytorch_metric_learning import distances, losses, miners

    plain, labels = distances.LpDistance(normalize_embeddings=False), torch.arange(256) // 4
    loss, ours = losses.TripletMarginLoss(0.2, distance=plain), batch_hard(POINTS, labels)
    assert loss(POINTS, labels, ours) == loss(POINTS, labels, miners.BatchHardMiner(distance=plain)(POINTS, labels))
    assert loss(POINTS, labels, ours).item() == pytest.approx(
        Triplet(swap=False)(POINTS, None, labels).value.item(), 1e-5
    )
    for other in (loss, losses.ContrastiveLoss(), losses.MultiSimilarityLoss(), losses.NTXentLoss()):
        assert other(POINTS, labels, semi_hard(POINTS, labels)) > 0


@pytest.mark.parametrize("objective", [InfoNCE(), Triplet()])
def test_one_tensor_for_both_towers_gives_the_loss_of_a_copy(objective):
    labels = torch.arange(256) // 4
    block = Relations(256, two_views=True, labels=labels).among(range(256))
    assert objective(POINTS, POINTS, labels).value == objective(POINTS, POINTS.clone(), block).value


def trained(model, dataset, folder, loss, **arguments):
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments

    options = {"per_device_train_batch_size": 8, "report_to": "none", "use_cpu": True, "eval_strategy": "epoch"}
    arguments = SentenceTransformerTrainingArguments(str(folder), **options, **arguments)
    trainer = SentenceTransformerTrainer(model, arguments, dataset, dataset.select(range(9)), loss)
    return trainer.train().global_step


def test_sentence_transformers_trains_on_our_batches_and_on_our_files(text_model, tmp_path):
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    pairs = {"anchor": WORDS[:20] * 2, "positive": [f"{word} w0" for word in WORDS]}
    model, dataset, refreshed = SentenceTransformer(str(text_model)), Dataset.from_dict(pairs), []

    class Watched(Graph):
        def search(self, epoch, table, rows):
            refreshed.append(epoch.number)
            return super().search(epoch, table, rows)

    class Checked(MultipleNegativesRankingLoss):
        def forward(self, features, labels):
            assert not torch.is_grad_enabled() or (len(features[0]["input_ids"].unique(dim=0)), model.training) == (
                8,
                True,
            )
            return super().forward(features, labels)

    sampler = SentenceBatches(model, dataset.select(range(9)), Watched(switch_epoch=2, refresh_every=1))
    assert trained(model, dataset, tmp_path, Checked(model), batch_sampler=sampler, save_strategy="no") in (12, 15)
    assert refreshed == [2, 3]
    loss = MultipleNegativesRankingLoss(model)
    assert trained(model, dataset, tmp_path, loss, batch_sampler=SentenceBatches(model), max_steps=1) == 1

    pd.DataFrame(pairs).to_csv(tmp_path / "pairs.csv", index=False)
    run = ["mine", tmp_path / "pairs.csv", "--model", text_model, "--margin", "none", "--format", "n-tuple"]
    succeeds(*run, "--out", tmp_path / "mined.parquet")
    dataset = Dataset.from_parquet(str(tmp_path / "mined.parquet"), cache_dir=tmp_path)
    assert trained(model, dataset, tmp_path, loss, num_train_epochs=1) == 5


def test_observed_embeddings_spare_the_refresh_and_survive_a_resume():
    embedded, relations = [], Relations(256, two_views=True)

    def embed(rows):
        embedded.extend(rows)
        return both(rows)

    sampler, fresh = HardBatches(relations, 16, embed), HardBatches(relations, 16, both)
    for rows in list(sampler)[2:]:
        sampler.observe(rows, *both(rows))
    resumed = HardBatches(relations, 16, both)
    resumed.load_state_dict(sampler.state_dict())
    fresh.set_epoch(1)
    assert list(sampler) == list(fresh) == list(resumed) and len(embedded) == 32


def test_reported_scores_end_the_mining():
    sampler = HardBatches(Relations(256, two_views=True), 16, both)
    random = HardBatches(Relations(256, two_views=True), 16, planner=Random())
    same = []
    for score in (0.5, 0.4, 0.3, 0.9):
        same.append(list(sampler) == list(random))
        sampler.report(score, accuracy=0.9)
    assert same[1:] == [False, False, True]


def test_the_planner_and_mine_choose_the_same_semi_hard_negatives():
    relations, table = Relations(256, labels=torch.arange(256) // 4), Embeddings(POINTS, POINTS)
    lists = SemiHard(margin=0.1).search(Epoch(3, 16, relations), table, np.arange(256))
    mined = mine(table, relations, Selection(16, "semi-hard", band=0.1, band_in="distance"))
    assert (lists >= 0).any() and np.array_equal(lists, mined.negatives)


def test_mining_by_hand_ends_without_an_error():
    sampler = HardBatches(Relations(256, two_views=True), 16, planner=Graph(patience=1))
    sampler.refresh(POINTS, POINTS)
    for score in (0.5, 0.4, 0.3, 0.2):
        assert len(list(sampler)) == 16
        sampler.report(score, accuracy=0.9)


def test_a_planners_batches_are_not_silently_replaced():
    class Short(Random):
        def plan(self, epoch, neighbours=None):
            return [batch[:-1] for batch in super().plan(epoch)]

    with pytest.raises(InputError, match="exactly 16 rows"):
        list(HardBatches(Relations(256, two_views=True), 16, planner=Short()))
