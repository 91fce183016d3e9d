"""`nearest` against float64 brute force, on every path."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from hardneg.miners import Approximate, Index, InputError, nearest
from hardneg.miners.search import exact, float64_screen, integer_screens, kernels
from hardneg.miners.search.approximate import recall
from hardneg.miners.search.centring import Centring
from hardneg.miners.search.vectors import Vectors
from tests.pretend_gpu import pretend_gpu

METRICS = ["cosine", "dot", "euclidean"]


PATHS = ["dense", "integers", "bytes", "tiles", "uncentred", "streamed", "triton"]


def take(path, monkeypatch):
    """Send every search down one path. Without a GPU, Triton's interpreter runs its kernels."""
    monkeypatch.setattr(exact, "SMALL", np.inf if path == "dense" else 0)
    monkeypatch.setattr(exact, "FEW", np.inf if path == "uncentred" else 0)
    monkeypatch.setattr(exact._screen_compiler, "worth", 0 if path in ("integers", "bytes") else np.inf)
    monkeypatch.setattr(exact, "_bytes_pay", lambda *_: path == "bytes")
    monkeypatch.setattr(integer_screens.Int8Screen, "suits", lambda *_: True)
    monkeypatch.setattr(exact, "_on_gpu", lambda _: path in ("streamed", "triton"))
    monkeypatch.setattr(exact, "_rows_that_fit", lambda rows, _: 700 if path == "streamed" else len(rows))
    monkeypatch.setenv("HARDNEG_TRITON", str(int(path == "triton")))
    if path == "triton":
        pytest.importorskip("triton")


@pytest.fixture(params=PATHS[:-1])
def path(request, monkeypatch):
    take(request.param, monkeypatch)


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


def awkward(kind, count, width, rng, metric="cosine"):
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
        "signs": lambda: np.sign(x),
        "spiky": lambda: x**7,
        "some zeros": lambda: x * np.where(rng.random((count, 1)) < 0.5, 1, 1e-30 * (metric == "cosine")),
    }[kind]().astype(np.float32)


KINDS = ["plain", "sorted", "duplicates", "nearly collapsed", "collapsed", "far from the origin"]
KINDS += ["unequal norms", "tiny", "huge", "tight clusters", "signs", "spiky", "some zeros"]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_vectors_are_exact_and_the_paths_agree(kind, metric, monkeypatch):
    rng = np.random.default_rng(0)
    queries, references = awkward(kind, 37, 33, rng, metric), awkward(kind, 9001, 33, rng, metric)
    found = []
    for path in PATHS[:-1]:
        take(path, monkeypatch)
        found.append(assert_exact(queries, references, 20, metric))
        rows, places = np.nonzero(found[0] != found[-1])  # only scores that straddle the 12th digit may swap
        truth = brute_scores(queries[rows], references, metric) if len(rows) else np.zeros((0, 1))
        swapped = [truth[np.arange(len(rows)), lists[rows, places]] for lists in (found[0], found[-1])]
        assert len(rows) < 8 and (swapped[0] != swapped[1]).all()  # an exact tie always goes to the lower index


