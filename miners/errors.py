"""The one exception that stands for a user's mistake, and the message for a misspelt name."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause, and the command line prints nothing else."""


def choices(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about a wrong `name`: the closest `known` name, if one is close, and then all.

    >>> choices("cosin", ["cosine", "dot"])
    "Did you mean 'cosine'? Choices: cosine, dot."
    """
    known = list(known)
    listing = f"Choices: {', '.join(known) or 'none'}."
    matches = get_close_matches(name.lower(), known, n=1)
    if matches:
        return f"Did you mean {matches[0]!r}? {listing}"
    return listing


def refuse_unknown(what: str, name: object, known: Collection[str]) -> None:
    """Check that a name is one of the known ones.

    Args:
        what: The kind of thing that is named, such as "metric".
        name: What the user gave.
        known: The valid names.

    Raises:
        InputError: If it is not. The message lists the valid names.
    """
    if name not in known:
        raise InputError(f"Unknown {what} {name!r}. {choices(str(name), known)}")
