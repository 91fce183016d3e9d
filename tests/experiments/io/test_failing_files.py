"""A write or a read that fails loses nothing, and says why."""

import resource
import shutil
import signal
from contextlib import contextmanager

import numpy as np
import pytest

from hardneg.experiments.data import views
from hardneg.experiments.training.trainer import Trainer
from hardneg.miners.compilation import compile_cached
from tests.samples import refuses, succeeds, vector_project


@contextmanager
def files_up_to(size):
    """A larger write fails, as on a full disk."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_failed_mine_leaves_the_old_output_and_its_protection(tmp_path):
    table = {"query": [f"q{row} " * 200 for row in range(50)], "reference": [f"r{row}" for row in range(50)]}
    run = vector_project(tmp_path, table, *np.random.default_rng(0).normal(size=(2, 50, 4)))
    run += ["--format", "triplet", "--out", tmp_path / "out.jsonl"]
    succeeds(*run, "--negatives", 1)
    before = contents(tmp_path)
    with files_up_to(100_000):
        assert "Cannot write" in refuses(*run, "--overwrite")
    assert contents(tmp_path) == before and "add --overwrite" in refuses(*run)


def test_a_failed_embed_leaves_the_old_vectors_and_no_partial_file(pictures, finished, tmp_path):
    run = ["embed", finished, pictures.parent / "pairs.csv", "--out", tmp_path, "--overwrite"]
    succeeds(*run)
    before = contents(tmp_path)
    with files_up_to(4000):
        assert "Cannot write" in refuses(*run)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("threads", [0, 2])
def test_a_picture_that_goes_bad_in_an_epoch_is_named(threads, pictures, tmp_path, monkeypatch):
    folder, take = shutil.copytree(pictures.parent, tmp_path / "data"), Trainer.begin_epoch

    def damaged(*arguments):
        for row in range(40, 50):
            (folder / f"img/r{row}.png").write_bytes(b"no picture")
        return take(*arguments)

    monkeypatch.setattr(views, "KEEP_BYTES", 0)
    monkeypatch.setattr(Trainer, "begin_epoch", damaged)
    run = ["train", folder / "recipe.yaml", f"hardware.loader_workers={threads}", "--workers", 0]
    message = refuses(*run, "--out", tmp_path / "run")
    assert "row '04" in message and f"cannot read {folder}/img/r4" in message


def test_kernels_compile_where_no_cache_can_be_written():
    scope = {}
    exec("def twice(x): return 2 * x", scope)  # numba finds no place for its cache, as in a read-only install
    assert compile_cached(scope["twice"])(21) == 42
