"""An epoch of `earth` on one Ray Train worker, beside the same loop without Ray. Start-up is counted apart."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for name, workers in {"without Ray": "0", "on Ray": "1"}.items():
            command = [sys.executable, "-m", "hardneg", "train", "earth", "epochs=16", "--workers", workers]
            environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{Path(folder, 'mlflow.db')}"}
            start = time.perf_counter()
            with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as job:
                ends = [time.perf_counter() for line in job.stdout or () if line.startswith("epoch ")]
            assert job.returncode == 0
            print(f"| {name} | {np.mean(np.diff(ends[3:])):.2f} s | {ends[0] - start:.0f} s |", flush=True)
