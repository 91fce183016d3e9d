"""Rows with thousands of positives get the right negatives, without a look at each of their pairs."""

import numpy as np
import pytest

from hardneg.miners import (
    NEGATIVE,
    POSITIVE,
    Embeddings,
    Epoch,
    Graph,
    Places,
    Relations,
    Selection,
    mine,
    sample_positives,
)
from hardneg.miners.negatives.positive_scores import nearest_positives


def crowded(kind, size):
    """Half of the rows match each other, and lie closest to each other."""
    rng, half = np.random.default_rng(0), size // 2
    points = rng.normal(size=(size, 8))
    points[:half] = 3 + points[:half] / 10
    keys = np.r_[np.zeros(half, int), 1 + np.arange(size - half)]
    metres = 1000.0 * keys + rng.uniform(0, 3, size) * (kind == "near one point")
    options = {
        "one query": {"two_views": True, "query_content": keys},
        "one query, with labels": {"two_views": True, "query_content": keys, "labels": np.arange(size)},
        "one point": {"places": Places.from_metres(metres, np.zeros(size))},
        "near one point": {"places": Places.from_metres(metres, np.zeros(size)), "positive_within": 10},
    }
    return Embeddings(points, points), Relations(size, **options[kind])


KINDS = ["one query", "one query, with labels", "one point", "near one point"]


@pytest.mark.parametrize("kind", KINDS)
def test_negatives_and_positives_are_those_of_brute_force(kind):
    table, relations = crowded(kind, 400)
    unit = table.queries / np.linalg.norm(table.queries, axis=1, keepdims=True)
    scores, block, rows = unit @ unit.T, relations.among(range(400)), np.arange(400)
    mined = mine(table, relations, Selection(3))
    np.testing.assert_array_equal(mined.negatives, np.argsort(-np.where(block == NEGATIVE, scores, -9))[:, :3])
    best = np.where((block == POSITIVE).any(axis=1), np.where(block == POSITIVE, scores, -9).argmax(axis=1), -1)
    np.testing.assert_array_equal(nearest_positives(table, relations, rows, rows)[0], best)
    assert mined.removed[0] >= 200 * 199


@pytest.mark.parametrize("kind", KINDS)
def test_the_work_grows_with_the_rows_and_not_with_their_pairs(kind, monkeypatch):
    table, relations = crowded(kind, 3000)
    looked_up, between = [], Relations.between

    def counted(*arguments):
        answers = between(*arguments)
        looked_up.append(answers.size)
        return answers

    monkeypatch.setattr(Relations, "between", counted)
    mine(table, relations, Selection(3))
    epoch, planner = Epoch(2, 16, relations), Graph()
    planner.plan(epoch, planner.search(epoch, table, np.arange(3000)))
    assert sum(looked_up) < 100 * 3000


def test_a_row_beside_a_crowd_keeps_its_positives_in_it():
    metres = np.r_[np.zeros(100), 8, 16]
    relations = Relations(102, places=Places.from_metres(metres, np.zeros(102)), positive_within=10)
    lists = sample_positives(relations, 200, np.random.default_rng(0))
    for row, block in enumerate(relations.among(range(102))):
        assert sorted(lists[row][lists[row] >= 0]) == np.flatnonzero(block == POSITIVE).tolist()
