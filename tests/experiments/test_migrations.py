"""What users have stored opens in every later release. tests/stored/ has a sample of each format, never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from hardneg.miners import HardBatches, Relations
from tests.samples import result_of, succeeds, tracked
from tests.stored_inputs import write_pretrained_inputs

RECIPE = """
name: stored
epochs: 3
batch_size: 4
data: {manifest: pairs.csv, verdicts: reviewed.csv}
inputs: {use: images, size: 4}
encoder: {use: small, width: 2, depth: 1, dimensions: 4}
planner: {use: dss, switch_epoch: 1, refresh_every: 3}
"""


def write_inputs(folder):
    """The data that the samples were made from, byte for byte."""
    lines = ["id,query,reference,split"]
    for row in range(24):
        for side in (0, 1):
            pixels = bytes((row * 37 + place * place * (row + 3)) % 200 + 9 * side for place in range(16))
            (folder / f"{row}-{side}.pgm").write_bytes(b"P5 4 4 255\n" + pixels)
        lines.append(f"{row:03d},{row}-0.pgm,{row}-1.pgm,{['train', 'train', 'val', 'test'][row % 4]}")
    (folder / "pairs.csv").write_text("\n".join(lines))
    (folder / "reviewed.csv").write_text("anchor_id,candidate_id,verdict\n000,001,positive\n")
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "sweep.yaml").write_text("recipe: recipe.yaml\nset: {epochs: 1}\nspace: {planner.k: {grid: [1]}}\n")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored/1", tmp_path, dirs_exist_ok=True)
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_finished_run_is_scored_as_it_was(stored):
    assert json.loads(succeeds("evaluate", "run", "--json"))["test"] == result_of(stored / "run")["test"]
    assert "already finished" in succeeds("train", "recipe.yaml", "--out", "run", "--workers", 0)


def test_a_checkpoint_resumes_to_the_same_result(stored):
    then = result_of(stored / "run")
    for name in ("result.json", "weights.safetensors", "checkpoints/epoch-0003.safetensors"):
        (stored / "run" / name).unlink()
    output = succeeds("train", "recipe.yaml", "--out", "run", "--workers", 0)
    assert "Resuming after epoch 2" in output and "1 of 1 reviewed" in output and result_of(stored / "run") == then


def test_a_backlog_reaches_mlflow(stored):
    shutil.copy("untracked.json", "run")
    succeeds("train", "recipe.yaml", "--out", "run", "--workers", 0)
    assert tracked(stored / "run")[1].data.metrics["epoch"] >= 1


def test_a_sweep_opens(stored):
    assert "Trial 1 did best" in succeeds("sweep", "sweep.yaml", "--out", "sweep")


def test_a_record_rebuilds_from_stored_embeddings(stored):
    assert "is identical" in succeeds("mine", "mined.csv.record.json", "--out", "again.csv")


def test_an_audit_reports_and_takes_more_verdicts(stored):
    then = result_of(stored / "audit")
    succeeds("audit", "report", "audit")
    assert result_of(stored / "audit") == then
    assert "Added 1 new" in succeeds("audit", "add", "audit", "reviewed.csv", "--reviewer", "another")


def test_a_samplers_state_loads():
    sampler = HardBatches(Relations(4, two_views=True), 2)
    sampler.load_state_dict({"format": 1, "epoch": 1, "refreshed": 2, "neighbours": torch.tensor([[2], [3], [0], [1]])})
    assert sorted(map(sorted, sampler)) == [[0, 2], [1, 3]]


def test_an_old_ledger_keeps_its_lines_under_the_new_header(stored):
    then = (stored / "audit/verdicts.csv").read_text().splitlines()
    succeeds("audit", "add", "audit", "reviewed.csv", "--reviewer", "another")
    now = (stored / "audit/verdicts.csv").read_text().splitlines()
    assert now[0].startswith(then[0]) and now[1:-1] == then[1:]
    assert "1 of 1 reviewed" in succeeds(
        "mine", "pairs.csv", "--model", "run", "--verdicts", "audit/verdicts.csv", "--out", "a.csv"
    )


@pytest.fixture
def pretrained(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored/1/pretrained", tmp_path, dirs_exist_ok=True)
    write_pretrained_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("kind", "table"), [("text", "texts.csv"), ("pictures", "pictures.csv")])
@pytest.mark.parametrize("finished", [True, False])
def test_a_pretrained_run_embeds_evaluates_and_resumes_unchanged(kind, table, finished, pretrained):
    run = pretrained / f"{kind}-run"
    then, last = result_of(run), load_file(run / "checkpoints/epoch-0003.safetensors")
    if not finished:
        for name in ("result.json", "weights.safetensors", "checkpoints/epoch-0003.safetensors"):
            (run / name).unlink()
        succeeds("evaluate", run)
    succeeds("train", f"{kind}.yaml", "--out", run, "--workers", 0)
    again = load_file(run / "checkpoints/epoch-0003.safetensors")
    assert again.keys() == last.keys()
    for name in last:
        # Adam's averages hold raw gradients, which vary more with the number of threads than the weights do.
        tolerance = 1e-2 if name.startswith("optimizer/") else 2e-3
        torch.testing.assert_close(again[name], last[name], atol=tolerance, rtol=2e-3, msg=name)
    assert result_of(run) == then and json.loads(succeeds("evaluate", run, "--json"))["test"] == then["test"]
    succeeds("embed", run, table, "--out", "again")
    for name in ("queries.npy", "references.npy"):
        expected = np.load(f"{kind}-vectors/{name}")
        np.testing.assert_allclose(np.load(f"again/{name}"), expected, atol=1e-5 if finished else 2e-3)


@pytest.mark.parametrize("name", ["hub.csv", "run.csv"])
def test_a_record_of_a_pretrained_model_rebuilds(name, pretrained):
    succeeds("mine", f"{name}.record.json", "--out", "again.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), pd.read_csv(name), atol=1e-5)


def test_a_sweep_of_a_pretrained_model_opens(pretrained):
    assert "Trial 1 did best" in succeeds("sweep", "sweep.yaml", "--out", "sweep")


def test_old_vectors_are_mined(pretrained):
    vectors = ["--queries", "pictures-vectors/queries.npy", "--references", "pictures-vectors/references.npy"]
    assert "for 16 anchors" in succeeds("mine", "pictures.csv", *vectors, "--out", "again.csv")
