"""`hardneg mine` as a whole command: beside sentence-transformers, and as the table grows.

mine.py            100,000 pairs of 384 dimensions, 5 negatives, margin 0.05. Both sides are given the vectors
mine.py ROWS...    time and peak memory at 128 dimensions. ROWS:ivf or ROWS:hnsw takes that index
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from search import clustered

THEIRS = """
import sys, numpy as np, pandas as pd
from datasets import Dataset
from sentence_transformers import util

class Given:
    device, similarity_fn_name, similarity = "cpu", "cosine", staticmethod(util.cos_sim)
    similarity_pairwise = staticmethod(util.pairwise_cos_sim)
    def get_embedding_dimension(self):
        return 384
    def encode_query(self, texts, **_):
        return np.load("queries.npy")[[int(text[1:]) for text in texts]]
    def encode_document(self, texts, **_):
        return np.load("references.npy")[[int(text[1:]) for text in texts]]

options = {"num_negatives": 5, "relative_margin": 0.05, "verbose": False, "use_faiss": sys.argv[1] == "faiss"}
util.mine_hard_negatives(Dataset.from_pandas(pd.read_csv("pairs.csv")), Given(), **options).to_parquet("theirs.parquet")
"""
OURS = [
    "-m",
    "hardneg",
    "mine",
    "pairs.csv",
    "--queries",
    "queries.npy",
    "--references",
    "references.npy",
    "--margin",
    "0.05",
    "--overwrite",
]
PREPARE = "import sys; from mine import prepare; prepare(*sys.argv[1:])"


def prepare(folder: str, rows: str, width: str) -> None:
    queries, numbers = clustered(int(rows), int(width), 1), pd.Series(range(int(rows))).astype(str)
    references = queries + clustered(int(rows), int(width), 2)
    np.save(f"{folder}/queries.npy", queries)
    np.save(f"{folder}/references.npy", references / np.linalg.norm(references, axis=1, keepdims=True))
    pd.DataFrame({"query": "q" + numbers, "reference": "r" + numbers}).to_csv(f"{folder}/pairs.csv", index=False)


def measured(folder: Any, *arguments: Any) -> str:
    start = time.perf_counter()
    job = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - start:.1f} s | {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main(folder: Path, sizes: list[str]) -> None:
    """The data is made in another process, since a child's peak memory starts at its parent's."""
    for rows, _, index in (size.partition(":") for size in sizes):
        measured(Path(__file__).parent, "-c", PREPARE, folder, rows, 128)
        cells = measured(folder, *OURS, "--index", index or "exact", "--out", "ours.parquet")
        recall = json.loads((folder / "ours.parquet.record.json").read_text()).get("recall", 1)
        print(f"| {int(rows):,} | {index or 'exact'} | {cells} | {recall:.3f} |", flush=True)
    if not sizes:
        measured(Path(__file__).parent, "-c", PREPARE, folder, 100_000, 384)
        print(f"| hardneg | {measured(folder, *OURS, '--format', 'triplet', '--out', 'ours.parquet')} |", flush=True)
        for way in ("torch", "faiss"):
            cells = measured(folder, "-c", THEIRS, way)
            ours, theirs = (pd.read_parquet(folder / f"{name}.parquet") for name in ("ours", "theirs"))
            assert len(ours.merge(theirs)) > 0.999 * len(theirs)
            print(f"| sentence-transformers, {way} | {cells} | {len(theirs):,} of our {len(ours):,} rows |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
