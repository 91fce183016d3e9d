"""Small data and models that the tests make for themselves, and ways to run the command line."""

import json
import subprocess
import sys
from pathlib import Path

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

SWEEP = """
recipe: recipe.yaml
set: {epochs: 8, planner.pool: 8, encoder.use: "own_encoder:Flat"}
space:
  encoder.fail: {grid: ["", crash]}
  optimizer.lr: {grid: [3e-3, 1e-3, 1e-9]}
  planner.k: {grid: [4, 16]}
"""

OWN_ENCODER = """
import os
import time
import traceback

import torch


class Flat(torch.nn.Module):
    def __init__(self, dimensions: int = 12, fail: str = "", activation=torch.nn.Tanh, shape=(3, 8, 8)):
        super().__init__()
        self.fail, self.steps = fail, 0
        self.layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(dimensions), activation())
        self.shape = (-1,) + shape

    def forward(self, images):
        self.steps, images = self.steps + self.training, images.reshape(self.shape)
        if self.fail == "always" or (self.fail == "later" and self.steps > 2):
            return self.layers(images) * torch.nan
        if self.fail.startswith("/"):
            self.pause()
        if self.fail == "die" and self.training:
            os._exit(1)
        if self.fail == "crash" and self.training:
            raise KeyError("a bug in the encoder")
        return self.layers(images - 0.5)

    def pause(self):
        # A file named for a moment of epoch 2 or later holds one process there, which writes its id in it.
        if not os.path.exists(f"{self.fail}/run/checkpoints/epoch-0001.safetensors"):
            return
        if any(frame.filename.endswith("refresh/refresher.py") for frame in traceback.extract_stack()):
            self.hold("refresh")
        elif self.training and self.steps % 4 == 3:
            self.hold("step")

    def hold(self, moment):
        try:
            os.rename(f"{self.fail}/{moment}", f"{self.fail}/held")
        except FileNotFoundError:
            return
        os.symlink(str(os.getpid()), f"{self.fail}/pid")
        while os.path.exists(f"{self.fail}/held"):
            time.sleep(0.1)

    def state_dict(self, *arguments, **options):
        if self.fail.startswith("/") and os.path.exists(f"{self.fail}/run/checkpoints/epoch-0001.safetensors"):
            sync = os.fsync  # the last step before a checkpoint takes its name
            os.fsync = lambda file: self.hold("write") or sync(file)
        return super().state_dict(*arguments, **options)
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
    (folder / "sweep.yaml").write_text(SWEEP)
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


def dialog_project(folder, text_model):
    """Each answer repeats its question's words. Some differ from another only in case and punctuation."""
    rng = np.random.default_rng(0)
    questions = [" ".join(rng.choice(WORDS, 2)) for _ in range(460)]
    answers = [text if row % 3 else f"{text.upper()}!" for row, text in enumerate(f"w0 {q}" for q in questions)]
    table = pd.DataFrame({"dialog": np.arange(460) // 5, "query": questions, "reference": answers})
    table.assign(split=["train"] * 400 + ["val"] * 30 + ["test"] * 30).to_csv(folder / "dialogs.csv", index=False)
    settings = f"encoder.name: {text_model}\nevaluator.words: {text_model}\noptimizer.lr: 1e-2\nepochs: 2\n"
    (folder / "recipe.yaml").write_text(f"extends: avsd\ndata.manifest: dialogs.csv\n{settings}")
    return folder / "recipe.yaml"


def identity_project(folder, recipe):
    """40 identities, each with four noisy pictures."""
    rng = np.random.default_rng(0)
    for identity, pattern in enumerate(rng.integers(60, 195, (40, 4, 4))):
        (folder / f"class{identity}").mkdir()
        for copy in range(4):
            pixels = np.kron(pattern, np.ones((2, 2))) + rng.integers(-60, 60, (8, 8))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"class{identity}/{copy}.png")
    succeeds("import", "folders", folder)
    settings = "inputs: {size: 8, shift: 0}\nencoder: {width: 8, depth: 1}\nepochs: 4\nbatch_size: 16\n"
    (folder / "recipe.yaml").write_text(f"extends: {recipe}\ndata.manifest: manifest.csv\n{settings}")
    return folder / "recipe.yaml"


def cloud_project(folder):
    """Three runs past 30 places, 100 m apart."""
    rng, rows = np.random.default_rng(0), []
    for place, shape in enumerate(rng.uniform(-1, 1, (30, 60, 3))):
        for run in range(3):
            np.save(folder / f"{place}-{run}.npy", shape[run:] + rng.normal(0, 0.005, shape[run:].shape))
            rows.append((f"{place}-{run}.npy", 100 * place + run, 0, run))
    pd.DataFrame(rows, columns=["query", "easting", "northing", "run"]).to_csv(folder / "clouds.csv", index=False)
    settings = "encoder: {voxel: 0.2, dimensions: 16}\nepochs: 4\nbatch_size: 8\ngrowth: {below: 1}\n"
    data = "data: {manifest: clouds.csv, holdout: easting, val_share: 0.3, test_share: 0.3}\n"
    (folder / "recipe.yaml").write_text(f"extends: minkloc3d\n{data}{settings}")
    return folder / "recipe.yaml"


def sound_project(folder):
    """In VGG-SS's layout. A frame's colour goes with its sound's pitch. Only the test clips have boxes."""
    import soundfile

    rng = np.random.default_rng(0)
    for name in ("frames", "audio"):
        (folder / name).mkdir()
    for clip in range(30):
        frame = rng.integers(64, size=(30, 40, 3), dtype=np.uint8)
        frame[8:22, 12:28, clip % 3] = 255
        Image.fromarray(frame).save(folder / f"frames/v{clip}_000010.jpg")
        tone = 0.5 * np.sin(2 * np.pi * (300 + 600 * (clip % 3)) * np.arange(2800) / 11_025)
        sound = tone[:, None] + rng.uniform(-0.05, 0.05, (2800, 2))
        soundfile.write(folder / f"audio/v{clip}_000010.wav", sound, 11_025)
    boxes = [{"file": f"v{clip}_000010", "class": "bell", "bbox": [[0.1, 0.1, 0.9, 0.9]]} for clip in (0, 1, 2, 99)]
    (folder / "vggss.json").write_text(json.dumps(boxes))
    assert "Left out 1 rows" in succeeds("import", "vggss", folder)
    small = "inputs: {size: 32, rate: 4000, seconds: 0.25, window: 64, hop: 32}\nencoder.width: 4\n"
    with (folder / "recipe.yaml").open("a") as recipe:
        recipe.write(f"{small}epochs: 5\nbatch_size: 8\noptimizer.lr: 3.0e-3\n")
    return folder / "recipe.yaml"


def family(study, uri=None):
    """A study's one parent run in MLflow, and its children."""
    import mlflow

    client, tag = mlflow.MlflowClient(uri), json.loads((study / "study.json").read_text())["id"]
    experiments = [client.get_experiment_by_name("hardneg").experiment_id]
    (parent,) = client.search_runs(experiments, f"tags.`hardneg.run` = '{tag}'")
    return parent, client.search_runs(experiments, f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'")


def at_cosines(*cosines):
    """Unit vectors whose cosines with (1, 0) are these."""
    return np.array([[cosine, (1 - cosine**2) ** 0.5] for cosine in cosines])


def vector_project(folder, table, queries, references=None):
    """The arguments of `mine` for this table and these vectors."""
    pd.DataFrame(table).to_csv(folder / "items.csv", index=False)
    arguments = ["mine", folder / "items.csv"]
    for name, vectors in {"queries": queries, "references": references}.items():
        if vectors is not None:
            np.save(folder / f"{name}.npy", np.asarray(vectors))
            arguments += [f"--{name}", folder / f"{name}.npy"]
    return arguments


def mined(out, *arguments):
    """The table that `mine` writes, as text, and its record."""
    succeeds(*arguments, "--out", out, "--overwrite")
    record = json.loads(out.with_name(f"{out.name}.record.json").read_text())
    if out.suffix == ".jsonl":
        return [json.loads(line) for line in out.read_text().splitlines()], record
    return pd.read_csv(out, dtype=str, keep_default_na=False), record


def negatives_of(table, anchor):
    return table.loc[table["anchor_id"] == anchor, "negative_id"].tolist()


def twin_project(folder):
    """60 labels of three items. The last five repeat the first five, and `truth` says so."""
    rng, labels = np.random.default_rng(0), np.arange(180) // 3
    truth = labels % 55
    table = {"id": ["=1+1", *(f"{n:03d}" for n in range(1, 180))], "label": labels, "truth": truth}
    table |= {
        "query": [f"=SUM(A{n}) </script><script>x" for n in range(180)],
        "family": [["<script>x", "b"][n % 2] for n in labels],
    }
    return vector_project(folder, table, rng.normal(size=(55, 16))[truth] + 0.2 * rng.normal(size=(180, 16)))


SMALL_TIMM = ["encoder.name=test_efficientnet", "encoder.pretrained=false", "inputs.size=32", "batch_size=16"]


def recipe_project(recipe, folder, pictures, text_model):
    """The arguments that train this built-in recipe on a small data set."""
    pairs = f"data.manifest={pictures.parent / 'pairs.csv'}"
    if recipe in ("glyphs", "semi-hard", "lap"):
        return [identity_project(folder, recipe), "epochs=3"]
    if recipe in ("avsd", "text"):
        own = dialog_project(folder, text_model)
        dialogs = [f"data.manifest={folder / 'dialogs.csv'}", f"encoder.name={text_model}", "epochs=2"]
        return [own] if recipe == "avsd" else [recipe, *dialogs]
    if recipe in ("minkloc3d", "lvs"):
        return [{"minkloc3d": cloud_project, "lvs": sound_project}[recipe](folder), "epochs=1"]
    own = {"earth": ["batch_size=16"], "images": SMALL_TIMM}
    own["sample4geo"] = [*SMALL_TIMM, "inputs.query_size=32", "planner.switch_epoch=2"]
    return [recipe, pairs, "epochs=2", *own[recipe]]


SECRET = "hunter2"


def assert_no_secret(folder, *outputs):
    texts = [file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()]
    assert texts and not any(SECRET.encode() in text for text in [*texts, *map(str.encode, outputs)])
