"""Audits `glyphs`, whose twins are known false negatives: audit.py OUT [SEEDS].

The judge looks the answer up, so this measures the choice of pairs and nothing about reviewers.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from hardneg.experiments.data.glyphs import glyphs
from hardneg.experiments.data.images import Images

BUDGET = 200


def by_twins(anchor: Any, candidate: Any) -> bool:
    return anchor.row["twins"] == candidate.row["twins"]


def hardneg(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", "hardneg", *map(str, arguments)], check=True, cwd=Path(__file__).parent)


def label_pairs(pairs: pd.DataFrame, table: pd.DataFrame) -> set[frozenset[str]]:
    return set(map(frozenset, pairs.iloc[:, :2].apply(lambda ids: ids.map(table["label"])).to_numpy()))


def main(out: Path, seeds: int) -> None:
    table, lines = glyphs(Images())[0].set_index("id"), []
    for seed in range(seeds):
        folder = out / str(seed)
        hardneg("train", "glyphs", f"seed={seed}", "--workers", 0, "--out", folder / "before")
        hardneg(
            "mine", "builtin:glyphs", "--model", folder / "before", "--margin", "none", "--out", folder / "mined.csv"
        )
        mined = pd.read_csv(folder / "mined.csv")
        false = mined[mined["anchor_id"].map(table["twins"]) == mined["negative_id"].map(table["twins"])]
        lines.append(
            f"seed {seed}: {len(false):,} of {len(mined):,} are false, in {len(label_pairs(false, table))} twins"
        )
        for name, share in {"random": 1, "half": 0.5, "suspects": 0}.items():
            options = ["--budget", BUDGET, "--random-share", share, "--seed", seed]
            hardneg("audit", "draw", folder / "mined.csv", "--out", folder / name, *options)
            hardneg("audit", "judge", folder / name, "audit:by_twins")
            found = pd.read_csv(folder / name / "verdicts.csv").query("verdict == 'positive'")
            rate = json.loads((folder / name / "result.json").read_text())["false_negatives"]["interval"]
            lines.append(f"  {name}: found {len(found)} pairs, in {len(label_pairs(found, table))} twins; rate {rate}")
        verdicts = f"data.verdicts={folder / 'suspects/verdicts.csv'}"
        hardneg("train", "glyphs", f"seed={seed}", verdicts, "--workers", 0, "--out", folder / "after")
        for run in ("before", "after"):
            lines.append(
                f"  R@1 {run}: {json.loads((folder / run / 'result.json').read_text())['test']['recall_at_1']:.4f}"
            )
    print("\n".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 2)
