"""Fine-tunes all-MiniLM-L6-v2 with sentence-transformers' trainer, on random negatives, on its own, and on ours.

finetune.py MANIFEST [WORD], where WORD picks some arms. MANIFEST is what data/dialogs.py writes. Each arm has the
same pairs, one negative for each, two seeds, and the same settings. A test question is right if the answer that it
retrieves has the true one's acts.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.util import mine_hard_negatives

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ARMS = {
    "random": ("random", None),
    "theirs, by default": ("theirs", None),
    "theirs, margin 0.05": ("theirs", 0.05),
    "ours, by default": ("ours", 0.05),
    "ours, no margin": ("ours", None),
}


def fresh_model() -> SentenceTransformer:
    model = SentenceTransformer(MODEL)
    model.max_seq_length = 32
    return model


def triplets(arm: str, manifest: Path, train: pd.DataFrame, folder: Path) -> Dataset:
    pairs, (miner, margin) = train[["query", "reference"]].reset_index(drop=True), ARMS[arm]
    if miner == "random":
        return Dataset.from_pandas(pairs.assign(negative=np.random.default_rng(0).permutation(pairs["reference"])))
    if miner == "theirs":
        options = {"num_negatives": 1, "relative_margin": margin, "verbose": False}
        return mine_hard_negatives(Dataset.from_pandas(pairs), SentenceTransformer(MODEL), **options)
    command = [sys.executable, "-m", "hardneg", "mine", manifest, "--model", MODEL, "--holdout", "dialog"]
    command += ["--margin", str(margin), "--negatives", "1", "--format", "triplet", "--overwrite"]
    subprocess.run([*command, "--out", folder / "ours.parquet"], check=True)
    return Dataset.from_pandas(pd.read_parquet(folder / "ours.parquet"))


def scores(model: SentenceTransformer, test: pd.DataFrame) -> tuple[float, float]:
    """R@1 and MRR, among the distinct test answers."""
    answers = test.drop_duplicates("reference")
    similarity = model.similarity(
        *(model.encode(list(texts)) for texts in (test["query"], answers["reference"]))
    ).numpy()
    right = np.any([test[[name]].to_numpy() == answers[name].to_numpy() for name in ("label", "reference")], axis=0)
    ranks = 1 + (~right & (similarity >= np.where(right, similarity, -1).max(axis=1, keepdims=True))).sum(axis=1)
    return (ranks == 1).mean(), (1 / ranks).mean()


def main(manifest: Path, word: str) -> None:
    table = pd.read_csv(manifest, dtype=str, keep_default_na=False)
    train, test = (table[table["split"] == split] for split in ("train", "test"))
    print("| untrained | | | {:.3f} | {:.3f} |".format(*scores(fresh_model(), test)), flush=True)
    train = train.assign(stripped=train["query"].str.strip())
    acts = (
        set(zip(train["label"], train["reference"].str.strip(), strict=True)),
        train.groupby("stripped")["label"].agg(set),
    )
    with TemporaryDirectory() as folder:
        for name in (name for name in ARMS if word in name):
            dataset = triplets(name, manifest, train, Path(folder))
            wrong = np.mean(
                [
                    any((act, row["negative"].strip()) in acts[0] for act in acts[1][row["query"].strip()])
                    for row in dataset
                ]
            )
            results = []
            for seed in range(2):
                model = fresh_model()
                settings = {"per_device_train_batch_size": 32, "num_train_epochs": 1, "learning_rate": 5e-5}
                quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
                arguments = SentenceTransformerTrainingArguments(
                    folder, seed=seed, warmup_steps=0.1, **settings, **quiet
                )
                SentenceTransformerTrainer(model, arguments, dataset, loss=MultipleNegativesRankingLoss(model)).train()
                results.append(scores(model, test))
            cells = [f"{np.mean(each):.3f} ± {np.ptp(each) / 2:.3f}" for each in zip(*results, strict=True)]
            print(f"| {name} | {len(dataset):,} | {wrong:.1%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "".join(sys.argv[2:]))
