"""The `hardneg` command line.

Each command imports what it needs inside its body, so that `--help` answers at once. A command's docstring is its
`--help` text, and each parameter's `help` says what it means. `--verbose` acts through its callback, which is why no
command reads it.
"""

import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from hardneg import __version__
from hardneg.orchestration.cli import mining
from hardneg.orchestration.cli.common import (
    Columns,
    DocumentPrompt,
    Labels,
    NaLabels,
    Overwrite,
    PlainManifest,
    PrecisionName,
    QueryPrompt,
    TrustRemoteCode,
    Verbose,
    command,
    exit_on_error,
    given,
    parse_columns,
    with_columns,
)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

# These names are written out, because the modules that find them are slow to import.
RECIPES = "earth, glyphs, images, text, sample4geo, minkloc3d, lvs, avsd, lap, semi-hard"
SWEEPS = "earth-dss, glyphs-margin, minkloc3d-radii, lvs-thresholds, lap-noise"

OverrideArguments = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="As in epochs=16.")]
Out = Annotated[str | None, Option(metavar="DIR", help="A path or URI. Give it again to resume.")]
RecipeName = Annotated[str, Argument(help=f"A YAML file, or one of: {RECIPES}.")]


@app.callback(invoke_without_command=True)
def hardneg(
    version: Annotated[bool, Option("--version", help="Print the version.")] = False, verbose: Verbose = False
) -> None:
    """Hard-negative mining for embedding models. Start with: hardneg train earth"""  # noqa: D415 (a full stop would be copied)
    if version:
        print(f"hardneg {__version__}")


@app.command()
def train(
    recipe: RecipeName,
    overrides: OverrideArguments = None,
    out: Out = None,
    workers: Annotated[
        int | None, Option(min=0, metavar="N", help="0 runs without Ray. By default, one per GPU, or 1.")
    ] = None,
    column: Columns = None,
    verbose: Verbose = False,
) -> None:
    """Train an embedding model on hard batches."""
    with command() as display:
        from hardneg.experiments.config.request import RecipeRequest
        from hardneg.orchestration.commands.train import train

        train(RecipeRequest.parse(recipe, with_columns(overrides, column)), out, workers, display)


@app.command()
def sweep(
    sweep: Annotated[str, Argument(help=f"A YAML file, or one of: {SWEEPS}.")],
    overrides: OverrideArguments = None,
    out: Out = None,
    workers: Annotated[int | None, Option(min=1, metavar="N", help="For each trial. By default, the sweep's.")] = None,
    column: Columns = None,
    verbose: Verbose = False,
) -> None:
    """Search for a recipe's best settings, on Ray Tune."""
    with command() as display:
        from hardneg.experiments.studies.sweep import Sweep
        from hardneg.orchestration.commands.sweep import run_sweep

        settings = with_columns(overrides, column)
        if workers:
            settings.append(f"workers={workers}")
        run_sweep(Sweep.parse(sweep, settings), out, display)


@app.command()
def compare(
    recipe: RecipeName,
    overrides: OverrideArguments = None,
    variant: Annotated[
        list[str] | None, Option(metavar="'KEY=VALUE ...'", help="Another way to run it. May be repeated.")
    ] = None,
    seeds: Annotated[int, Option(min=2, max=1000, metavar="N", help="How many, from the recipe's seed on.")] = 3,
    out: Out = None,
    workers: Annotated[int, Option(min=1, metavar="N", help="For each run.")] = 1,
    column: Columns = None,
    verbose: Verbose = False,
) -> None:
    """Measure a recipe, and any variants, against its baseline."""
    with command() as display:
        from hardneg.experiments.config.request import RecipeRequest
        from hardneg.experiments.studies.comparison import Comparison
        from hardneg.orchestration.commands.compare import run_comparison

        request = RecipeRequest.parse(recipe, with_columns(overrides, column))
        run_comparison(Comparison.parse(request, variant or [], seeds), out, workers, display)


app.command()(mining.mine)
app.add_typer(mining.audit, name="audit")


@app.command()
def evaluate(
    run: Annotated[str, Argument(metavar="RUN_DIR", help="A run's folder.")],
    manifest: Annotated[str | None, Argument(help="Other rows to score. By default, the run's own.")] = None,
    column: Columns = None,
    labels: Labels = None,
    na_labels: NaLabels = None,
    input_format: PlainManifest = None,
    precision: PrecisionName = None,
    as_json: Annotated[bool, Option("--json", help="Print the metrics as JSON.")] = False,
    verbose: Verbose = False,
) -> None:
    """Score a run's best weights, overall and by slice."""
    with command() as display:
        from hardneg.experiments.inference import scoring, trained
        from hardneg.experiments.io.json_files import to_json

        data_settings = given(manifest=manifest, labels=labels, na_labels=na_labels, input_format=input_format)
        data_settings["columns"] = parse_columns(column)
        choice = trained.ModelChoice(run, precision=precision)
        result = scoring.evaluate(choice, data_settings, display.progress)
    if as_json:
        print(to_json(result).decode(), end="")
    else:
        display.metrics(result, result["galleries"], slices=True)


