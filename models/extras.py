"""Optional packages."""

from importlib import import_module
from types import ModuleType

from hardneg.miners import InputError


def require(package: str, extra: str) -> ModuleType:
    """Import `package`, or say which extra installs it."""
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which is not installed. In hardneg's folder: pip install -e '.[{extra}]'"
        ) from error