def assert_sifted(queries, references, k, metric, rng):
    """Each ceiling is some reference's own score, so ties with it abound."""
    truth, every = brute_scores(queries, references, metric), np.arange(len(queries))
    ceilings = np.sort(truth)[every, (len(references) * rng.random(len(queries)) ** 0.3).astype(int)]
    ceilings[:3] = np.inf, -np.inf, np.sort(truth[2])[k // 2]
    theirs, ours = rng.integers(5, size=len(references)), rng.integers(-1, 5, size=len(queries))
    found = Index(references, metric, theirs).search(queries, k, ceilings, ours)
    truth[ours[:, None] == theirs] = -np.inf
    # Within these margins of a ceiling, the order of a float64 sum decides.
    low, high = ((truth > (ceilings * (1 + np.sign(ceilings) * gap))[:, None]).sum(1) for gap in (1e-11, 1e-13))
    assert (low <= found.above.numpy()).all() and (found.above.numpy() <= high).all()
    ranked = np.pad(-np.sort(-truth), [(0, 0), (0, k)], constant_values=-np.inf)
    expected = np.take_along_axis(ranked, found.above.numpy()[:, None] + np.arange(k), 1)
    np.testing.assert_allclose(found.scores, expected, rtol=1e-11)
    listed = found.indices.numpy() >= 0
    assert (listed == np.isfinite(expected)).all()
    np.testing.assert_allclose(truth[every[:, None], found.indices][listed], expected[listed], rtol=1e-11)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_ceilings_and_groups_apply_to_the_whole_table(kind, metric, path):
    rng = np.random.default_rng(5)
    assert_sifted(awkward(kind, 23, 17, rng, metric), awkward(kind, 1500, 17, rng, metric), 12, metric, rng)


@pytest.mark.parametrize(("kind", "metric"), [(kind, METRICS[at % 3]) for at, kind in enumerate(KINDS)])
def test_the_triton_kernels_are_exact(kind, metric, monkeypatch):
    take("triton", monkeypatch)
    rng = np.random.default_rng(6)
    queries, references = awkward(kind, 4, 70, rng), awkward(kind, 1100, 70, rng)
    assert_exact(queries, references, 9, metric)
    assert_sifted(queries, references, 9, metric, rng)


@pytest.mark.parametrize("method", ["ivf", "hnsw"])
@pytest.mark.parametrize("metric", METRICS)
def test_an_approximate_index_finds_most_and_never_runs_short(method, metric):
    rng = np.random.default_rng(7)
    points = (2 * rng.normal(size=(30, 12))[rng.integers(30, size=4000)] + rng.normal(size=(4000, 12))).astype("f4")
    index, groups = Approximate(points, metric, np.arange(4000), method), np.arange(50)
    found, truth = index.search(points[:50], 10, groups=groups), brute_scores(points[:50], points, metric)
    np.testing.assert_allclose(found.scores, np.take_along_axis(truth, found.indices.numpy(), 1))
    np.fill_diagonal(truth, -np.inf)
    assert recall(found.indices.numpy(), np.argsort(-truth)[:, :10]) > (0.88 if metric == "dot" else 0.97)
    lazy = Approximate(rng.normal(size=(4000, 64)), metric, method=method, effort=0.01)
    probes = rng.normal(size=(50, 64))
    assert recall(lazy.search(probes, 10).indices.numpy(), nearest(probes, lazy.rows.numpy(), 10, metric)[1]) < 0.9
    deep = index.search(points[:50], 10, ceiling := np.median(truth, axis=1))
    assert deep.indices.min() >= 0 and (deep.scores.numpy() <= ceiling[:, None]).all()
    np.testing.assert_array_equal(deep.indices, nearest(points[:50], points, 10, metric, ceiling)[1])


@pytest.mark.parametrize("seed", range(20))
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
@pytest.mark.parametrize("screen", ["integers", "tiles", "triton"])
def test_a_screen_proves_its_own_answers(screen, kind, metric, monkeypatch):
    rng, count = np.random.default_rng(2), 3 if screen == "triton" else 500
    redone, redo = [], float64_screen.Float64Screen.candidates
    take(screen, monkeypatch)
    monkeypatch.setattr(
        float64_screen.Float64Screen, "candidates", lambda *given: redone.append(len(given[1])) or redo(*given)
    )
    queries, references = awkward(kind, count, 48, rng), awkward(kind, 2500, 48, rng)
    best = Index(references, metric).search(queries, 32)
    nearest(queries, references, 8, metric, ceiling=best.scores[:, -1])
    assert sum(redone) <= count // 25


@pytest.mark.skipif(not kernels.BYTES, reason="This processor has no products of bytes.")
@pytest.mark.parametrize("width", [5, 64, 257, 1024])
@pytest.mark.parametrize("kind", ["plain", "signs", "spiky"])
def test_bytes_do_not_overflow_on_the_largest_products(kind, width):
    """A row with itself or its opposite gives them. The frame is the origin's, so that signs stay signs."""
    rows = torch.from_numpy(awkward(kind, 400, width, np.random.default_rng(9)))
    queries, references = (Vectors.checked(r, "", "cosine", rows.device) for r in (rows, torch.cat([rows, -rows])))
    screen = integer_screens.Int8Screen(references, Centring(*torch.zeros(2, width, dtype=torch.float64), "cosine"))
    screen.spare = 1000  # room for all
    scores = screen.candidates(queries, 1).scores
    assert (scores.amax(1) > 1 - 1e-12).all() and (scores[scores.isfinite()] > -0.99).all()


@pytest.mark.skipif(not kernels.BYTES, reason="This processor has no products of bytes.")
def test_bytes_serve_a_large_search_unless_near_ties_defeat_them(monkeypatch):
    rng, served, candidates = np.random.default_rng(10), [], integer_screens.Int8Screen.candidates
    monkeypatch.setattr(exact._screen_compiler, "worth", 0)
    monkeypatch.setattr(
        integer_screens.Int8Screen, "candidates", lambda *given: served.append(len(given[1])) or candidates(*given)
    )
    queries, references = awkward("plain", 1000, 96, rng), awkward("plain", 6000, 96, rng)
    assert_exact(queries, references, 5, "dot")
    assert served == [integer_screens.TRIAL, 1000]
    assert_exact(queries, references * 1e-2 + np.eye(96)[np.arange(6000) % 2] * 9, 5, "dot")
    assert served[2:] == [integer_screens.TRIAL]


@pytest.mark.parametrize(("left", "right", "first"), [(1e19, 1e-41, 1), (1e-145, 1e-162, 1e-162)])
def test_float64_at_the_edges_of_its_range(left, right, first, path):
    queries, references = np.split(np.random.default_rng(11).standard_normal((1520, 16)), [20])
    references *= np.where(np.arange(1500) == 0, first, right)[:, None]
    queries[:9] *= left
    queries[9:] *= min(left, 1)
    expected = np.argsort(-brute_scores(queries, references, "dot"), kind="stable")[:, :5]
    np.testing.assert_array_equal(nearest(queries, references, 5, "dot")[1], expected)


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
@pytest.mark.skipif(not kernels.BYTES, reason="The tiles for other x86 processors need one to run on.")
@pytest.mark.parametrize(
    ("processor", "features", "instructions"),
    [
        ("znver3", "+avx2", "vpmaddwd.*ymm vpmaddubsw.*ymm"),
        ("skylake-avx512", "+avx2,+avx512bw", "vpmaddwd.*zmm vpmaddubsw.*zmm"),
        ("znver4", "+avx2,+avx512bw,+avx512vnni", "vpdpbusd.*zmm"),
        ("sapphirerapids", "+avx2,+avx512bw,+avx512vnni", "vpdpbusd.*zmm"),
        ("alderlake", "+avx2,+avxvnni", "vpdpbusd.*ymm"),
    ],
)
def test_the_tiles_of_other_processors_compile_and_are_exact(processor, features, instructions, tmp_path):
    """They are compiled for that processor, and then run on this one, with portable code for its own instructions."""
    command, environment = [sys.executable, "-m", "tests.other_tiles"], os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    assembly = subprocess.check_output([*command, "compile"], env=environment | target, text=True)
    assert all(re.search(instruction, assembly) for instruction in instructions.split())
    subprocess.run([*command, features], check=True, env=environment)


def test_near_duplicates_far_from_the_centre_are_told_apart(path):
    rng = np.random.default_rng(8)
    references = rng.standard_normal((900, 16))
    references[::9] = 1e4 + 1e-3 * references[::9]
    references[4] = np.nextafter(references[151].astype("f4"), np.float32(9))
    assert_exact(references[:160], references, 5, "euclidean")


def test_building_an_approximate_index_leaves_the_threads_as_they_were():
    before = torch.get_num_threads()
    Approximate(np.eye(8), method="hnsw")
    assert torch.get_num_threads() == before


@pytest.mark.slow
def test_the_triton_kernels_compile_for_a_real_gpu(tmp_path):
    """Compiling needs no GPU. The interpreter accepts code that the compiler refuses."""
    pytest.importorskip("triton")
    code = """
import triton
from triton.backends.compiler import GPUTarget
from hardneg.miners.search.triton_screen import _mark, _rescore

def assembly(kernel, types, **constants):
    signature = dict(zip(kernel.arg_names, types.split())) | dict.fromkeys(constants, "constexpr")
    return triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32)).asm["ptx"]

types = "*fp16 *fp32 *fp32 *fp32 *i32 *fp16 *fp32 *i32 *i32 *i32 i32 i32 i32"
plain = {"CAPPED": False, "GROUPED": False, "left_groups": None, "right_groups": None}
for options in (plain, {"CAPPED": True, "GROUPED": True}):
    assert "wgmma" in assembly(_mark, types, WIDTH=768, SIDE=128, DEPTH=64, **options)  # it uses the tensor cores
assert "f64" in assembly(_rescore, "*fp32 *fp32 *i64 *i64 *fp64 i32", WIDTH=97, EUCLIDEAN=True, SIDE=32)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("free_bytes", [1 << 32, 400_000])
def test_a_gpu_gives_the_cpus_answer_whether_or_not_the_references_fit(metric, free_bytes, monkeypatch):
    rng = np.random.default_rng(12)
    queries, references = torch.tensor(awkward("plain", 300, 16, rng)), torch.tensor(awkward("plain", 4000, 16, rng))
    groups = np.arange(4000) % 7
    expected = Index(references, metric, groups).search(queries, 9, 0.5, groups[:300])
    monkeypatch.setenv("HARDNEG_TRITON", "0")
    with pretend_gpu() as gpu, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, free_bytes))
        found = Index(references, metric, groups, "cuda").search(queries.cuda(), 9, 0.5, groups[:300])
        assert found.indices.is_cuda and (gpu.uploads > 7) == (free_bytes < 1e6)
        assert found.indices.cpu().equal(expected.indices) and found.above.cpu().equal(expected.above)
