import numpy as np
import pandas as pd
import pytest

from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.data.views import read_view
from hardneg.experiments.evaluation import ranks
from hardneg.experiments.evaluation.retrieval import Retrieval
from hardneg.miners import Embeddings


def dataset(**columns):
    manifest = Manifest.checked("table", pd.DataFrame({"split": "test"} | columns).astype(str))
    views = [read_view(manifest, side, Texts()) if side in manifest else None for side in ("query", "reference")]
    return Dataset(manifest, *views)


def ranks_of(data, table, **settings):
    scores = Retrieval(**settings).score(data, "test", lambda _: table)
    return dict(zip(scores.rows.tolist(), (1 / scores.values["mrr"]).round().tolist(), strict=True))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("shortlist", [6, 1000])
def test_ranks_match_brute_force(seed, shortlist, monkeypatch):
    monkeypatch.setattr(ranks, "SHORTLIST", shortlist)
    monkeypatch.setattr(ranks, "LARGE", shortlist)
    rng, two_views = np.random.default_rng(seed), seed % 2
    label, x = rng.integers(25, size=80), rng.integers(400, size=80)
    role = rng.choice(["query", "gallery", "both"], 80)
    references = {"reference": np.arange(100, 180)} if two_views else {}
    data = dataset(query=range(80), label=label, easting=x, northing=0 * x, role=role, **references)
    left, right = rng.integers(-2, 3, (2, 80, 3)).astype(np.float32)  # with many ties
    right = right if two_views else left
    metric = ["dot", "euclidean"][seed // 2 % 2]
    expected = {}
    for i in np.flatnonzero(role != "gallery"):
        gallery = np.flatnonzero((role != "query") & ((np.arange(80) != i) | bool(two_views)))
        scores = right[gallery] @ left[i] if metric == "dot" else -((right[gallery] - left[i]) ** 2).sum(1)
        match = (label[gallery] == label[i]) | (abs(x[gallery] - x[i]) <= 3)
        if match.any():
            expected[i] = 1 + (scores[~match] >= scores[match].max()).sum()
    assert ranks_of(data, Embeddings(left, right, metric), match_within=3) == expected


def test_a_collapsed_model_ranks_last():
    vectors = np.full((50, 33), 0.1, np.float32)
    data = dataset(query=range(50), reference=range(50, 100))
    assert set(ranks_of(data, Embeddings(vectors, vectors)).values()) == {50}


def test_a_shared_reference_is_in_the_gallery_once_and_its_copies_match():
    data = dataset(query=list("abcd"), reference=["x", "X", "x", "y"])
    queries, references = np.array([[1.0, 0]] * 4), np.array([[1.0, 0], [1, 0], [1, 0], [0, 1]])
    assert ranks_of(data, Embeddings(queries, references)) == {0: 1, 1: 1, 2: 1, 3: 2}


def test_a_querys_own_copy_is_no_match():
    data = dataset(query=list("aabc"), label=[1, 1, 1, 2])
    points = np.array([[0.0], [0], [5], [1]])
    assert ranks_of(data, Embeddings(points, points, "euclidean")) == {0: 2, 1: 2, 2: 2}


def test_slices_divide_the_queries():
    data = dataset(query=list("abc"), reference=list("xyz"), kind=["good", "good", "bad"])
    scores = Retrieval().score(data, "test", lambda _: Embeddings(np.eye(3)[[0, 1, 0]], np.eye(3)))
    slices = scores.by_slice(data, ["kind"])["kind"]
    assert {k: (v["queries"], v["recall_at_1"]) for k, v in slices.items()} == {"good": (2, 1), "bad": (1, 0)}
    assert scores.mean()["recall_at_1_percent"] == pytest.approx(2 / 3)
