"""Brings what earlier releases stored up to date. Old behaviour is written out as explicit settings.

Each function takes stored content and, unless that content tells it, the number of its format. It may be applied again
to its own result. The hashes that an old audit's record lacks are derived in `data.audit_hashes`.
"""

import csv
import hashlib
import inspect
import io
import json
import re
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from hardneg.experiments.config import parts
from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.data import audit_hashes, verdicts
from hardneg.experiments.data.audio_visual import AudioVisual
from hardneg.experiments.data.images import Images
from hardneg.experiments.data.inputs import Inputs, Texts
from hardneg.experiments.data.verdict_rows import HASHES, PAIR, with_restored_ids
from hardneg.models.encoders.text import TextEncoder

DATA_OF_FORMAT_1 = {"input_format": "manifest", "labels": "identities", "na_labels": "real"}
PARTS_OF_FORMAT_1: dict[type, dict[str, Any]] = {
    Images: {"size": 32, "resize": "squash", "bits": 16},
    AudioVisual: {"bits": 16},
    Texts: {"query_prompt": "", "reference_prompt": ""},
    TextEncoder: {"max_tokens": 256, "as_published": False},
}
DEFAULT_PARTS = {"inputs": "images", "encoder": "small"}
LEDGER_FIELDS_OF_FORMAT_1 = ["anchor_id", "candidate_id", "verdict", "reviewer", "role", "audit"]


