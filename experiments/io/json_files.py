"""Reads and writes the JSON files that hardneg stores, each of which names its format."""

import json
from typing import Any

from hardneg import __version__
from hardneg.experiments.io.storage import Storage
from hardneg.miners import InputError


def refuse_newer(found: Any, known: int, what: str) -> None:
    """Refuse stored data in a format that this version does not know.

    Args:
        found: The format number that the data names.
        known: The newest format that this version reads.
        what: The data's name, for the message.

    Raises:
        InputError: If `found` is above `known`, or is no whole number.
    """
    if not isinstance(found, int) or found > known:
        raise InputError(f"{what} has format {found}, and hardneg {__version__} reads up to {known}. Upgrade it.")


def to_json(value: Any) -> bytes:
    """Return `value` as the bytes of an indented JSON file. NaN and infinity raise `ValueError`."""
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def read_json(storage: Storage, name: str, newest_format: int) -> dict[str, Any]:
    """Return the content of a stored JSON file.

    Args:
        storage: The folder that holds it.
        name: The file's name.
        newest_format: The newest format that this version reads.

    Raises:
        InputError: If the file cannot be read, is damaged, or has a newer format.
    """
    try:
        content = json.loads(storage.read(name))
        found = content["format"]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{storage}/{name} is damaged, or is not hardneg's.") from error
    refuse_newer(found, newest_format, f"{storage}/{name}")
    return content
