"""The commands `mine` and `audit`. A command's docstring is its `--help` text."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from hardneg.orchestration.cli.common import (
    EXIT_BAD_INPUT,
    Columns,
    DocumentPrompt,
    Labels,
    NaLabels,
    Overwrite,
    PrecisionName,
    QueryPrompt,
    TrustRemoteCode,
    Verbose,
    command,
    given,
    parse_columns,
    stop,
)

audit = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Review mined pairs for false negatives.")

FORMATS = "triplet, n-tuple, labeled-pair, labeled-list, flag-embedding"
# The other parameters of `mine` are passed on by name, as fields of `MiningSettings`.
NOT_MINING_SETTINGS = ("manifest", "out", "column", "workers", "overwrite", "verbose")

Folder = Annotated[str, Argument(metavar="DIR", help="The audit's folder.")]


def mine(
    context: typer.Context,
    manifest: Annotated[str, Argument(help="A table, or the record of an earlier output, to rebuild that.")],
    out: Annotated[str, Option(metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet file.")],
    negatives: Annotated[int | None, Option(metavar="N", help="For each anchor. 5 by default.")] = None,
    queries: Annotated[str | None, Option(metavar="Q.npy", help="A vector for each row's query.")] = None,
    references: Annotated[str | None, Option(metavar="R.npy", help="Without it, queries are the candidates.")] = None,
    model: Annotated[str | None, Option(help="In place of vectors: a run's folder, a hub name, or timm/NAME.")] = None,
    query_prompt: QueryPrompt = None,
    document_prompt: DocumentPrompt = None,
    precision: PrecisionName = None,
    trust_remote_code: TrustRemoteCode = None,
    corpus: Annotated[str | None, Option(metavar="FILE", help="A table of further candidates.")] = None,
    corpus_vectors: Annotated[str | None, Option(metavar="C.npy", help="Theirs, if --queries is given.")] = None,
    method: Annotated[str | None, Option(help="top (the default), semi-hard, dss or assignment.")] = None,
    margin: Annotated[str | None, Option(metavar="M|none", help="Keep scores ≤ s⁺ − M·|s⁺|. none by default.")] = None,
    band: Annotated[float | None, Option(metavar="M", help="semi-hard: keep s⁺ − M < s < s⁺. 0.2 by default.")] = None,
    pool: Annotated[int | None, Option(metavar="K", help="dss: the hardest K are drawn from. 128 by default.")] = None,
    min_score: Annotated[float | None, Option(help="The lowest score to keep.")] = None,
    max_score: Annotated[float | None, Option(help="The highest score to keep.")] = None,
    min_rank: Annotated[int | None, Option(help="The first rank to keep, from 1, after the other filters.")] = None,
    max_rank: Annotated[int | None, Option(help="The last rank to keep.")] = None,
    per_identity: Annotated[int | None, Option(metavar="N", help="The most pairs that one identity is in.")] = None,
    metric: Annotated[str | None, Option(help="cosine, dot or euclidean. By default, the model's, or cosine.")] = None,
    index: Annotated[str | None, Option(help="exact (the default), or the approximate ivf or hnsw.")] = None,
    seed: Annotated[int | None, Option(help="For dss and the cap. 0 by default.")] = None,
    positive_within: Annotated[float | None, Option(metavar="METRES", help="Rows this close are positives.")] = None,
    negative_beyond: Annotated[
        float | None, Option(metavar="METRES", help="Only rows further off are negatives.")
    ] = None,
    verdicts: Annotated[
        str | None, Option(metavar="FILE|none", help="Reviewed pairs, beside those that the run has.")
    ] = None,
    holdout: Annotated[str | None, Option(help="What may not cross splits: label, place, a column, or none.")] = None,
    include_held_out: Annotated[
        bool | None, Option("--include-held-out", help="Also mine the rows that the run held out.")
    ] = None,
    format: Annotated[str | None, Option(metavar="NAME", help=f"pairs (the default), {FORMATS}.")] = None,
    scores: Annotated[bool | None, Option("--scores", help="Add scores to a trainer's format.")] = None,
    input_format: Annotated[str | None, Option(metavar="NAME", help=f"manifest, pairs, {FORMATS}.")] = None,
    labels: Labels = None,
    na_labels: NaLabels = None,
    column: Columns = None,
    workers: Annotated[int, Option(min=0, metavar="N", help="Spread the work over a Ray cluster.")] = 0,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
) -> None:
    """Find hard negatives for each row of a table, for any trainer."""
    options = {name: value for name, value in given(**context.params).items() if name not in NOT_MINING_SETTINGS}
    with command() as display:
        from hardneg.experiments.mining import record
        from hardneg.experiments.mining.settings import MiningSettings
        from hardneg.orchestration.commands.mine import run_mining

        if not manifest.endswith(record.SUFFIX):
            settings = MiningSettings.parse(manifest, parse_columns(column), options)
            run_mining(settings, out, workers, overwrite, display)
        elif options or column:
            stop("Error: A record holds all its settings. Give only --out, and --workers if you like.", EXIT_BAD_INPUT)
        else:
            run_mining(record.MiningRecord.read(manifest), out, workers, overwrite, display)


@audit.command()
def draw(
    mined: Annotated[str, Argument(metavar="FILE", help="What hardneg mine wrote.")],
    out: Annotated[str, Option(metavar="DIR", help="Gets review.html, review.csv and verdicts.csv.")],
    budget: Annotated[int, Option(min=1, metavar="N", help="How many pairs to review.")] = 200,
    random_share: Annotated[float, Option(min=0, max=1, help="Of the budget. The rest goes to suspects.")] = 0.5,
    family: Annotated[str | None, Option(metavar="COLUMN", help="Groups identities. By default, family.")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    verbose: Verbose = False,
) -> None:
    """Choose the pairs to review, and write the reviewers' page."""
    with command() as display:
        from hardneg.orchestration.commands import audit

        audit.draw(mined, out, budget, random_share, seed, family, display)


@audit.command()
def add(
    folder: Folder,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="The page's export, or a filled-in review.csv.")],
    reviewer: Annotated[
        str | None, Option(help="For lines that name none. Else each file is one more reviewer.")
    ] = None,
    role: Annotated[str | None, Option(help="person, adjudicator or model, for every line.")] = None,
    verbose: Verbose = False,
) -> None:
    """Append reviewers' verdicts, and report."""
    with command() as display:
        from hardneg.orchestration.commands import audit

        audit.add(folder, files, reviewer, role, display)


@audit.command()
def judge(
    folder: Folder,
    function: Annotated[str, Argument(metavar="MODULE:FUNCTION", help="Called with an anchor and a candidate.")],
    verbose: Verbose = False,
) -> None:
    """Have your own function review the pairs, and report."""
    with command() as display:
        from hardneg.orchestration.commands import audit

        audit.judge(folder, function, display)


@audit.command()
def report(folder: Folder, verbose: Verbose = False) -> None:
    """Report the false-negative rate, disagreement, and who supplies the hard pairs."""
    with command() as display:
        from hardneg.orchestration.commands import audit

        audit.report(folder, display)
