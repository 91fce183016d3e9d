"""Each feature on a small and a large input: features.py [NAME...]."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from search import clustered, timed

from hardneg import miners
from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import splits
from hardneg.experiments.data.ambiguity import as_recipe_key
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.data.manifest_file import read_manifest
from hardneg.experiments.evaluation.retrieval import Retrieval
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.runs import checkpoints
from hardneg.experiments.runs.folder import Run
from hardneg.experiments.runs.state import TrainerState
from hardneg.models import SoftThresholds
from hardneg.models.encoders.clouds import MinkLoc3D

Job = Callable[[], Any]
SCRATCH = TemporaryDirectory()
FOLDER, RNG = Path(SCRATCH.name), np.random.default_rng(0)


def read(path: Path) -> Manifest:
    return read_manifest(DataSettings(manifest=str(path)), as_recipe_key)


def manifest_file(rows: int) -> Path:
    numbers, path = np.arange(rows), FOLDER / f"{rows}.csv"
    if not path.exists():
        texts = pd.Series(numbers).astype(str)
        table = {"id": texts, "query": "what about " + texts, "reference": "it is " + texts, "label": numbers // 4}
        table |= {"lat": RNG.uniform(40, 50, rows).round(6), "lon": RNG.uniform(0, 10, rows).round(6)}
        pd.DataFrame(table | {"split": np.where(numbers < 0.8 * rows, "train", "test")}).to_csv(path, index=False)
    return path


def dataset(rows: int) -> Dataset:
    return Dataset.load(DataSettings(manifest=str(manifest_file(rows))), Texts())


def plan(planner: miners.Planner, pool: int, two_views: bool, rows: int) -> Job:
    relations = miners.Relations(rows, two_views=two_views, labels=None if two_views else np.arange(rows) // 8)
    lists = RNG.permutation(rows).astype(np.int32)[(np.arange(rows)[:, None] + RNG.integers(1, 999, pool)) % rows]
    return partial(planner.plan, miners.Epoch(9, 128, relations), lists)


def gps(rows: int) -> Job:
    places = miners.Places.from_degrees(*RNG.uniform(40, 50, (2, rows)))
    return partial(miners.nearby_negatives, 128, miners.Relations(rows, two_views=True, places=places))


def big_labels(rows: int) -> Job:
    labels = RNG.integers(10, size=rows)
    points = clustered(rows, 64, 1) + np.eye(64, dtype="f4")[labels]
    return partial(miners.similar_negatives, points, points, 32, miners.Relations(rows, labels=labels))


def evaluation(rows: int) -> Job:
    queries = torch.from_numpy(clustered(rows, 128, 1))
    table = miners.Embeddings(queries, queries + 0.25 * torch.randn(rows, 128))
    return partial(Retrieval().score, dataset(5 * rows), "test", lambda _: table)


def distractors(rows: int) -> Job:
    answers, vectors, asked = RNG.zipf(1.1, rows), clustered(rows, 1200, 1), np.arange(rows // 10)
    relations = miners.Relations(rows, two_views=True, labels=answers // 2, reference_content=answers)
    return lambda: miners.Distractors(vectors, answers, relations, np.arange(len(asked), rows)).lists(
        asked, miners.Mix()
    )


def sparse_convolution(clouds: int) -> Job:
    model, points = MinkLoc3D(), list((torch.rand(clouds, 4096, 3) * 2 - 1) * torch.tensor([1, 1, 0.01]))
    return lambda: model(points).sum().backward()


def soft_thresholds(batch: int) -> Job:
    maps, sounds = torch.randn(batch, 14, 14, 512, requires_grad=True), torch.randn(batch, 512, requires_grad=True)
    return lambda: SoftThresholds()(maps, sounds, torch.arange(batch)).value.backward()


def checkpoint(parameters: int) -> Job:
    model, run = torch.nn.Linear(1000, parameters // 1000), Run(Storage(FOLDER / f"run-{parameters}"))
    moments = dict.fromkeys(["0/exp_avg", "0/exp_avg_sq"], model.weight)
    state = TrainerState(8, epoch=1, best_epoch=1, history=[{"best_epoch": 1}])
    return lambda: [
        checkpoints.save(run, checkpoints.Checkpoint(state, model.state_dict(), moments, {})),
        checkpoints.latest(run),
    ]


def command(*arguments: Any) -> Job:
    return partial(
        subprocess.run, [sys.executable, "-m", "hardneg", *map(str, arguments)], check=True, capture_output=True
    )


def mine(rows: int) -> Job:
    np.save(vectors := FOLDER / "vectors.npy", clustered(rows, 128, 1))
    return command("mine", manifest_file(rows), "--queries", vectors, "--out", FOLDER / "mined.csv", "--overwrite")


def audit(rows: int) -> Job:
    mine(rows)()
    return lambda: command("audit", "draw", FOLDER / "mined.csv", "--out", FOLDER / str(RNG.random()))()


FEATURES: dict[str, tuple[Callable[[int], Job], int, int]] = {
    "reading a CSV manifest, rows": (lambda n: partial(read, manifest_file(n)), 10_000, 1_000_000),
    "the same, with text hashes, relations and a data hash": (
        lambda n: lambda: [(data := dataset(n)).relations(), data.digest(Texts())],
        10_000,
        1_000_000,
    ),
    "a leak check by place, rows": (
        lambda n: partial(splits.refuse_leaks, read(manifest_file(n)), DataSettings(holdout="place")),
        10_000,
        1_000_000,
    ),
    "a graph plan, rows": (partial(plan, miners.Graph(), 8, True), 10_000, 1_000_000),
    "a graph plan with one view": (partial(plan, miners.Graph(), 8, False), 10_000, 1_000_000),
    "a DSS plan": (partial(plan, miners.DSS(), 128, True), 10_000, 1_000_000),
    "128 GPS neighbours, rows": (gps, 10_000, 200_000),
    "32 negatives with ten labels, rows × 64": (big_labels, 5_000, 50_000),
    "retrieval metrics, queries and gallery × 128": (evaluation, 2_000, 40_000),
    "distractors for a tenth of the questions, rows × 1,200": (distractors, 5_000, 50_000),
    "MinkLoc3D forward and backward, clouds of 4,096": (sparse_convolution, 4, 32),
    "soft thresholds and gradient, batch": (soft_thresholds, 32, 256),
    "a checkpoint written and read, parameters": (checkpoint, 1_000_000, 50_000_000),
    "`hardneg mine`, rows × 128": (mine, 1_000, 50_000),
    "`hardneg audit draw`, rows × 128": (audit, 1_000, 50_000),
}

if __name__ == "__main__":
    print("| job | small | time | large | time |\n|---|---|---|---|---|")
    for name, (make, small, large) in FEATURES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            seconds = timed(make(large), 2 if "plan" in name else 1)[0]  # a plan's first call loads its compiled code
            print(
                f"| {name} | {small:,} | {timed(make(small), 2)[0]:.2g} s | {large:,} | {seconds:.3g} s |", flush=True
            )
