"""One DSS refresh and packing at CVUSA's size, beside the full-matrix way. Each runs in a process of its own."""

import multiprocessing
import resource
import time

import numpy as np
import torch
from search import clustered

from hardneg.miners import DSS, Embeddings, Epoch, Relations

ROWS, WIDTH, BATCH = 35_532, 1024, 128


def full_matrix(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Search only: keep every score, then take the top of each row."""
    scores = torch.from_numpy(queries) @ torch.from_numpy(references).T
    return scores.fill_diagonal_(-torch.inf).topk(BATCH).indices.numpy()


def hardneg(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    planner, epoch = DSS(switch_epoch=1), Epoch(1, BATCH, Relations(len(queries), two_views=True))
    lists = planner.search(epoch, Embeddings(queries, references), np.arange(len(queries)))
    planner.plan(epoch, lists)
    return lists


def measure(name: str) -> tuple[float, float, np.ndarray]:
    queries, references = clustered(ROWS, WIDTH, 1), clustered(ROWS, WIDTH, 2)
    globals()[name](queries[:4096], references[:4096])  # load the compiled code
    start = time.perf_counter()
    lists = globals()[name](queries, references)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, lists


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = {name: pool.apply(measure, [name]) for name in ("full_matrix", "hardneg")}
    assert (runs["full_matrix"][2] == runs["hardneg"][2]).mean() > 0.99
    for name, (seconds, gigabytes, _) in runs.items():
        print(f"{name}: {seconds:.1f} s, peak {gigabytes:.2f} GB")
