"""Exact top-k on the CPU: `nearest` beside faiss flat and chunked torch, on equal input and threads.

python benchmarks/search.py                  the shapes in docs/performance.md
python benchmarks/search.py 500x20000x96x10  queries x references x width x k
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# faiss's own OpenBLAS falls back to a slow kernel on processors newer than itself.
if Path("/proc/cpuinfo").exists() and "avx512f" in Path("/proc/cpuinfo").read_text():
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"

import faiss
import numpy as np
import threadpoolctl
import torch

from hardneg.miners import nearest

SHAPES = [
    "8192x35000x1024x128",
    "8192x200000x256x128",
    "8192x100000x64x128",
    "20000x50000x384x10",
    "3000x300000x97x500",
    "1000x10000x128x10",
    "16x200000x256x10",
]
Found = tuple[np.ndarray, np.ndarray]


def clustered(count: int, width: int, seed: int) -> np.ndarray:
    """Unit vectors around 256 shared centres."""
    centres = np.random.default_rng(0).standard_normal((256, width), np.float32)
    rng = np.random.default_rng(seed)
    vectors = centres[rng.integers(256, size=count)] + rng.standard_normal((count, width), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def with_faiss(queries: np.ndarray, references: np.ndarray, k: int) -> Found:
    return faiss.knn(queries, references, k, metric=faiss.METRIC_INNER_PRODUCT)


def with_torch(queries: np.ndarray, references: np.ndarray, k: int) -> Found:
    table = torch.from_numpy(references)
    scores = table.new_empty(512, len(table))  # reused, which spares a page fault per 1,024 scores
    found = [
        torch.mm(block, table.T, out=scores[: len(block)]).topk(k) for block in torch.from_numpy(queries).split(512)
    ]
    return torch.cat([f.values for f in found]).numpy(), torch.cat([f.indices for f in found]).numpy()


def timed(search: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        found = search()
        times.append(time.perf_counter() - start)
    return min(times), found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    faiss.omp_set_num_threads(torch.get_num_threads())
    kernels = {pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool}
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, OpenBLAS {kernels}")
    nearest(clustered(4096, 64, 1), clustered(20_000, 64, 2), 10)  # load the compiled code

    print("| queries × references × width | k | faiss flat | chunked torch | `nearest` | speed-up |")
    print("|---|---|---|---|---|---|")
    for shape in arguments.shapes:
        count, size, width, k = map(int, shape.split("x"))
        inputs = clustered(count, width, 1), clustered(size, width, 2), k
        runs = [timed(partial(search, *inputs), arguments.repeats) for search in (with_faiss, with_torch, nearest)]
        scores, indices = runs[-1][1]
        for _, (peer_scores, peer_indices) in runs[:-1]:  # float32 may swap near-ties
            np.testing.assert_allclose(scores, peer_scores, atol=2e-6)
            assert (indices == peer_indices).mean() > 0.99
        seconds = [run[0] for run in runs]
        cells = " | ".join(f"{second:.3g} s" for second in seconds)
        print(f"| {count:,} × {size:,} × {width:,} | {k} | {cells} | {min(seconds[:2]) / seconds[2]:.1f}× |")


if __name__ == "__main__":
    main()
