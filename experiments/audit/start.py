"""Writes a new audit's files."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.audit import draw, items
from hardneg.experiments.audit.folder import DISPUTES, FORMAT, LEDGER, PAGE, RECORD, REPORT, RESULT, SHEET, Audit
from hardneg.experiments.data import verdicts
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.verdict_rows import HASHES, PAIR, hashes_of
from hardneg.experiments.data.verdicts import FIELDS, SETTLED
from hardneg.experiments.data.views import Progress
from hardneg.experiments.io import writing
from hardneg.experiments.io.json_files import to_json
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.mining.record import MiningRecord
from hardneg.experiments.report import page
from hardneg.miners import InputError


def start(
    storage: Storage, record: MiningRecord, budget: int, share: float, seed: int, family: str | None, progress: Progress
) -> Audit:
    """Draw the pairs. The verdicts that the mining used begin the ledger, so that one file carries them all."""
    folder = storage.on_disk()
    if taken := {RECORD, LEDGER, PAGE, SHEET, DISPUTES, REPORT, RESULT} & set(storage.names()):
        raise InputError(f"{folder} already holds {min(taken)}, and verdicts are never replaced. Choose another --out.")
    problem = record.problem(progress)
    source, manifest, mined = problem.source, problem.source.data.manifest, draw.mined_pairs(record, problem)
    if not manifest.has_ids:
        raise InputError(f"Verdicts are kept by id, so {manifest.source} needs an id column. Add one, and mine again.")
    columns = ["label" if "label" in manifest else "id"]
    columns += [
        name.lower() for name in [family or "family"] if (family or name in manifest) and len(manifest.column(name))
    ]
    earlier = _earlier_verdicts(record, source.data)

    chosen, slices = draw.draw(problem, mined, budget, share, seed), source.data.slices(None)
    identity = hashlib.sha256(chosen.to_csv().encode() + record.content["pairs_sha256"].encode()).hexdigest()[:8]
    pairs = []
    ends = list(zip(HASHES, ("anchor", "candidate"), strict=True))
    for number, pair in enumerate(chosen.to_dict("records"), 1):
        anchor, candidate, views = pair["anchor"], pair["candidate"], source.data.views
        shown = {"anchor": (views[0], anchor), "candidate": (views[-1], candidate)}
        shown |= {"match": (views[1], anchor)} if views[1:] and views[1].present[anchor] else {}
        pairs.append(
            {"pair": f"p{number}-{identity}", PAIR[0]: manifest.id(anchor), PAIR[1]: manifest.id(candidate)}
            | {
                name: None if pd.isna(pair.get(name)) else pair[name]
                for name in ("drawn", "hardness", "score", "positive_score")
            }
            | {name: hashes_of(source.data, shown[end][0], np.array([shown[end][1]]))[0] for name, end in ends}
            | {"signs": [sign for sign in draw.SIGNS if pair.get(sign) is True]}
            | {"slices": {name: manifest.table[name].iloc[anchor] for name in slices}}
            | {
                "items": {
                    name: items.described(source, *where, problem.embedder is not None) for name, where in shown.items()
                }
            }
        )
        progress("preparing the items", number, len(chosen))
    content = {
        "format": FORMAT,
        "id": identity,
        "mined": record.path.name,
        "mined_pairs": len(mined),
        "seed": seed,
        "two_views": problem.relations.two_views,
        "suppliers": draw.suppliers(problem, mined, columns),
        "held_out": manifest.table["id"][source.held_out].tolist(),
        "training": manifest.table["id"][~source.held_out].tolist(),
        "pairs": pairs,
    }
    with storage.locked():
        storage.write(PAGE, review_page(identity, pairs, "person"))
        writing.write_table(folder / SHEET, [_sheet(pairs, folder)])
        (audit := Audit(storage, content)).append(earlier)
        storage.write(RECORD, to_json(content))  # last, so that no audit ever lacks the earlier verdicts
    return audit


def _earlier_verdicts(record: MiningRecord, data: Dataset) -> pd.DataFrame:
    """The lines of the file that the mining was given, and the verdicts that it had from a run."""
    two_views = data.references is not None
    lines = pd.DataFrame(columns=FIELDS, dtype=str)
    if record.order.verdicts not in (None, "none"):
        lines = verdicts.lines_for(Path(str(record.order.verdicts)), data)
    used = pd.DataFrame(record.content["verdicts"], columns=SETTLED, dtype=str)
    in_the_file = pd.MultiIndex.from_frame(verdicts.unordered(lines, two_views)[PAIR])
    inherited = used[~pd.MultiIndex.from_frame(used[PAIR]).isin(in_the_file)].assign(reviewer="the run", role="person")
    lines = pd.concat([lines, inherited.reindex(columns=FIELDS, fill_value="")], ignore_index=True)
    ids = pd.Index(data.manifest.table["id"])
    for name, hashed, view in zip(PAIR, HASHES, (data.views[0], data.views[-1]), strict=True):
        rows = ids.get_indexer(pd.Index(lines[name]))
        lines[hashed] = np.where(rows >= 0, hashes_of(data, view, rows), lines[hashed])
    return lines.astype(str)


def review_page(identity: str, pairs: list[dict[str, Any]], role: str) -> bytes:
    """It shows neither scores nor why a pair was drawn, so that reviewers judge blind."""
    shown = [
        {"pair": pair["pair"], "hashes": [pair.get(name, "") for name in HASHES]}
        | {name: {k: v for k, v in item.items() if k in ("id", "text", "uri")} for name, item in pair["items"].items()}
        for pair in pairs
    ]
    return page(
        "review.html",
        name="Review" if role == "person" else "Disputes",
        data={"id": identity, "role": role, "pairs": shown},
    )


def _sheet(pairs: list[dict[str, Any]], folder: Path) -> dict[str, list[str]]:
    """Its paths start from its own folder, so that they tell reviewers nothing of this machine."""

    def cell(item: dict[str, Any]) -> str:
        return os.path.relpath(item["content"], folder) if item.get("is_file") else item.get("content", "")

    columns = {name: [pair[name] for pair in pairs] for name in ("pair", *PAIR)}
    for end in ("anchor", "match", "candidate"):
        if any(cells := [cell(pair["items"].get(end, {})) for pair in pairs]):
            columns[end] = cells
    return columns | {"verdict": [""] * len(pairs), "reviewer": [""] * len(pairs)}
