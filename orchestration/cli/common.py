"""What the commands share: options, and how a mistake ends."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer
from typer import Option

if TYPE_CHECKING:
    from hardneg.orchestration.display import Display


def _log_to_stderr(verbose: bool) -> bool:
    """Sends hardneg's own log to standard error. Other libraries' logs stay as they are."""
    if verbose:
        logger = logging.getLogger("hardneg")
        logger.setLevel(logging.DEBUG)
        logger.handlers = [handler := logging.StreamHandler()]
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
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
    with errors():
        from hardneg.orchestration.display import Display

        with Display().live() as display:
            yield display


@contextmanager
def errors() -> Iterator[None]:
    from hardneg.miners.errors import InputError
    from hardneg.orchestration.errors import WorkerError

    try:
        yield
    except InputError as error:
        stop(f"Error: {error}", 2)
    except WorkerError as error:
        stop("\n".join([str(error), *getattr(error, "__notes__", ())]), 1)
    except KeyboardInterrupt as error:
        stop(" ".join(["Stopped.", *getattr(error, "__notes__", ())]), 130)


def stop(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)


def given(**settings: Any) -> dict[str, Any]:
    """Those of the `settings` that the user gave."""
    return {name: value for name, value in settings.items() if value is not None}


def with_columns(overrides: list[str] | None, pairs: list[str] | None) -> list[str]:
    return [*(overrides or []), *(f"data.columns.{ours}={theirs!r}" for ours, theirs in columns(pairs).items())]


def columns(pairs: list[str] | None) -> dict[str, str]:
    for pair in pairs or []:
        if "=" not in pair:
            stop(f"Error: --column is written OURS=YOURS, as in query=question, not {pair!r}.", 2)
    return dict(pair.split("=", 1) for pair in pairs or [])
