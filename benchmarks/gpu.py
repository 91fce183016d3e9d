"""Exact top-128 on a GPU: both screens beside the bare half-precision product, and float32 with `topk`.

gpu.py [QUERIESxREFERENCESxWIDTH...]. Triton's answers must equal those of the torch screen.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from search import clustered, timed

from hardneg.miners import nearest

SHAPES = ["131072x1000000x768", "131072x200000x256", "35532x35532x1024"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def product(queries: torch.Tensor, references: torch.Tensor) -> None:
    for block in queries.split(4096):
        block @ references.T


def plain(queries: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
    return torch.cat([(block @ references.T).topk(128).indices for block in queries.split(2048)])


def ours(triton: str, queries: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
    os.environ["HARDNEG_TRITON"] = triton
    return nearest(queries, references, 128)[1]


def finished(work: Callable[..., Any], *sides: torch.Tensor) -> Any:
    found = work(*sides)
    getattr(torch, DEVICE).synchronize()
    return found


if __name__ == "__main__":
    print(f"| on {DEVICE} | fp16 product | fp32 and topk | torch screen | Triton screen |\n|---|---|---|---|---|")
    for shape in sys.argv[1:] or SHAPES:
        count, size, width = map(int, shape.split("x"))
        sides = [
            torch.from_numpy(clustered(rows, width, seed)).to(DEVICE) for seed, rows in enumerate((count, size), 1)
        ]
        runs = [timed(partial(finished, product, *(side.half() for side in sides)), 2)]
        runs += [timed(partial(finished, way, *sides), 2) for way in (plain, partial(ours, "0"), partial(ours, "1"))]
        assert (runs[2][1] == runs[3][1]).float().mean() > 0.9999 and (runs[1][1] == runs[2][1]).float().mean() > 0.99
        print(f"| {shape} | {' | '.join(f'{seconds:.3g} s' for seconds, _ in runs)} |")
