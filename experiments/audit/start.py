"""Writes a new audit's files."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.audit import draw, items
from hardneg.experiments.audit.folder import FILES, PAGE, SHEET, Audit
from hardneg.experiments.data import verdicts
from hardneg.experiments.data.audit_hashes import AUDIT_FORMAT, AUDIT_RECORD
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.data.verdict_rows import HASHES, PAIR, hashes_of
from hardneg.experiments.data.verdicts import FIELDS, SETTLED
from hardneg.experiments.data.views import Progress
from hardneg.experiments.io import writing
from hardneg.experiments.io.json_files import to_json
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.mining.inputs import MiningInputs
from hardneg.experiments.mining.record import MiningRecord
from hardneg.experiments.report import page
from hardneg.miners import InputError

logger = logging.getLogger(__name__)


def start(
    storage: Storage,
    mining_record: MiningRecord,
    budget: int,
    random_share: float,
    seed: int,
    family: str | None,
    progress: Progress,
) -> Audit:
    """Draw the pairs to review, and write the audit's files.

    The verdicts that the mining used begin the ledger, so that one file carries them all.

    Args:
        storage: The audit's folder.
        mining_record: The record of the mined file.
        budget: The most pairs to draw.
        random_share: The share of them that is drawn at random. The rest are suspects.
        seed: Decides the draw.
        family: The column that groups identities. With None, it is `family` if the manifest has that.
        progress: Is told how far the work is.

    Raises:
        InputError: If the folder holds an audit, the mining's inputs have changed, or the manifest has no ids.
    """
    folder = storage.on_disk()
    taken = set(FILES) & set(storage.names())
    if taken:
        raise InputError(f"{folder} already holds {min(taken)}, and verdicts are never replaced. Choose another --out.")
    mining_inputs = mining_record.load_inputs(progress)
    rows = mining_inputs.rows
    manifest = rows.data.manifest
    mined = draw.mined_pairs(mining_record, mining_inputs)
    if not manifest.has_ids:
        raise InputError(f"Verdicts are kept by id, so {manifest.source} needs an id column. Add one, and mine again.")
    supplier_columns = _supplier_columns(manifest, family)
    earlier_verdicts = _earlier_verdicts(mining_record, rows.data)

    logger.info("Drawing up to %d pairs for review, of %d that were mined.", budget, len(mined))
    chosen = draw.draw(mining_inputs, mined, budget, random_share, seed)
    audit_id = hashlib.sha256(chosen.to_csv().encode() + mining_record.content["pairs_sha256"].encode()).hexdigest()[:8]
    slices = rows.data.slices(None)
    pairs = []
    for number, pair in enumerate(chosen.to_dict("records"), 1):
        pairs.append(_describe_pair(f"p{number}-{audit_id}", pair, mining_inputs, slices))
        progress("preparing the items", number, len(chosen))
    record = {
        "format": AUDIT_FORMAT,
        "id": audit_id,
        "mined": mining_record.path.name,
        "mined_pairs": len(mined),
        "seed": seed,
        "two_views": mining_inputs.relations.two_views,
        "suppliers": draw.suppliers(manifest.table, mined, supplier_columns),
        "held_out": manifest.table["id"][rows.held_out].tolist(),
        "training": manifest.table["id"][~rows.held_out].tolist(),
        "pairs": pairs,
    }
    audit = Audit(storage, record)
    with storage.locked():
        storage.write(PAGE, review_page(audit_id, pairs, "person"))
        writing.write_table(folder / SHEET, [_sheet(pairs, folder)])
        audit.append(earlier_verdicts)
        storage.write(AUDIT_RECORD, to_json(record))  # last, so that no audit ever lacks the earlier verdicts
    return audit


def review_page(audit_id: str, pairs: list[dict[str, Any]], role: str) -> bytes:
    """Return the page on which reviewers answer. It hides the scores and why a pair was drawn, so they judge blind.

    Args:
        audit_id: The audit's id.
        pairs: As the audit's record has them.
        role: `person`, or `adjudicator` for a page of disputes.
    """
    shown_pairs = []
    for pair in pairs:
        shown = {"pair": pair["pair"], "hashes": [pair[name] for name in HASHES]}
        for part, item in pair["items"].items():
            shown[part] = {key: value for key, value in item.items() if key in ("id", "text", "uri")}
        shown_pairs.append(shown)
    title = "Review" if role == "person" else "Disputes"
    return page("review.html", name=title, data={"id": audit_id, "role": role, "pairs": shown_pairs})


def _supplier_columns(manifest: Manifest, family: str | None) -> list[str]:
    """Return the columns by which the report counts who supplies the negatives."""
    columns = ["label" if "label" in manifest else "id"]
    if family:
        manifest.column(family)  # refuses a name that the manifest lacks
        columns.append(family.lower())
    elif "family" in manifest:
        columns.append("family")
    return columns


def _describe_pair(name: str, pair: dict[Any, Any], mining_inputs: MiningInputs, slices: list[str]) -> dict[str, Any]:
    """Return a drawn pair as the audit's record stores it."""
    rows = mining_inputs.rows
    data = rows.data
    anchor = pair["anchor"]
    candidate = pair["candidate"]
    described: dict[str, Any] = {
        "pair": name,
        "anchor_id": data.manifest.id(anchor),
        "candidate_id": data.manifest.id(candidate),
    }
    for key in ("drawn", "hardness", "score", "positive_score"):
        described[key] = None if pd.isna(pair.get(key)) else pair[key]
    described["anchor_hash"] = hashes_of(data, data.queries, np.array([anchor]))[0]
    described["candidate_hash"] = hashes_of(data, data.views[-1], np.array([candidate]))[0]
    described["signs"] = [sign for sign in draw.SIGNS if pair.get(sign) is True]
    described["slices"] = {column: data.manifest.table[column].iloc[anchor] for column in slices}

    shown = {"anchor": (data.queries, anchor), "candidate": (data.views[-1], candidate)}
    if data.references is not None and data.references.present[anchor]:
        shown["match"] = (data.references, anchor)
    has_model = mining_inputs.embedder is not None
    described["items"] = {part: items.describe(rows, view, row, has_model) for part, (view, row) in shown.items()}
    return described


