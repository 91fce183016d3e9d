"""Batch-hard and semi-hard mining, their loss, and batch growth."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from hardneg.experiments.config.recipe import BatchGrowth
from hardneg.miners import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    Embeddings,
    Epoch,
    InputError,
    Places,
    Random,
    Relations,
    SemiHard,
    batch_hard,
    in_band,
    semi_hard,
)
from hardneg.models import CollapseWarning, Triplet
from tests.pairs import random_relations


def labelled(labels):
    return Relations(len(labels), labels=list(labels)).among(range(len(labels)))


def line(*points):
    return torch.tensor(points, dtype=torch.float32)[:, None].requires_grad_()


def listed(triplets):
    return [tuple(triplet) for triplet in torch.stack(triplets, dim=1).tolist()]


def random_batch(seed):
    relations = random_relations(seed)
    left, right = torch.randn(2, 60, 4, dtype=torch.float64, generator=torch.manual_seed(seed)) + 1000
    distances = (left[:, None] - (right if relations.two_views else left)).norm(dim=2).numpy()
    return (left, relations.among(range(60)), right if relations.two_views else None), distances


@pytest.mark.parametrize("seed", range(10))
def test_batch_hard_matches_brute_force(seed):
    batch, distances = random_batch(seed)
    expected = []
    for anchor, row in enumerate(batch[1]):
        positives, negatives = (np.flatnonzero(row == kind) for kind in (POSITIVE, NEGATIVE))
        if len(positives) and len(negatives):
            key = distances[anchor].__getitem__
            expected.append((anchor, max(positives, key=key), min(negatives, key=key)))
    assert listed(batch_hard(*batch)) == expected


@pytest.mark.parametrize("seed", range(10))
def test_semi_hard_matches_brute_force(seed):
    batch, d = random_batch(seed)
    block, near, far = batch[1], d[:, :, None], d[:, None, :]
    inside = (block == POSITIVE)[:, :, None] & (block == NEGATIVE)[:, None, :] & (near < far) & (far < near + 0.3)
    every = {tuple(triplet) for triplet in np.argwhere(inside).tolist()}
    assert sorted(listed(semi_hard(*batch, margin=0.3, per_pair=60))) == sorted(every)
    some = listed(semi_hard(*batch, margin=0.3, per_pair=2, generator=torch.manual_seed(1)))
    assert set(some) <= every and len(set(some)) == len(some) == np.minimum(inside.sum(2), 2).sum()
    assert some == listed(semi_hard(*batch, margin=0.3, per_pair=2, generator=torch.manual_seed(1)))
    assert some != listed(semi_hard(*batch, margin=0.3, per_pair=2, generator=torch.manual_seed(2)))


def test_the_band_is_strict_at_both_ends_and_has_no_fall_back():
    assert in_band(0.30, [0.46, 0.12, 1.38, 0.5], 0.40, [NEGATIVE, UNKNOWN, NEGATIVE, UNKNOWN]).tolist() == [1, 0, 0, 0]
    triplets = listed(semi_hard(line(0, 1, -1, -1.25, -1.5, -0.5), labelled("aabcde"), margin=0.5, per_pair=9))
    assert triplets == [(0, 1, 3)]
    with pytest.raises(InputError, match="above 0"):
        semi_hard(line(0, 1), labelled("aa"), margin=0)


@pytest.mark.parametrize(("swap", "active"), [(True, 4 / 6), (False, 2 / 6)])
def test_the_loss_is_the_mean_over_active_triplets(swap, active):
    loss = Triplet(swap=swap)(line(0, 1, 1.5, 2.5, 9, 9.1), None, labelled("aabbcc"))
    assert (loss.value.item(), loss.statistics["active"].item()) == pytest.approx((0.7, active))


def test_the_swap_needs_a_negative_pair():
    places = Places.from_metres([0, 9, 55], [0, 0, 0])  # the last two are 46 m apart, in the ignored band
    block = Relations(3, places=places, positive_within=10, negative_beyond=50).among(range(3))
    assert Triplet()(line(0, 1, 1.1), None, block).value.item() == pytest.approx(0.1)


@pytest.mark.slow
def test_semi_hard_needs_quadratic_memory_at_most():
    code = """
