"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from hardneg import __version__

if TYPE_CHECKING:
    from hardneg.orchestration.display import Display

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="OURS=YOURS", help="Map a column's name, as in query=question. May be repeated."),
]


@app.callback(invoke_without_command=True)
def hardneg(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Hard-negative mining for embedding models. Start with: hardneg train earth"""
    if version:
        print(f"hardneg {__version__}")


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A YAML file, or one of: earth, images, sample4geo, text.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="As in planner.k=16.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="A path or URI. Give it again to resume.")] = None,
    workers: Annotated[
        int | None, Option(min=0, metavar="N", help="0 runs without Ray. By default, one per GPU, or 1.")
    ] = None,
    column: Columns = None,
) -> None:
    """Train an embedding model on hard batches."""
    with _command() as display:
        from hardneg.experiments.overrides import Request
        from hardneg.orchestration.train import train

        mapped = [f"data.columns.{ours}={theirs!r}" for ours, theirs in _columns(column).items()]
        train(Request.parse(recipe, [*(overrides or []), *mapped]), out, workers, display)


@app.command()
def evaluate(
    run: Annotated[str, Argument(metavar="RUN_DIR", help="A run's folder.")],
    manifest: Annotated[str | None, Argument(help="Other rows to score. By default, the run's own.")] = None,
    column: Columns = None,
    as_json: Annotated[bool, Option("--json", help="Print the metrics as JSON.")] = False,
) -> None:
    """Score a run's best weights, overall and by slice."""
    with _command() as display:
        from hardneg.experiments import runs, trained

        result = trained.evaluate(runs.Run.open(run), manifest, _columns(column), display.progress)
    if as_json:
        print(runs.to_json(result).decode(), end="")
    else:
        display.metrics(result, slices=True)


@app.command()
def embed(
    model: Annotated[str, Argument(help="A run's folder, a Hugging Face text model, or timm/NAME.")],
    manifest: Annotated[str, Argument(help="The rows to embed.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets queries.npy, references.npy and embeddings.json.")],
    column: Columns = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files if they exist.")] = False,
) -> None:
    """Write a vector for each row of a manifest."""
    with _command() as display:
        from hardneg.experiments import trained

        record = trained.embed(model, manifest, _columns(column), out, overwrite, display.progress)
        display.say(f"Wrote {len(record['ids']):,} rows to {' and '.join(str(out / f) for f in record['files'])}")


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535, help="On 127.0.0.1.")] = 5000) -> None:
    """Open MLflow on the runs that were tracked here."""
    with _errors():
        from hardneg.orchestration.tracking_store import TrackingStore

        TrackingStore.from_environment().serve(port)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    app(prog_name="hardneg")


@contextmanager
def _command() -> Iterator["Display"]:
    with _errors():
        from hardneg.orchestration.display import Display

        with Display().live() as display:
            yield display


@contextmanager
def _errors() -> Iterator[None]:
    from hardneg.miners.errors import InputError
    from hardneg.orchestration.errors import WorkerError

    try:
        yield
    except InputError as error:
        _stop(f"Error: {error}", 2)
    except WorkerError as error:
        _stop(f"{error}\nThe same command with the same --out resumes the run.", 1)
    except KeyboardInterrupt:
        _stop("Stopped.", 130)


def _stop(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)


def _columns(pairs: list[str] | None) -> dict[str, str]:
    for pair in pairs or []:
        if "=" not in pair:
            _stop(f"Error: --column is written OURS=YOURS, as in query=question, not {pair!r}.", 2)
    return dict(pair.split("=", 1) for pair in pairs or [])
