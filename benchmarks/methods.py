"""The in-batch miners beside pytorch-metric-learning, and assignment beside lapjv. The answers must agree."""

import multiprocessing
import resource
import time
from functools import partial

import lap
import numpy as np
import torch
from pytorch_metric_learning import distances, losses, miners
from search import clustered, timed

from hardneg.miners import Embeddings, Relations, assign, semi_hard
from hardneg.models import Triplet

EUCLIDEAN = distances.LpDistance(normalize_embeddings=False)


def row(job: str, theirs: float, ours: float) -> None:
    print(f"| {job} | {1000 * theirs:,.1f} ms | {1000 * ours:,.1f} ms | {theirs / ours:.1f}× |")


def triplets(size: int) -> None:
    """Four items a class. Both sides start from the labels."""
    points, labels = torch.from_numpy(clustered(size, 256, 1)).requires_grad_(), torch.arange(size) // 4
    objective, repeats = Triplet(swap=False), max(7, 30_000 // size)
    miner, loss = miners.BatchHardMiner(distance=EUCLIDEAN), losses.TripletMarginLoss(0.2, distance=EUCLIDEAN)

    def step(value: torch.Tensor) -> float:
        value.backward()
        return value.item()

    theirs = timed(lambda: step(loss(points, labels, miner(points, labels))), repeats)
    ours = timed(lambda: step(objective(points, None, labels).value), repeats)
    assert abs(theirs[1] - ours[1]) < 1e-4
    row(f"batch-hard loss and its gradient, B = {size:,}", theirs[0], ours[0])
    if size == 1024:
        theirs = timed(partial(miners.TripletMarginMiner(0.2, "semihard", distance=EUCLIDEAN), points, labels), 3)
        ours = timed(lambda: semi_hard(points, labels), 3)
        assert abs(len((theirs[1][0] * size + theirs[1][1]).unique()) - len(ours[1][0])) <= 2
        row(f"semi-hard selection, B = {size:,} (theirs lists every triplet)", theirs[0], ours[0])


def assignment(size: int) -> None:
    queries, references = clustered(size, 128, 1), clustered(size, 128, 2)

    def dense() -> np.ndarray:
        scores = queries @ references.T
        np.fill_diagonal(scores, -100)
        return lap.lapjv(-scores)[1]

    theirs = timed(dense, 1)
    ours = timed(lambda: assign(Embeddings(queries, references), Relations(size, two_views=True))[:, 0], 4)
    gap = 1 - (queries * references[ours[1]]).sum(dtype=float) / (queries * references[theirs[1]]).sum(dtype=float)
    assert ours[1].min() >= 0
    row(f"assignment, N = {size:,} (total {gap:.3%} below lapjv's)", theirs[0], ours[0])


def alone(job: str, size: int) -> str:
    """Sizes that the peers cannot hold. The peak is the whole process's, with torch itself."""
    queries, references = clustered(size, 128, 1), clustered(size, 128, 2)
    start = time.perf_counter()
    if job == "assignment":
        assert assign(Embeddings(queries, references), Relations(size, two_views=True)).min() >= 0
    else:
        assert len(semi_hard(torch.from_numpy(queries), torch.arange(size) // 4)[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{job} at {size:,}: {time.perf_counter() - start:.1f} s, peak {peak:.2f} GB"


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # first, while this one is small
        print(*pool.starmap(alone, [("semi-hard", 8192), ("assignment", 100_000)], chunksize=1), sep="\n")
    print("| job | peer | hardneg | speed-up |\n|---|---|---|---|")
    for batch in (256, 1024, 4096):
        triplets(batch)
    assignment(12_000)
