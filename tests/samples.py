"""Small data and models that the tests make for themselves, and ways to run the command line."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

from hardneg.orchestration.cli import app

HARDNEG = [sys.executable, "-m", "hardneg"]
WORDS = [f"w{number}" for number in range(40)]

RECIPE = """
name: pictures
epochs: 4
batch_size: 15
data: {manifest: pairs.csv}
inputs: {use: images, size: 8, shift: 1}
encoder: {use: small, width: 8, depth: 1, dimensions: 16}
shared_encoder: false
planner: {use: dss, warmup: gps, switch_epoch: 2, refresh_every: 2}
optimizer: {lr: 3e-3}
"""

OWN_ENCODER = """
import torch


class Flat(torch.nn.Module):
    def __init__(self, dimensions: int = 12, fail: str = "", activation=torch.nn.Tanh):
        super().__init__()
        self.fail, self.steps = fail, 0
        self.layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, dimensions), activation())

    def forward(self, images):
        self.steps += self.training
        if self.fail == "always" or (self.fail == "later" and self.steps > 2):
            return self.layers(images) * torch.nan
        if self.fail == "crash" and self.training:
            raise KeyError("a bug in the encoder")
        return self.layers(images - 0.5)
"""


def picture_project(folder, count=120):
    """Each reference is its query with noise."""
    rng, rows = np.random.default_rng(0), []
    (folder / "img").mkdir(parents=True)
    for row in range(count):
        query = np.kron(rng.integers(30, 225, (3, 3, 3)), np.ones((4, 4, 1)))
        for side, pixels in (("q", query), ("r", query + rng.integers(-20, 20, query.shape))):
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"img/{side}{row}.png")
        split = "train" if row < count * 2 // 3 else "val" if row < count * 5 // 6 else "test"
        place = rng.uniform(40, 41), rng.uniform(10, 11)
        rows.append((f"{row:03d}", f"img/q{row}.png", f"img/r{row}.png", *place, split, "ab"[row % 2]))
    table = pd.DataFrame(rows, columns=["id", "query", "reference", "lat", "lon", "split", "kind"])
    table.to_csv(folder / "pairs.csv", index=False)
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "own_encoder.py").write_text(OWN_ENCODER)
    return folder / "recipe.yaml"


def edited(pictures, folder, change):
    """An override that names a changed copy of the pictures' manifest."""
    table = pd.read_csv(pictures.parent / "pairs.csv", dtype=str)
    for side in ("query", "reference"):
        table[side] = f"{pictures.parent}/" + table[side]
    changed = change(table)
    (table if changed is None else changed).to_csv(folder / "edited.csv", index=False)
    return f"data.manifest={folder / 'edited.csv'}"


def text_model(folder):
    import transformers

    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({token: at for at, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(folder)
    return folder


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def succeeds(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def refuses(*arguments):
    """The one line that a mistake gets."""
    result = invoke(*arguments)
    assert result.exit_code == 2, result.output
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def command(*arguments, **options):
    return subprocess.run([*HARDNEG, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)


def result_of(run):
    return json.loads((run / "result.json").read_text())


def assert_same_run(run, other, tolerance=0.0):
    """The last weights, optimiser and neighbour lists agree, and so do the results."""
    last = [load_file(max((folder / "checkpoints").glob("epoch-*"))) for folder in (run, other)]
    torch.testing.assert_close(*last, atol=tolerance, rtol=tolerance)
    assert result_of(run) == result_of(other)


def tracked(run, uri=None):
    """The MLflow client, and the one MLflow run of this folder."""
    import mlflow

    client, tag = mlflow.MlflowClient(uri), json.loads((run / "run.json").read_text())["id"]
    experiment = client.get_experiment_by_name("hardneg").experiment_id
    (found,) = client.search_runs([experiment], f"tags.`hardneg.run` = '{tag}'")
    return client, found