@app.command()
def embed(
    model: Annotated[str, Argument(help="A run's folder, a Hugging Face text model, or timm/NAME.")],
    manifest: Annotated[str, Argument(help="The rows to embed.")],
    out: Annotated[str, Option(metavar="DIR", help="Gets queries.npy, references.npy and embeddings.json.")],
    query_prompt: QueryPrompt = None,
    document_prompt: DocumentPrompt = None,
    precision: PrecisionName = None,
    trust_remote_code: TrustRemoteCode = None,
    input_format: PlainManifest = None,
    column: Columns = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
) -> None:
    """Write a vector for each row of a manifest."""
    with command() as display:
        from hardneg.experiments.inference import trained, vector_folder
        from hardneg.experiments.io import storage

        choice = trained.ModelChoice(model, query_prompt, document_prompt, precision, bool(trust_remote_code))
        data_settings = given(manifest=manifest, columns=parse_columns(column), input_format=input_format)
        record = vector_folder.embed(choice, data_settings, storage.Storage(out), overwrite, display.progress)
        display.say(f"Wrote {len(record['ids']):,} rows to {' and '.join(record['files'])} in {out}")
        if record["empty_cells"]:
            display.say(f"{record['empty_cells']:,} cells are empty, and their vectors are zeros.")


@app.command()
def distractors(
    manifest: Annotated[str, Argument(help="Questions in query, and answers in reference.")],
    out: Annotated[str, Option(metavar="DIR", help="Gets val.json and test.json, in AVSD's format.")],
    near: Annotated[int | None, Option(help="Answers to the nearest questions. 50 by default.")] = None,
    popular: Annotated[int | None, Option(help="The most frequent answers. 30 by default.")] = None,
    random: Annotated[int | None, Option(help="Answers to random questions. 19 by default.")] = None,
    words: Annotated[str | None, Option(help="A GloVe or fastText text file, or a hub model.")] = None,
    seed: Annotated[int | None, Option()] = None,
    labels: Labels = None,
    na_labels: NaLabels = None,
    input_format: PlainManifest = None,
    column: Columns = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
) -> None:
    """Give each held-out question a frozen list of candidate answers."""
    with command() as display:
        from hardneg.experiments.config import parts, recipe
        from hardneg.experiments.evaluation import dialog_lists
        from hardneg.experiments.io import storage

        part = {"use": "candidates", "other_mixes": False}
        part |= given(near=near, popular=popular, random=random, words=words, seed=seed)
        display.status("drawing the lists")
        data_settings = recipe.DataSettings(
            manifest=manifest,
            columns=parse_columns(column),
            **given(labels=labels, na_labels=na_labels, input_format=input_format),
        )
        candidates = parts.build("evaluator", part)
        counts = dialog_lists.write_lists(data_settings, candidates, storage.Storage(out), overwrite)
        for split, count in counts.items():
            display.say(f"Wrote lists for {count:,} questions to {out}/{split}.json")


@app.command("import")
def import_(
    layout: Annotated[str, Argument(help="cvusa, cvact, university-1652, oxford, vggss, avsd, folders, and more.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="The data set, as downloaded.")],
    out: Annotated[str | None, Option(metavar="DIR", help="Gets the manifest and a recipe. By default, DIR.")] = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
) -> None:
    """Turn a benchmark's folder into a manifest and a recipe."""
    with command() as display:
        from hardneg.experiments.importers import run_import
        from hardneg.experiments.io.storage import Storage

        imported, (manifest, recipe) = run_import(layout, folder.expanduser(), Storage(out or folder), overwrite)
        display.say(f"Wrote {len(imported.rows):,} rows to {manifest}")
        for note in imported.notes:
            display.say(note)
        if imported.missing:
            display.say(
                f"Left out {len(imported.missing):,} rows whose files are missing, such as {imported.missing[0]}"
            )
        display.say(f"Train on them with: hardneg train {shlex.quote(str(recipe))}")


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535, help="On 127.0.0.1.")] = 5000, verbose: Verbose = False) -> None:
    """Open MLflow on the runs that were tracked here."""
    with exit_on_error():
        from hardneg.orchestration.tracking.store import TrackingStore

        TrackingStore.from_environment().serve(port)


def main() -> None:
    """Run the command that the program's arguments name. This is the entry point of `hardneg`."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM cleans up as Ctrl-C does
    app(prog_name="hardneg")
