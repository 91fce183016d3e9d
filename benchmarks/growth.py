"""`hardneg train` as its table grows tenfold: three epochs of the default planner, with a tiny text encoder."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd


def write_pairs(path: Path, rows: int) -> None:
    """A pair shares three of its four words."""
    words = pd.DataFrame(np.random.default_rng(0).integers(3000, size=(rows, 5))).astype(str)
    shared = words[0] + " " + words[1] + " " + words[2] + " "
    pd.DataFrame({"query": shared + words[3], "reference": shared + words[4]}).to_csv(path, index=False)


def measure(folder: Path, rows: int) -> str:
    write_pairs(manifest := folder / f"{rows}.csv", rows)
    command = [sys.executable, "-m", "hardneg", "train", "text", f"data.manifest={manifest}", "encoder.use=bag:Bag"]
    command += ["optimizer.lr=1e-2", "--workers", "0", "--out", str(folder / str(rows))]
    environment, start = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}, time.perf_counter()
    job = subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, stdout=subprocess.PIPE, text=True)
    ends = [time.perf_counter() for line in job.stdout or () if line.startswith("epoch ")]
    _, status, usage = os.wait4(job.pid, 0)
    assert status == 0
    spans = ends[0] - start, ends[2] - ends[1], time.perf_counter() - ends[2]
    return f"| {rows:,} | {' | '.join(f'{span:.1f} s' for span in spans)} | {usage.ru_maxrss * 1024 / 1e9:.2f} GB |"


if __name__ == "__main__":
    print("| rows | until the first epoch ends | a mined epoch | the test and the report | peak memory |")
    with TemporaryDirectory() as scratch:
        for size in map(int, sys.argv[1:] or [3_000, 30_000, 300_000]):
            print(measure(Path(scratch), size), flush=True)
