"""`hardneg distractors`: frozen candidate lists, written in AVSD's format."""

import json
from typing import Any

import numpy as np

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import ambiguity, splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.evaluation.candidates import CandidateRanking, questions
from hardneg.experiments.io.storage import Storage

VERSION = "1.0"  # of AVSD's format
SPLITS = ("val", "test")


def write_lists(
    settings: DataSettings, candidates: CandidateRanking, storage: Storage, overwrite: bool
) -> dict[str, int]:
    """Write `val.json` and `test.json`, and return how many questions each has."""
    storage.refuse_to_replace([f"{split}.json" for split in SPLITS], overwrite)
    data = Dataset.load(settings, Texts(), strict=False, spell=ambiguity.as_option)
    settings = settings.model_copy(update={"holdout": "dialog" if "dialog" in data.manifest else "none"})
    splits.refuse_leaks(data.manifest, settings)
    data = data.with_columns(split=splits.with_splits(data.manifest, settings, data.queries.content).column("split"))
    for split in SPLITS:
        candidates.check(data, split)
    files = {split: _avsd(data, split, candidates) for split in SPLITS}
    for split, content in files.items():
        storage.write(f"{split}.json", json.dumps(content).encode())
    return {split: len(questions(data, split)) for split in SPLITS}


def _avsd(data: Dataset, split: str, candidates: CandidateRanking) -> dict[str, Any]:
    asked, (options, places) = questions(data, split), candidates.lists(data, split)[""]
    table = data.manifest.table
    texts, question = np.unique(data.manifest.column("query")[asked], return_inverse=True)
    offered, option = np.unique(options, return_inverse=True)
    answers, answer = np.unique(data.manifest.column("reference")[offered], return_inverse=True)
    table = table.assign(dialog=table.get("dialog", table["id"]), caption=table.get("caption", "")).iloc[asked]

    dialogs: dict[str, dict[str, Any]] = {}
    for at, (name, caption) in enumerate(zip(table["dialog"], table["caption"], strict=True)):
        choices, place = answer[option[at]].tolist(), int(places[at])
        turn = {"question": int(question[at]), "answer": choices[place], "answer_options": choices, "gt_index": place}
        dialogs.setdefault(name, {"image_id": name, "caption": caption, "dialog": []})["dialog"].append(turn)
    made_with = {name: getattr(candidates, name) for name in ("near", "popular", "random", "words", "seed")}
    return {
        "version": VERSION,
        "split": split,
        "hardneg": made_with | {"data_hash": data.digest(Texts())},
        "data": {"questions": texts.tolist(), "answers": answers.tolist(), "dialogs": list(dialogs.values())},
    }
