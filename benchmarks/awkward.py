"""Exact top-32 on awkward vectors, 2,048 × 50,000 × 128, beside chunked torch. In float32 that is not exact on them."""

from functools import partial

import numpy as np
from search import clustered, timed, with_torch

from hardneg.miners import nearest

KINDS = {
    "clustered": lambda x, rng: x,
    "sorted": lambda x, rng: x + np.linspace(-1, 1, len(x))[:, None],
    "20 copies of each": lambda x, rng: x[rng.integers(len(x) // 20, size=len(x))],
    "1,000 copies of each": lambda x, rng: x[rng.integers(50, size=len(x))],
    "nearly collapsed": lambda x, rng: 1 + 1e-3 * x,
    "collapsed": lambda x, rng: np.ones_like(x),
    "three tight clusters": lambda x, rng: np.eye(128)[rng.integers(3, size=len(x))] + 1e-4 * x,
    "norms from 1e-4 to 1e4": lambda x, rng: x * 10 ** rng.uniform(-4, 4, (len(x), 1)),
}

if __name__ == "__main__":
    nearest(clustered(8192, 64, 1), clustered(20_000, 64, 2), 10)  # load the compiled code
    print("| vectors | torch, float32 | torch, float64 | cosine | dot | Euclidean |\n|---|---|---|---|---|---|")
    for name, kind in KINDS.items():
        references = kind(clustered(50_000, 128, 2), np.random.default_rng(0)).astype(np.float32)
        sides = references[::24][:2048].copy(), references, 32
        ways = [partial(with_torch, *sides), partial(with_torch, sides[0].astype(float), sides[1].astype(float), 32)]
        ways += [partial(nearest, *sides, metric) for metric in ("cosine", "dot", "euclidean")]
        print(f"| {name} | {' | '.join(f'{timed(way, 1)[0]:.2f} s' for way in ways)} |", flush=True)
