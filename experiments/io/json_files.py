"""Reads and writes the JSON files that hardneg stores, each of which names its format."""

import json
from typing import Any

from hardneg import __version__
from hardneg.experiments.io.storage import Storage
from hardneg.miners import InputError


def refuse_newer(found: Any, known: int, what: str) -> None:
    if not isinstance(found, int) or found > known:
        raise InputError(f"{what} has format {found}, and hardneg {__version__} reads up to {known}. Upgrade it.")


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def read_json(storage: Storage, name: str, newest_format: int) -> dict[str, Any]:
    try:
        content = json.loads(storage.read(name))
        found = content["format"]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{storage}/{name} is damaged, or is not hardneg's.") from error
    refuse_newer(found, newest_format, f"{storage}/{name}")
    return content
