"""`hardneg distractors`: writes frozen lists of candidate answers, in AVSD's format."""

import json
from typing import Any

import numpy as np

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import ambiguity, splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.evaluation import HELD_OUT_SPLITS
from hardneg.experiments.evaluation.candidates import MAIN_MIX, CandidateRanking, question_rows
from hardneg.experiments.io.storage import Storage

AVSD_VERSION = "1.0"
RECORDED_SETTINGS = ("near", "popular", "random", "words", "seed")  # those of `CandidateRanking` that shape a list


def write_lists(
    settings: DataSettings, candidates: CandidateRanking, storage: Storage, overwrite: bool
) -> dict[str, int]:
    """Write `val.json` and `test.json`, with a list of candidate answers for each held-out question.

    Args:
        settings: Names the manifest. Splits that it lacks are made, in whole dialogs if it has a `dialog` column.
        candidates: Draws the lists.
        storage: The folder that gets the files.
        overwrite: Whether files that exist may be replaced.

    Returns:
        The number of questions in each split.

    Raises:
        InputError: If a file exists and may not be replaced, if a dialog crosses splits, or if there are too few
            questions or answers.
    """
    storage.refuse_to_replace([f"{split}.json" for split in HELD_OUT_SPLITS], overwrite)
    data = _load_with_splits(settings)
    for split in HELD_OUT_SPLITS:
        candidates.check(data, split)
    # Both files are made before either is written, so that an error in the second leaves no file.
    documents = {split: _avsd_document(data, split, candidates) for split in HELD_OUT_SPLITS}
    for split, document in documents.items():
        storage.write(f"{split}.json", json.dumps(document).encode())
    return {split: len(question_rows(data, split)) for split in HELD_OUT_SPLITS}


def _load_with_splits(settings: DataSettings) -> Dataset:
    data = Dataset.load(settings, Texts(), strict=False, spell=ambiguity.as_option)
    holdout = "dialog" if "dialog" in data.manifest else "none"
    settings = settings.model_copy(update={"holdout": holdout})
    splits.refuse_leaks(data.manifest, settings)
    manifest = splits.with_splits(data.manifest, settings, data.queries.content)
    return data.with_columns(split=manifest.column("split"))


def _avsd_document(data: Dataset, split: str, candidates: CandidateRanking) -> dict[str, Any]:
    """Return one file's content. It lists each distinct question and answer once, and dialogs give their indices."""
    rows = question_rows(data, split)
    options, true_positions = candidates.lists(data, split)[MAIN_MIX]
    questions, question_indices = np.unique(data.manifest.column("query")[rows], return_inverse=True)
    offered_rows, offered_indices = np.unique(options, return_inverse=True)
    answers, answer_indices = np.unique(data.manifest.column("reference")[offered_rows], return_inverse=True)

    table = data.manifest.table
    table = table.assign(dialog=table.get("dialog", table["id"]), caption=table.get("caption", "")).iloc[rows]
    dialogs: dict[str, dict[str, Any]] = {}
    for entry, (dialog_id, caption) in enumerate(zip(table["dialog"], table["caption"], strict=True)):
        answer_options = answer_indices[offered_indices[entry]].tolist()
        true_position = int(true_positions[entry])
        turn = {
            "question": int(question_indices[entry]),
            "answer": answer_options[true_position],
            "answer_options": answer_options,
            "gt_index": true_position,
        }
        dialog = dialogs.setdefault(dialog_id, {"image_id": dialog_id, "caption": caption, "dialog": []})
        dialog["dialog"].append(turn)

    made_with = {name: getattr(candidates, name) for name in RECORDED_SETTINGS}
    return {
        "version": AVSD_VERSION,
        "split": split,
        "hardneg": made_with | {"data_hash": data.digest(Texts())},
        "data": {"questions": questions.tolist(), "answers": answers.tolist(), "dialogs": list(dialogs.values())},
    }
