"""What the commands share: their common options, and how an error becomes a message and an exit status."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer
from typer import Option

if TYPE_CHECKING:
    from hardneg.orchestration.display import Display

EXIT_CRASH = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130  # what a shell reports after Ctrl-C


def _log_to_stderr(verbose: bool) -> bool:
    """Send hardneg's own log to standard error. Other libraries' logs stay as they are."""
    if verbose:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
        logger = logging.getLogger("hardneg")
        logger.setLevel(logging.DEBUG)
        logger.handlers = [handler]
        logger.propagate = False
    return verbose


Verbose = Annotated[
    bool, Option("--verbose", "-v", callback=_log_to_stderr, help="Log each step of the work to standard error.")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="OURS=YOURS", help="Map a column's name, as in query=question. May be repeated."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]
QueryPrompt = Annotated[str | None, Option(metavar="TEXT", help="Goes before each query, as in 'query: '.")]
DocumentPrompt = Annotated[str | None, Option(metavar="TEXT", help="Goes before each reference.")]
PrecisionName = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"] | None,
    Option(help="What the model computes in. auto is fp32 on a CPU, and the fastest type on a GPU."),
]
TrustRemoteCode = Annotated[
    bool | None, Option("--trust-remote-code", help="Let a hub model run the Python code that comes with it.")
]
Labels = Annotated[
    Literal["auto", "identities", "grades"] | None,
    Option(help="What a column of few values beside pairs holds. A grade above 0 is a match."),
]
NaLabels = Annotated[
    Literal["auto", "missing", "real"] | None, Option(help="Whether labels such as NA and null stand for no label.")
]
PlainManifest = Annotated[
    Literal["auto", "manifest"] | None,
    Option(help="manifest takes each cell as it is, and leaves out titles and listed negatives."),
]


@contextmanager
def command() -> Iterator[Display]:
    """Yield the display for a command's body, and end the command as `exit_on_error` does if the body fails."""
    with exit_on_error():
        from hardneg.orchestration.display import Display

        with Display().live() as display:
            yield display


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn bad input, a failed worker or Ctrl-C into one message on standard error, and its exit status.

    Any other exception is a fault in the program, and keeps its traceback.
    """
    from hardneg.miners.errors import InputError
    from hardneg.orchestration.errors import WorkerError

    try:
        yield
    except InputError as error:
        stop(f"Error: {error}", EXIT_BAD_INPUT)
    except WorkerError as error:
        stop("\n".join([str(error), *_notes(error)]), EXIT_CRASH)
    except KeyboardInterrupt as error:
        stop(" ".join(["Stopped.", *_notes(error)]), EXIT_INTERRUPTED)


def stop(message: str, status: int) -> NoReturn:
    """Print `message` to standard error, and end the command with this exit `status`."""
    print(message, file=sys.stderr)
    raise typer.Exit(status)


def given(**settings: Any) -> dict[str, Any]:
    """Return those of the `settings` that the user gave. An option that was left out is None."""
    return {name: value for name, value in settings.items() if value is not None}


def with_columns(overrides: list[str] | None, pairs: list[str] | None) -> list[str]:
    """Return the `key=value` `overrides`, followed by one for each of the `pairs` that `--column` gave."""
    # The quotes of !r keep a column's name as text, even if it looks like a number or a YAML list.
    column_overrides = [f"data.columns.{ours}={theirs!r}" for ours, theirs in parse_columns(pairs).items()]
    return [*(overrides or []), *column_overrides]


def parse_columns(pairs: list[str] | None) -> dict[str, str]:
    """Return the user's name for each column, from the `OURS=YOURS` `pairs`. A malformed pair ends the command."""
    columns = {}
    for pair in pairs or []:
        ours, equals, theirs = pair.partition("=")
        if not equals:
            stop(f"Error: --column is written OURS=YOURS, as in query=question, not {pair!r}.", EXIT_BAD_INPUT)
        columns[ours] = theirs
    return columns


def _notes(error: BaseException) -> list[str]:
    """Return what was attached to an exception with `add_note`."""
    return getattr(error, "__notes__", [])
