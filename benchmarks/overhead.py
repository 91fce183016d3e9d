"""An epoch of `earth` on one Ray Train worker, beside the same loop without Ray. Start-up is counted apart.

A shared machine's speed drifts by more than the gap, so the two take turns, and each pair of runs gives a ratio.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

PAIRS = 5


def seconds(workers: int, threads: int) -> tuple[float, float]:
    """Of a mean epoch, and until the first one ends."""
    command = [sys.executable, "-m", "hardneg", "train", "earth", "epochs=16", f"hardware.cpus_per_worker={threads}"]
    with TemporaryDirectory() as folder:
        store = f"sqlite:///{Path(folder, 'mlflow.db')}"
        environment = os.environ | {"MLFLOW_TRACKING_URI": store, "OMP_NUM_THREADS": str(threads)}
        command, start = [*command, f"--workers={workers}"], time.perf_counter()
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as job:
            ends = [time.perf_counter() for line in job.stdout or () if line.startswith("epoch ")]
    assert job.returncode == 0
    return float(np.mean(np.diff(ends[3:]))), ends[0] - start


if __name__ == "__main__":
    print("| threads | an epoch without Ray | on Ray | ratio | the first epoch ends, without Ray | on Ray |")
    for threads in (1, 2):
        runs = np.array([[seconds(workers, threads) for workers in (0, 1)] for _ in range(PAIRS)])
        (plain, ray), ratios = np.median(runs, axis=0), runs[:, 1, 0] / runs[:, 0, 0]
        ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"| {threads} | {plain[0]:.2f} s | {ray[0]:.2f} s | {ratio} | {plain[1]:.0f} s | {ray[1]:.0f} s |")
