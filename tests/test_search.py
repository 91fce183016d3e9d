"""`nearest` against float64 brute force, on both paths."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from hardneg.miners import InputError, nearest
from hardneg.miners.search import dense, exact

METRICS = ["cosine", "dot", "euclidean"]


@pytest.fixture(params=["dense", "screen"])
def path(request, monkeypatch):
    monkeypatch.setattr(exact._screen_warmth, "worth", 0 if request.param == "screen" else np.inf)


def brute_scores(queries, references, metric):
    q, r = np.asarray(queries, np.float64), np.asarray(references, np.float64)
    if metric == "euclidean":
        return -np.stack([np.linalg.norm(r - row, axis=1) for row in q])
    scores = np.stack([(r * row).sum(1) for row in q])
    if metric == "cosine":
        scores /= np.maximum(np.outer(np.linalg.norm(q, axis=1), np.linalg.norm(r, axis=1)), 1e-300)
    return scores


def assert_exact(queries, references, k, metric):
    scores, indices = nearest(queries, references, k, metric)
    truth = brute_scores(queries, references, metric)
    best = -np.sort(-truth, axis=1)[:, :k]
    np.testing.assert_allclose(np.take_along_axis(truth, indices, 1), best, rtol=1e-11, atol=0)
    np.testing.assert_allclose(scores, best, rtol=1e-6, atol=1e-37)
    assert (np.diff(np.sort(indices), axis=1) > 0).all()
    return indices


def awkward(kind, count, width, rng):
    x = rng.standard_normal((count, width))
    return {
        "plain": lambda: x,
        "sorted": lambda: x * 0.3 + np.linspace(-1, 1, count)[:, None],
        "duplicates": lambda: x[rng.integers(count // 20 + 1, size=count)],
        "nearly collapsed": lambda: 1 + x * 1e-4,
        "collapsed": lambda: np.ones_like(x),
        "far from the origin": lambda: x + 1e4,
        "unequal norms": lambda: x * 10 ** rng.uniform(-8, 8, (count, 1)),
        "tiny": lambda: x * 1e-18,
        "huge": lambda: x * 1e17,
        "tight clusters": lambda: np.eye(width)[rng.integers(min(width, 3), size=count)] + x * 1e-5,
        "some zeros": lambda: x * (rng.random((count, 1)) < 0.5),
    }[kind]().astype(np.float32)


KINDS = ["plain", "sorted", "duplicates", "nearly collapsed", "collapsed", "far from the origin"]
KINDS += ["unequal norms", "tiny", "huge", "tight clusters", "some zeros"]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_vectors_are_exact_and_the_paths_agree(kind, metric, monkeypatch):
    rng = np.random.default_rng(0)
    queries, references = awkward(kind, 37, 33, rng), awkward(kind, 9001, 33, rng)
    found = []
    for worth in (0, np.inf):
        monkeypatch.setattr(exact._screen_warmth, "worth", worth)
        found.append(assert_exact(queries, references, 20, metric))
    assert (found[0] == found[1]).mean() > 0.99  # scores that straddle the 12th digit may swap


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes(seed, path):
    rng = np.random.default_rng(seed)
    count, size, width = rng.integers(1, 60), rng.integers(1, 3000), rng.integers(1, 130)
    queries, references = (awkward(rng.choice(KINDS), n, width, rng) for n in (count, size))
    assert_exact(queries, references, int(rng.choice([1, 7, 128, size - 1 or 1, size])), rng.choice(METRICS))


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
def test_ties_go_to_the_lower_index(metric, path):
    rng = np.random.default_rng(1)
    queries, references = rng.integers(-2, 3, (50, 6)), rng.integers(-2, 3, (20_000, 6))
    expected = np.argsort(-brute_scores(queries, references, metric), axis=1, kind="stable")[:, :30]
    np.testing.assert_array_equal(nearest(queries, references, 30, metric)[1], expected)


def test_parallel_vectors_tie_under_cosine(path):
    references = np.outer(np.arange(1, 101), [3, 7, 11]).astype(np.float32)
    assert nearest([[1.0, 2.0, 2.0]], references, 5)[1].tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["plain", "sorted", "nearly collapsed", "far from the origin"])
def test_the_screen_proves_its_own_answers(kind, metric, monkeypatch):
    rng = np.random.default_rng(2)
    redone, redo = [], dense.candidates
    monkeypatch.setattr(exact._screen_warmth, "worth", 0)
    monkeypatch.setattr(dense, "candidates", lambda rows, *rest: redone.append(len(rows)) or redo(rows, *rest))
    nearest(awkward(kind, 500, 48, rng), awkward(kind, 5000, 48, rng), 32, metric)
    assert sum(redone) <= 10


def test_threads_do_not_change_the_answer(path):
    vectors, before = awkward("duplicates", 2000, 24, np.random.default_rng(3)), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        one = nearest(vectors, vectors, 40)
        torch.set_num_threads(3)
        np.testing.assert_array_equal(nearest(vectors, vectors, 40), one)
    finally:
        torch.set_num_threads(before)


def test_inputs_keep_their_kind_and_their_values(tmp_path, path):
    vectors = np.random.default_rng(4).standard_normal((300, 8))
    np.save(tmp_path / "vectors.npy", vectors)
    tensor = torch.tensor(vectors, requires_grad=True)
    for metric in METRICS:
        expected = nearest(vectors, np.load(tmp_path / "vectors.npy", mmap_mode="r"), 5, metric)[1]
        scores, indices = nearest(tensor, np.asfortranarray(vectors), 5, metric)
        assert (scores.dtype, indices.dtype) == (torch.float32, torch.int64)
        assert isinstance(expected, np.ndarray) and indices.tolist() == expected.tolist()
    np.testing.assert_array_equal(tensor.detach(), vectors)
    assert nearest(tensor.bfloat16(), tensor.half(), 1)[1].flatten().tolist() == list(range(300))


def test_k_beyond_the_references_returns_no_padding():
    assert nearest(np.eye(3), np.eye(3), 5)[1].tolist() == [[0, 1, 2], [1, 0, 2], [2, 0, 1]]
    assert nearest(np.ones((0, 3)), np.eye(3), 2)[1].shape == (0, 2)
    assert nearest(np.eye(3), np.ones((0, 3)), 2)[1].shape == (3, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(2), [[1, 0], [np.nan, 1]], 1), "Row 1 of references holds NaN"),
        (([[np.inf, 0]], np.eye(2), 1), "Row 0 of queries"),
        ((np.eye(2), np.eye(3), 1), "2 dimensions, but references have 3"),
        ((np.ones(3), np.eye(3), 1), "one vector per row"),
        (([["a"]], np.eye(1), 1), "matrix of numbers"),
        ((np.eye(2), np.eye(2), 0), "at least 1"),
        ((np.eye(2), np.eye(2), 1, "cosin"), "Did you mean 'cosine'"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        nearest(*arguments)


def test_a_small_search_loads_no_compiler_and_no_heavy_package():
    code = """
import sys, numpy, hardneg.miners, hardneg.models
hardneg.miners.nearest(numpy.eye(100), numpy.eye(100), 3)
assert not {"numba", "ray", "mlflow", "pandas", "pydantic"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_tile_for_wide_registers_is_exact(tmp_path):
    """Its code is portable, so any processor can run it, in halves if need be."""
    code = """
import numba, numba.core.codegen as codegen, numpy as np
numba.njit(lambda: 0)()  # numba settles on the real processor
real = codegen.get_host_cpu_features
codegen.get_host_cpu_features = lambda: "+avx512bw"
from hardneg.miners.search import exact, kernels
codegen.get_host_cpu_features = real
from tests.test_search import METRICS, assert_exact
exact._screen_warmth.worth = 0
rng = np.random.default_rng(0)
for metric in METRICS:
    assert_exact(rng.standard_normal((50, 37)), rng.standard_normal((5000, 37)), 20, metric)
assert kernels.COLUMNS == 32 and kernels.scan.signatures
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
