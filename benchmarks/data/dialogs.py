"""A sample of Schema-Guided Dialogue for `avsd`: dialogs.py TURNS OUT [TIMES].

TURNS holds train.csv.gz, dev.csv.gz and test.csv.gz, with a row for each user turn: dialog, turn, question, the
system's answer, and its dialog acts. Answers with equal acts say the same thing, so the acts are the label.
TIMES multiplies the sample.
"""

import sys
from pathlib import Path

import pandas as pd

DIALOGS = {"train": 250, "dev": 25, "test": 100}


def main(turns: Path, out: Path, times: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    parts = []
    for split, count in DIALOGS.items():
        table = pd.read_csv(turns / f"{split}.csv.gz", dtype=str, keep_default_na=False)
        table = table[(table["question"] != "") & (table["answer"] != "")]
        table = table[table["dialog"].isin(table["dialog"].drop_duplicates().sample(count * times, random_state=0))]
        parts.append(table.assign(split=split, dialog=f"{split}/" + table["dialog"]))
    table = pd.concat(parts).rename(columns={"question": "query", "answer": "reference", "acts": "label"})
    table.assign(id=table["dialog"] + "/" + table.pop("turn")).to_csv(out / "manifest.csv", index=False)
    (out / "recipe.yaml").write_text(
        "extends: avsd\ndata.manifest: manifest.csv\nepochs: 2\nbatch_size: 32\nencoder.max_tokens: 32\n"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 1)
