import numpy as np
import pandas as pd
import pytest
import torch

from hardneg.miners import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    InputError,
    Places,
    Relations,
    nearby_negatives,
    sample_positives,
    similar_negatives,
)
from tests.pairs import plain_relation, random_columns, random_relations


@pytest.mark.parametrize("seed", range(40))
def test_blocks_follow_the_rule_pair_by_pair(seed):
    columns = random_columns(seed) | {"otherwise": UNKNOWN if seed % 5 == 0 else NEGATIVE}
    relations = Relations(**columns)
    expected = [[plain_relation(columns, i, j) for j in range(60)] for i in range(60)]
    np.testing.assert_array_equal(relations.among(range(60)), expected)
    assert relations.between(3, 7) == expected[3][7]


def test_shared_contents_are_not_closed_transitively():
    relations = Relations(3, two_views=True, query_content=list("aab"), reference_content=list("xyy"))
    assert (relations.among(range(3)) == POSITIVE).tolist() == [[1, 1, 1], [1, 1, 1], [0, 1, 1]]


def test_labels_of_any_type_compare_by_value():
    for labels in (list(torch.tensor([0, 0, 1])), np.array(["a", "a", "b"]), pd.array([7, 7, None])):
        assert Relations(3, labels=labels).between(0, 1) == POSITIVE
    assert Relations(3, labels=labels).between(0, 2) == UNKNOWN


def test_degrees_are_converted_and_wrap_at_the_date_line():
    places = Places.from_degrees([40, 40.5, 46.28, 0, 0, 0], [-100, -100, -100, 179.9995, -179.9995, 260])
    assert (places.metres(0, [1, 2]) / 1000).round().tolist() == [56, 698]
    assert places.metres(3, 4) == pytest.approx(111.2, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"verdicts": {(1, 1): NEGATIVE}}, "negative of itself"),
        ({"verdicts": {(1, 5): NEGATIVE}}, "there are 3 rows"),
        ({"positive_within": 50, "negative_beyond": 10}, "must lie between"),
        ({"labels": [1, 2]}, "2 entries for 3 rows"),
    ],
)
def test_bad_relations(arguments, message):
    with pytest.raises(InputError, match=message):
        Relations(3, **arguments)


def first_negatives(relations, scores, k):
    scores = np.where(relations.among(range(len(relations))) == NEGATIVE, scores, -np.inf)
    return -np.sort(-scores, axis=1)[:, :k]


@pytest.mark.parametrize("seed", range(15))
def test_neighbour_lists_hold_the_best_negatives(seed):
    relations, rng = random_relations(seed), np.random.default_rng(seed)
    queries, references, k = rng.normal(size=(60, 5)), rng.normal(size=(60, 5)), int(rng.choice([1, 9, 60]))
    cases = [(similar_negatives(queries, references, k, relations, "dot"), queries @ references.T)]
    if places := relations.places:
        metres = places.metres(*np.ogrid[:60, :60])
        cases.append((nearby_negatives(k, relations), np.where(np.isnan(metres), -np.inf, -metres)))
    for lists, scores in cases:
        found = np.where(lists >= 0, np.take_along_axis(scores, lists, 1), -np.inf)
        np.testing.assert_allclose(found, first_negatives(relations, scores, k))


def test_negatives_are_found_behind_any_number_of_positives():
    points = np.arange(503.0)[:, None]
    relations = Relations(503, labels=[0] * 500 + [1, 2, 3])
    assert similar_negatives(points[:1], points, 4, relations, "euclidean", np.arange(1)).tolist() == [
        [500, 501, 502, -1]
    ]


@pytest.mark.parametrize("seed", range(15))
def test_sampled_positives_are_all_the_positives_if_there_is_room(seed):
    relations = random_relations(seed, two_views=False)
    sampled = sample_positives(relations, 100, np.random.default_rng(0))
    for row, block in enumerate(relations.among(range(60))):
        assert set(sampled[row]) - {-1} == set(np.flatnonzero(block == POSITIVE))