def recipe(settings: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Return a recipe's nested `settings`, with those that a run of this format had without saying so."""
    if stored_format > 1:
        return settings
    settings = deepcopy(settings)
    data = _section(settings, "data")
    _fill(data, DATA_OF_FORMAT_1)
    if not data.get("positive_within"):
        _fill(data, {"negative_beyond": 0.0})
    _fill(_section(settings, "optimizer"), {"weight_decay_on": "all"})
    for kind, default in DEFAULT_PARTS.items():
        part = _section(settings, kind)
        _fill_part(part, parts.find(kind, part.setdefault("use", default)))
    return settings


def request(given: RecipeRequest, stored_format: int | None) -> RecipeRequest:
    """Return a request that has the defaults of a folder of this format. None stands for a new folder."""
    if stored_format is None:
        return given
    return replace(given, migrate=partial(recipe, stored_format=stored_format))


def checkpoint_header(header: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Return the fields of a `TrainerState`. Format 1 was only written at the end of an epoch."""
    if stored_format > 1 or "history" not in header:  # a file of weights alone has no state
        return header
    header = dict(header)
    header.pop("mined_after", None)
    steps = sum(record["metrics"]["train/steps"] for record in header["history"])
    return header | {"step": steps, "refreshed": header["epoch"]}


def value_in_study(key: str, asked: Any, stored_format: int) -> Any:
    """Return the value that a setting had in a study whose stored state does not name it, or None.

    Args:
        key: The recipe's dotted key.
        asked: Its value now.
        stored_format: The format of the study's state.
    """
    if stored_format > 1:
        return None
    old: dict[str, Any] = {f"data.{name}": value for name, value in DATA_OF_FORMAT_1.items()}
    old |= {"planner.index": "exact", "optimizer.weight_decay_on": "all", "encoder.as_published": False}
    old |= {"inputs.resize": "squash", "inputs.bits": 16}
    old |= dict.fromkeys(["inputs.fallback_size", "encoder.trust_remote_code"], asked)  # these change nothing there
    return old.get(key)


def study_definition(definition: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Return the settings by dotted key that a study was started with."""
    has_no_radius = not definition.get("data.positive_within") and definition.get("data.negative_beyond", 0) is None
    if stored_format == 1 and has_no_radius:
        return definition | {"data.negative_beyond": 0.0}
    return definition


def mining_settings(settings: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """Return the settings in a record of `hardneg mine`, with those that its format had without saying so."""
    if stored_format > 1:
        return settings
    old = {
        "checks_input": False,
        "as_published": False,
        "corpus_titles": False,
        "labels": "auto",
        "na_labels": "real",
        "held_out": "mine-if-split",
    }
    if settings["negative_beyond"] is None and not settings["positive_within"]:
        old["negative_beyond"] = 0.0
    return settings | old


def verdict_ledger(ledger: bytes, audit_record: dict[str, Any]) -> bytes:
    """Return an audit's verdicts.csv in today's format.

    Format 1 lacks the last columns. A line gets the hashes of those of its items that the audit drew, and a line
    about other items stays as it is.

    Args:
        ledger: The file's content.
        audit_record: The audit's record, as `audit_hashes.record_with_hashes` returns it.
    """
    header, _, body = ledger.partition(b"\n")
    if header.strip() != ",".join(LEDGER_FIELDS_OF_FORMAT_1).encode():
        return ledger
    rows = list(csv.reader(io.StringIO(body.decode(errors="surrogateescape"), newline="")))
    whole_rows = [row for row in rows if len(row) == len(LEDGER_FIELDS_OF_FORMAT_1)]
    lines = pd.DataFrame([row[: len(PAIR)] for row in whole_rows], columns=PAIR, dtype=str)
    lines = with_restored_ids(lines, audit_hashes.ids_of_audit(audit_record), Path(audit_hashes.AUDIT_LEDGER))
    lines = lines.reindex(columns=verdicts.FIELDS, fill_value="").assign(hardneg_format=str(verdicts.FORMAT))
    lines = audit_hashes.with_drawn_hashes(lines, audit_record)
    added_fields = verdicts.FIELDS[len(LEDGER_FIELDS_OF_FORMAT_1) :]
    for row, line in zip(whole_rows, lines.to_dict("records"), strict=True):
        if any(line[name] for name in HASHES):
            row.extend(line[name] for name in added_fields)
    migrated = io.StringIO()
    csv.writer(migrated, lineterminator="\n").writerows([verdicts.FIELDS, *rows])
    return migrated.getvalue().encode(errors="surrogateescape")


def model_hash_of_format_1(encoder_settings: dict[str, Any], inputs: Inputs, towers: nn.Module) -> str:
    """Return the hash by which a record of format 1 knows its model.

    Args:
        encoder_settings: The recipe's section `encoder`.
        inputs: How the model reads items.
        towers: The model's encoders, with their weights.
    """
    encoder: Any = towers.encoder
    is_text = isinstance(encoder, TextEncoder)
    ignored = ("name", "trust_remote_code", "as_published") if is_text else ("name",)
    settings = {key: value for key, value in encoder_settings.items() if key not in ignored}
    # The inputs have since gained arguments, which their description must not show.
    described_inputs = re.sub(r", (resize='squash', )?bits=16.*\)$", ")", repr(inputs))
    pooling = encoder.pipeline[1].pooling_mode if is_text else getattr(encoder, "pooling", None)
    tokenizer = getattr(getattr(encoder, "tokenizer", None), "backend_tokenizer", None)
    vocabulary = sorted(tokenizer.get_vocab().items()) if tokenizer else None
    described = [[settings, described_inputs, repr(towers), pooling], vocabulary]
    digest = hashlib.sha256(json.dumps(described).encode())
    for weights in towers.state_dict().values():
        digest.update(weights.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a section of a recipe's settings, which is added if it is missing."""
    if not isinstance(settings.get(name), dict):
        settings[name] = {}
    return settings[name]


def _fill_part(part: dict[str, Any], part_class: type) -> None:
    """Give a part of a recipe the arguments of format 1, as far as its class, which may be the user's, takes them."""
    if issubclass(part_class, Images) and "fallback_size" in part:
        _fill(part, {"size": part.pop("fallback_size")})
    accepted = inspect.signature(part_class).parameters
    for base, old_arguments in PARTS_OF_FORMAT_1.items():
        if issubclass(part_class, base):
            _fill(part, {key: value for key, value in old_arguments.items() if key in accepted})


def _fill(section: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Set the keys that are missing or None."""
    for key, value in defaults.items():
        if section.get(key) is None:
            section[key] = value