def _earlier_verdicts(mining_record: MiningRecord, data: Dataset) -> pd.DataFrame:
    """Return the lines of the file that the mining was given, and the verdicts that it had from a run."""
    file_name = mining_record.settings.verdicts
    from_file = pd.DataFrame(columns=FIELDS, dtype=str)
    if file_name is not None and file_name != "none":
        from_file = verdicts.lines_for(Path(file_name), data)
    pairs_in_file = pd.MultiIndex.from_frame(verdicts.unordered(from_file, data.references is not None)[PAIR])
    used = pd.DataFrame(mining_record.content["verdicts"], columns=SETTLED, dtype=str)
    from_run = used[~pd.MultiIndex.from_frame(used[PAIR]).isin(pairs_in_file)]
    from_run = from_run.assign(reviewer="the run", role="person").reindex(columns=FIELDS, fill_value="")
    lines = pd.concat([from_file, from_run], ignore_index=True)
    ids = pd.Index(data.manifest.table["id"])
    for id_column, hash_column, view in zip(PAIR, HASHES, (data.queries, data.views[-1]), strict=True):
        rows = ids.get_indexer(pd.Index(lines[id_column]))
        lines[hash_column] = np.where(rows >= 0, hashes_of(data, view, rows), lines[hash_column])
    return lines.astype(str)


def _sheet(pairs: list[dict[str, Any]], folder: Path) -> dict[str, list[str]]:
    """Return the columns of review.csv. Its paths start from its `folder`, so they tell nothing of this machine."""

    def cell_of(item: dict[str, Any] | None) -> str:
        if item is None:
            return ""
        content: str = item["content"]
        return os.path.relpath(content, folder) if item["is_file"] else content

    columns = {name: [pair[name] for pair in pairs] for name in ("pair", *PAIR)}
    for part in ("anchor", "match", "candidate"):
        cells = [cell_of(pair["items"].get(part)) for pair in pairs]
        if any(cells):
            columns[part] = cells
    return columns | {"verdict": [""] * len(pairs), "reviewer": [""] * len(pairs)}
