"""The one exception that stands for a user's mistake."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause, and the command line prints nothing else."""


def choices(name: str, known: Iterable[str]) -> str:
    """The end of a message about a wrong name: the likely one, and all of them."""
    known = list(known)
    guess = "".join(f"Did you mean {match!r}? " for match in get_close_matches(name.lower(), known, n=1))
    return f"{guess}Choices: {', '.join(known) or 'none'}."


def refuse_unknown(what: str, name: object, known: Collection[str]) -> None:
    if name not in known:
        raise InputError(f"Unknown {what} {name!r}. {choices(str(name), known)}")
