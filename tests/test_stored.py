"""What users have stored opens in every later release. tests/stored/ has a sample of each format, never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from hardneg.miners import HardBatches, Relations
from tests.samples import result_of, succeeds, tracked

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
    shutil.copytree(Path(__file__).parent / "stored/1", tmp_path, dirs_exist_ok=True)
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
