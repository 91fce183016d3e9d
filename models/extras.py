"""Imports optional packages when they are first needed."""

from importlib import import_module
from types import ModuleType

from hardneg.miners import InputError


def require(package: str, extra: str) -> ModuleType:
    """Import and return an optional `package`, which hardneg's `extra` installs.

    Raises:
        InputError: If the package is not installed. The message gives the command that installs it.
    """
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which is not installed. In hardneg's folder: pip install -e '.[{extra}]'"
        ) from error
