"""Scenes for `lvs` from the Free Spoken Digit Dataset: digits.py RECORDINGS OUT.

RECORDINGS holds DIGIT_SPEAKER_TAKE.wav. A scene shows two of scikit-learn's handwritten digits, side by side or one
above the other, and its sound names one of them. Speakers and handwriting are both held out.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

HELD_OUT = {"theo": "test", "nicolas": "val"}
SIDE = 96


def main(recordings: Path, out: Path) -> None:
    (out / "frames").mkdir(parents=True, exist_ok=True)
    rng, written, rows = np.random.default_rng(0), load_digits(), []
    hands = np.array(["train"] * 4 + ["val", "test"])[np.arange(len(written.target)) * 6 // len(written.target)]
    for path in sorted(recordings.glob("*.wav")):
        digit, speaker, _ = path.stem.split("_")
        split, frame, boxes = HELD_OUT.get(speaker, "train"), Image.new("L", (SIDE, SIDE)), []
        shown, upright = (int(digit), (int(digit) + rng.integers(1, 10)) % 10), rng.random() < 0.5
        for number, half in zip(shown, rng.permutation(2), strict=True):
            length = int(rng.integers(64, SIDE + 1))
            start = int(rng.integers(SIDE - length + 1))
            box = [half * SIDE // 2, start, (half + 1) * SIDE // 2, start + length]
            box = box if upright else [box[1], box[0], box[3], box[2]]
            ink = written.images[rng.choice(np.flatnonzero((written.target == number) & (hands == split)))]
            frame.paste(Image.fromarray((ink * 15).astype(np.uint8)).resize((box[2] - box[0], box[3] - box[1])), box)
            boxes.append([edge / SIDE for edge in box])
        frame.save(out / f"frames/{path.stem}.png")
        rows.append((path.stem, f"frames/{path.stem}.png", path.resolve(), speaker, split, json.dumps(boxes[:1])))
    pd.DataFrame(rows, columns=["id", "query", "reference", "speaker", "split", "boxes"]).to_csv(
        out / "manifest.csv", index=False
    )
    (out / "recipe.yaml").write_text(
        "extends: lvs\nepochs: 32\nbatch_size: 32\nencoder.width: 16\noptimizer.lr: 1e-3\n"
        "data: {manifest: manifest.csv, holdout: speaker}\n"
        "inputs: {size: 96, mirror: false, rate: 8000, seconds: 0.8, window: 128, hop: 96}\n"
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
