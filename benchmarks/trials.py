"""Trials per minute of a sweep of short one-worker trials: inside each trial, and through Ray Train in each."""

import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

TRIALS = 6
SWEEP = ["sweep", "earth-dss", f"trials={TRIALS}", "epochs=2", "planner.switch_epoch=2", "early_stopping=none"]
THROUGH_TRAIN = """
from hardneg.orchestration import cli, privacy
privacy.isolate_ray()  # before Ray is imported
from hardneg.orchestration.ray import tune
privacy.isolate_ray, tune.runs_inside = lambda: None, lambda workers: False
cli.main()
"""

if __name__ == "__main__":
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "MLFLOW_"))}
    for name, program in (("inside the trial", ["-m", "hardneg"]), ("through Ray Train", ["-c", THROUGH_TRAIN])):
        with TemporaryDirectory() as folder:
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, *program, *SWEEP], cwd=folder, env=environment, check=True, stdout=subprocess.PIPE
            )
            seconds = time.perf_counter() - start
        print(f"{name}: {seconds:.0f} s for the whole command, {60 * TRIALS / seconds:.1f} trials per minute")