import resource, torch
from hardneg.miners import semi_hard
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert len(semi_hard(torch.randn(4096, 16), torch.arange(4096) // 4)[0]) > 4096
assert 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) < 40 * 4096**2
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_zero_distances_have_finite_gradients():
    points, labels = torch.tensor([[5.0], [0.0], [0.0]], requires_grad=True), torch.tensor([1, 0, 0])
    assert torch.stack(batch_hard(points, labels), 1).tolist() == [[1, 2, 0], [2, 1, 0]]
    Triplet(margin=6)(points, None, labels).value.backward()
    assert points.grad.isfinite().all() and points.grad.any()


def test_a_lone_class_is_no_anchor():
    loss = Triplet(margin=1, swap=False)(line(0, 1, 1.5), None, labelled("AAB"))
    assert (loss.value.item(), loss.anchors.item()) == (1.0, 2)


def test_collapse_warns_picks_real_positives_and_has_finite_gradients():
    points, block = line(*[3] * 8), labelled("aabbccdd")
    with pytest.warns(CollapseWarning, match="collapsed"):
        loss = Triplet()(points, None, block)
    loss.value.backward()
    assert loss.value.item() == pytest.approx(0.2) and points.grad.isfinite().all()
    assert all(block[a, p] == POSITIVE and block[a, n] == NEGATIVE for a, p, n in listed(batch_hard(points, block)))


@pytest.mark.parametrize("sizes", [[16, 22, 30, 42, 58, 81, 113, 158, 221, 256], [32, 44, 61, 85, 118, 165, 230, 256]])
def test_batches_grow_while_under_70_percent_are_active(sizes):
    assert [BatchGrowth().next(size, active=0.69) for size in sizes] == [*sizes[1:], 256]
    assert (BatchGrowth().next(32, active=0.7), BatchGrowth().next(300, active=0)) == (32, 300)


def test_batches_of_pairs_round_up_and_keep_a_short_last_one():
    relations = Relations(23, labels=[*(np.arange(20) // 2), 20, 21, 22])
    batches = Random(smallest=4).plan(Epoch(1, 7, relations))
    assert sorted(map(len, batches)) == [4, 8, 8] and sorted(np.concatenate(batches)) == list(range(20))


@pytest.mark.parametrize("seed", range(6))
def test_the_pool_holds_the_closest_negatives_in_the_band_within_the_cap(seed):
    relations = random_relations(seed)
    left, right = np.random.default_rng(seed).normal(size=(2, 60, 4))
    right = right if relations.two_views else left
    d, block = np.linalg.norm(left[:, None] - right, axis=2), relations.among(range(60))
    inner = d.diagonal() if relations.two_views else np.where(block == POSITIVE, d, np.inf).min(1)
    inside = (block == NEGATIVE) & (d > inner[:, None]) & (d < inner[:, None] + 0.5)
    planner, epoch, table = (
        SemiHard(0.5, 4, 2, per_identity=5),
        Epoch(3, 8, relations),
        Embeddings(left, right, "euclidean"),
    )
    lists = planner.search(epoch, table, np.arange(60))
    for row, found in enumerate(lists):
        assert found[found >= 0].tolist() == sorted(np.flatnonzero(inside[row]), key=d[row].__getitem__)[:4]

    capped = planner.settle(epoch, table, lists)
    assert all(set(kept) <= {-1, *found} for kept, found in zip(capped, lists, strict=True))
    if relations.references.labels is not None:
        ends = np.concatenate([np.nonzero(capped >= 0)[0], capped[capped >= 0]])
        assert max(count for label, count in Counter(relations.references.labels[ends]).items() if label >= 0) == 5


@pytest.mark.parametrize("mining", ["batch-hard", "semi-hard"])
def test_the_gradient_is_the_numerical_one(mining):
    views = torch.randn(2, 12, 3, dtype=torch.float64, generator=torch.manual_seed(0)).requires_grad_()

    def loss(views):
        objective = Triplet(1, mining)
        return objective(views[0], views[1], torch.arange(12) // 3).value

    assert torch.autograd.gradcheck(loss, views)


@pytest.mark.parametrize("miner", [batch_hard, semi_hard])
@pytest.mark.parametrize(
    ("embeddings", "references", "cause"),
    [
        (torch.tensor([[0.0], [1], [torch.nan], [3]]), None, "Row 2 of embeddings holds NaN"),
        (torch.eye(4), torch.eye(4).log(), "Row 0 of references holds NaN or infinity"),
        (torch.zeros(0, 4), None, "one vector per row"),
        (torch.zeros(4, 2, 2), None, "one vector per row"),
        (torch.eye(4), torch.zeros(4, 3), r"references are \(4, 3\)"),
        (torch.eye(4), torch.zeros(6, 4), r"relations of shape \(4, 6\)"),
    ],
)
def test_a_bad_batch_is_refused(miner, embeddings, references, cause):
    with pytest.raises(InputError, match=cause):
        miner(embeddings, [0, 0, 1, 1], references)
