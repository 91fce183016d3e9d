"""Prints a hash of the plans, the final weights and the mined files of small seeded runs of every built-in recipe.

    python -m benchmarks.pins > before.txt

Run it before and after a change that should alter no result, on one machine, and compare the two outputs.
"""

import hashlib
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from hardneg import miners
from hardneg.orchestration.privacy import silence_mlflow
from tests import samples

RECIPES = ["earth", "images", "text", "glyphs", "semi-hard", "lap", "minkloc3d", "lvs", "avsd", "sample4geo"]
PLANNERS = [miners.Random, miners.GPS, miners.DSS, miners.Graph, miners.SemiHard, miners.Assignment]
METHODS = ["top", "semi-hard", "dss", "assignment"]

plans: dict[int, Any] = {}  # each epoch's batches in the run under way


def digest(*arrays: Any) -> str:
    """Return a short hash of some arrays or bytes."""
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()[:12]


def record_plans(planner: Any) -> None:
    """Make a planner class note its batches in `plans`."""
    plan = planner.plan

    def recorded(self: Any, epoch: miners.Epoch, neighbours: Any = None) -> Any:
        plans[epoch.number] = batches = plan(self, epoch, neighbours)
        return batches

    planner.plan = recorded


def pin_training(name: str, arguments: list[Any], out: Path) -> None:
    """Train, and print the hashes of the run."""
    plans.clear()
    samples.succeeds("train", *arguments, "--workers", 0, "--out", out)
    last = load_file(max((out / "checkpoints").glob("epoch-*")))
    weights = [last[key] for key in sorted(last) if key.startswith("model/")]
    batches = [batch for epoch in sorted(plans) for batch in plans[epoch]]
    result = digest((out / "result.json").read_bytes())
    print(f"train {name}: plans {digest(*batches)}, weights {digest(*weights)}, result {result}", flush=True)


def pin_mining(name: str, arguments: list[Any], out: Path) -> None:
    """Mine by every method, with and without filters, and print the hashes of the files."""
    for method in METHODS:
        for options in ([], ["--per-identity", 12, "--min-rank", 2]):
            record = samples.mined(out, *arguments, "--method", method, *options)[1]
            print(f"mine {name} {method} {options}: {digest(out.read_bytes())} {list(record['removed'].values())}")


def pin_sampler() -> None:
    """Print the hash of five epochs of `HardBatches` with each planner."""
    rng = np.random.default_rng(0)
    queries, references = torch.tensor(rng.normal(size=(2, 300, 8)))
    places = miners.Places.from_metres(*rng.uniform(0, 3000, (2, 300)))
    relations = miners.Relations(300, two_views=True, labels=np.arange(300) // 2, places=places)
    for planner in PLANNERS:
        sampler = miners.HardBatches(relations, 16, lambda rows: (queries[rows], references[rows]), planner(), epochs=5)
        print(f"sampler {planner.__name__}: {digest(*(list(sampler) for _ in range(5)))}")


def main(folder: Path) -> None:
    silence_mlflow()
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    torch.set_num_threads(1)
    for planner in PLANNERS:
        record_plans(planner)
    pictures = samples.picture_project(folder / "pictures")
    text_model = samples.text_model(folder / "model")
    for name in RECIPES:
        (folder / name).mkdir()
        pin_training(name, samples.recipe_project(name, folder / name, pictures, text_model), folder / name / "run")
    pin_training("builtin:earth", ["earth", "epochs=3"], folder / "real-earth")
    pin_training("dss", [pictures], folder / "dss")
    pairs = ["mine", pictures.parent / "pairs.csv", "--model", folder / "dss", "--negative-beyond", 5000]
    pin_mining("two views", pairs, folder / "two.csv")
    pin_mining("one view", samples.twin_project(folder), folder / "one.csv")
    pin_sampler()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
