"""The graph planner beside random batches and DSS, by `hardneg compare`: planners.py OUT DIALOGS [TASK...].

DIALOGS is the manifest that `data/dialogs.py TURNS FOLDER 8` writes. It prints a table, and draws OUT/planners.png.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hardneg.experiments.io.storage import Storage
from hardneg.experiments.runs.checkpoints import final_state
from hardneg.experiments.runs.folder import Run
from hardneg.experiments.studies.comparison import spent

DSS = "planner.use=dss planner.switch_epoch=3 planner.refresh_every=2"
PUBLISHED = "planner.use=dss planner.warmup=gps planner.switch_epoch=5 planner.refresh_every=4"
TASKS = {  # the recipe, its epochs, and the epochs that take under half of DSS's time
    "earth": ("earth", 32, 15),
    "earth-dense": ("earth data.manifest=builtin:earth-dense", 16, 7),
    "glyphs": ("glyphs objective.use=infonce planner.use=graph 'baseline={planner.use: random}'", 10, 5),
    "dialogs": ("text data.holdout=dialog data.slices=[] encoder.use=bag:Bag optimizer.lr=1e-2", 12, 6),
}


def main(out: Path, dialogs: Path, tasks: list[str]) -> None:
    figure = Figure(figsize=(4.2 * len(tasks), 3.4), layout="constrained")
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        recipe, epochs, half = TASKS[task]
        variants = {DSS: "random, then DSS", f"epochs={half}": "graph, short", f"{DSS} epochs={half}": "DSS, short"}
        variants |= {PUBLISHED: "GPS, then DSS"} if "earth" in task else {}
        command = [sys.executable, "-m", "hardneg", "compare", *shlex.split(recipe), f"epochs={epochs}", "seed=30"]
        command += [f"--variant={v}" for v in variants]
        command += [f"data.manifest={dialogs}"] * (task == "dialogs")
        subprocess.run([*command, "--out", out / task], check=True, cwd=Path(__file__).parent, stdout=sys.stderr)

        scores = json.loads((out / task / "result.json").read_text())["budgets"]["end"]["all"]
        trials = json.loads((out / task / "study.json").read_text())["trials"]
        for variant, name in ({"baseline": "random", "recipe": "graph"} | variants).items():
            folders = [out / task / f"trials/{t['number']:03d}" for t in trials if t["settings"]["variant"] == variant]
            histories = [final_state(Run(Storage(folder))).history for folder in folders]
            seconds = np.mean([spent(history, "seconds") for history in histories], axis=0)
            curves = [[h[r["best_epoch"] - 1]["test"]["test"]["recall_at_1"] for r in h] for h in histories]
            axes.plot(seconds, np.mean(curves, axis=0), "--" if "short" in name else "-", label=name)
            row = scores[variant]
            gap = (
                "{:+.3f} ({:+.3f} to {:+.3f})".format(row["difference"], *row["interval"]) if "interval" in row else ""
            )
            print(f"| {task} | {name} | {len(seconds)} | {seconds[-1]:.0f} s | {row['mean']:.3f} | {gap} |", flush=True)
        axes.set(title=task, xlabel="seconds of training and mining", ylabel="test R@1")
        axes.legend(frameon=False, fontsize=8, loc="lower right")
    figure.savefig(out / "planners.png", dpi=90)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), sys.argv[3:] or list(TASKS))
