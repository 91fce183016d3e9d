from collections import Counter

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from hardneg.miners import NEGATIVE, POSITIVE, Assignment, Embeddings, Epoch, Relations, assign
from hardneg.miners.negatives import auction
from hardneg.miners.planners.assignment import noise_at
from hardneg.models import PairLoss
from tests.pairs import random_relations


def unit(count, width=32, seed=0, shift=0.0):
    vectors = np.random.default_rng(seed).normal(size=(count, width)) + shift
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def assert_legal(matches, relations):
    rows = np.flatnonzero(matches >= 0)
    assert len(set(matches[rows])) == len(rows) and (relations.between(rows, matches[rows]) == NEGATIVE).all()


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_total_matches_scipys(metric, shift):
    left, right = unit(800, seed=1, shift=shift), unit(800, seed=2, shift=shift) * np.linspace(1, 2, 800)[:, None]
    relations = Relations(800, two_views=True, labels=np.arange(800) // 100)
    scores = {
        "cosine": left @ right.T / np.linalg.norm(right, axis=1),
        "dot": left @ right.T,
        "euclidean": -np.linalg.norm(left[:, None] - right, axis=2),
    }[metric]
    best = linear_sum_assignment(np.where(relations.among(range(800)) == NEGATIVE, scores, -np.inf), maximize=True)
    matches = assign(Embeddings(left, right, metric), relations)[:, 0]
    assert_legal(matches, relations)
    assert matches.min() >= 0 and scores[range(800), matches].sum() == pytest.approx(scores[best].sum(), rel=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_as_many_rows_are_matched_as_can_be(seed):
    relations, vectors = random_relations(seed, two_views=True), unit(60, 4, seed)
    if seed % 2:
        relations = Relations(60, two_views=True, labels=np.random.default_rng(seed).random(60) < 0.3)
    legal = relations.among(range(60)) == NEGATIVE
    matches = assign(Embeddings(vectors, vectors), relations)[:, 0]
    assert_legal(matches, relations)
    assert (matches >= 0).sum() == legal[linear_sum_assignment(legal, maximize=True)].sum()


def test_a_class_of_over_half_leaves_rows_unmatched_and_a_class_of_one_sits_out():
    relations, vectors = Relations(11, labels=list("aaaaaabbccd")), unit(11)
    matches = assign(Embeddings(vectors, vectors), relations)[:, 0]
    assert_legal(matches, relations)
    assert (matches[:10] < 0).sum() == 2 and matches[10] == -1 and 10 not in matches


@pytest.mark.parametrize("kind", ["collapsed", "two clumps"])
def test_rows_that_all_want_the_same_columns_are_all_matched(kind):
    left, right = (np.eye(2)[(np.arange(1000) < cut) * 1] + unit(1000, 2) / 100 for cut in (800, 200))
    table = Embeddings(left, right) if kind == "two clumps" else Embeddings(*np.ones((2, 1000, 4)))
    assert sorted(assign(table, Relations(1000, two_views=True))[:, 0]) == list(range(1000))


@pytest.mark.parametrize("compiled", [False, True])
def test_greedy_is_not_optimal_and_a_contest_ends(compiled, monkeypatch):
    monkeypatch.setattr(auction._compiler, "worth", 0 if compiled else np.inf)
    nothing = np.full(2, -np.inf)
    lists = [[0, 1, 2], [0, 2, 1]], np.array([[0.9, 0.8, 0.1], [0.85, 0.3, 0.2]])
    assert auction.auction(lists, nothing, None, columns=3, span=1).tolist() == [1, 0]
    assert auction.auction(([[0], [0]], np.array([[0.4], [0.9]])), nothing, None, columns=1, span=1).tolist() == [-1, 0]


@pytest.mark.parametrize(
    ("noise", "rank", "mutual"), [(0, 1, 0.98), (0.25, 3, 0.18), (1, 7, 0.07), (10, 47.5, 0.01), (1000, 480, 0)]
)
def test_noise_sets_the_hardness(noise, rank, mutual):
    vectors = unit(1000)
    scores = vectors @ vectors.T - 9 * np.eye(1000)
    matches = assign(Embeddings(vectors, vectors), Relations(1000, two_views=True), noise)[:, 0]
    assert np.median((scores >= scores[range(1000), matches, None]).sum(1)) == pytest.approx(rank, rel=0.25, abs=1)
    assert (matches[matches] == np.arange(1000)).mean() == pytest.approx(mutual, abs=0.06)


def test_the_notebooks_schedule():
    epochs = {1: 1000, 10: 1000, 11: 100, 16: 63.1, 60: 1.585, 61: 1, 151: 0.5, 250: 0.25, 251: 1, 301: 0.5, 400: 0.25}
    assert [noise_at((epoch - 1) / 400) for epoch in epochs] == pytest.approx(list(epochs.values()), rel=1e-3)


def test_each_item_is_twice_a_positive_and_twice_a_negative_and_no_pair_recurs():
    relations, planner = Relations(200, labels=np.arange(200) // 5), Assignment(noise=0)
    table, first = Embeddings(unit(200), unit(200)), Epoch(1, 64, relations, of=9)
    shards = [planner.search(first, table, rows) for rows in np.split(np.arange(200), [70])]
    lists, negatives, positives = planner.settle(first, table, np.concatenate(shards)), [], []
    for number in range(1, 6):
        batches = planner.plan(Epoch(number, 64, relations, of=9), lists)
        pairs = np.concatenate(batches).reshape(-1, 2)
        assert len(batches[0]) == 64 and relations.between(*pairs.T).tolist() == [POSITIVE, NEGATIVE] * 200
        assert set(Counter(pairs[::2].flat).values()) == set(Counter(pairs[1::2].flat).values()) == {2}
        positives.append({tuple(pair) for pair in pairs[::2]})
        negatives += {frozenset(pair) for pair in pairs[1::2]}
    assert len(set(negatives)) == len(negatives) and positives[0] != positives[1]


def test_the_pair_loss_is_cross_entropy_on_the_planned_pairs():
    vectors, block = torch.tensor(unit(8)), Relations(8, labels=list("aabcddab")).among(range(8))
    logits = 10 * ((vectors[::2] * vectors[1::2]).sum(1) - 0.5)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor([1.0, 0, 1, 0]).double())
    assert PairLoss()(vectors, None, block).value.item() == pytest.approx(expected.item(), rel=1e-6)
