"""An order's rows, relations and vectors, loaded and checked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.verdict_rows import PAIR, following_contents
from hardneg.experiments.data.verdicts import SETTLED, by_row, of_run, read_verdicts, unordered
from hardneg.experiments.data.views import Progress
from hardneg.experiments.inference import trained, vector_folder
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.mining import vector_cache
from hardneg.experiments.mining.executor import Executor
from hardneg.experiments.mining.given_vectors import given_vectors
from hardneg.experiments.mining.rows import MiningRows
from hardneg.experiments.mining.run_splits import RunSplits
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.experiments.runs.folder import Run
from hardneg.miners import NEGATIVE, Embeddings, InputError, Relation, Relations

CACHE = "hardneg-cache"  # beside the output
INHERITED = ("holdout", "positive_within", "negative_beyond", "labels", "na_labels")  # from the run, unless given


@dataclass(frozen=True)
class MiningInputs:
    """`order` has its blanks filled in. `hashes` tell whether the inputs are still the same."""

    order: MiningSettings
    source: MiningRows
    relations: Relations
    table: Embeddings
    verdicts: pd.DataFrame | None
    hashes: dict[str, str]
    embedder: Embedder | None

    @classmethod
    def load(
        cls,
        order: MiningSettings,
        folder: Path,
        progress: Progress,
        spread: Executor | None = None,
        verdicts: pd.DataFrame | None = None,
        check: Callable[[MiningRows], None] = lambda _: None,
    ) -> MiningInputs:
        """Settled `verdicts` stand in for the order's file. `check` may refuse the rows before they are embedded."""
        made = vector_folder.record_beside(order.queries) if order.queries else {}
        run = trained.run_at(order.model) if order.model else None
        embedder = _model(order)
        settings = _settings(order, run.recipe().data if run else DataSettings(**made.get("data", {})))
        source = MiningRows.load(
            order, settings, embedder.inputs if embedder else None, progress, _run_splits(run, made)
        )
        data = source.data
        if data.manifest.places is None and (order.positive_within or order.negative_beyond):
            raise InputError(f"A radius is given, but {order.manifest} has no positions.")
        if data.manifest.places is None:  # a run's radii then mean nothing
            settings = settings.model_copy(update={"positive_within": 0, "negative_beyond": None})
        if verdicts is None:
            verdicts = _verdicts(order, _inherited_verdicts(run, embedder, made), data)
        relations = data.relations(
            verdicts=None if verdicts is None else _over_copies(by_row(verdicts, data.manifest), data),
            positive_within=settings.positive_within,
            negative_beyond=settings.negative_beyond,
        )
        check(source)

        metric = order.metric or (embedder.metric if embedder else made.get("metric", "cosine"))
        order = replace(order, metric=metric, **{name: getattr(settings, name) for name in INHERITED})
        hashes = {"data": data.digest(source.inputs)}
        if embedder:
            spread = spread or Executor()
            if embedder.recipe.hardware.precision == "auto":
                embedder.precision = spread.best_precision()
            order = replace(order, precision=embedder.precision)
            views = vector_cache.embedded(source, embedder, folder / CACHE, spread, progress)
        else:
            views = given_vectors(source, order)
        digest = views[0].digest(data, source.anchors, metric) + views[-1].digest(data, source.candidates, metric)
        hashes |= {"model": vector_cache.fingerprint(embedder)} if embedder else {"vectors": digest}
        return cls(order, source, relations, Embeddings(views[0], views[-1], metric), verdicts, hashes, embedder)


def _model(order: MiningSettings) -> Embedder | None:
    if not order.model:
        return None
    options = order.query_prompt, order.document_prompt, order.precision, order.trust_remote_code, order.as_published
    return trained.load_model(trained.ModelChoice(order.model, *options))


def _settings(order: MiningSettings, of_the_run: DataSettings) -> DataSettings:
    given = {name: value for name in INHERITED if (value := getattr(order, name)) is not None}
    if "positive_within" in given and given["positive_within"] > (of_the_run.negative_beyond or 0):
        of_the_run = of_the_run.model_copy(update={"negative_beyond": None})
    return trained.settings_for(of_the_run, given | {"manifest": order.manifest})


def _inherited_verdicts(run: Run | None, embedder: Embedder | None, made: dict[str, Any]) -> pd.DataFrame | None:
    """Those of the run that is the model, or that `made` the given vectors."""
    if run and embedder:
        return of_run(run.verdicts(), run.splits(), embedder.inputs.files)
    return pd.DataFrame(made["verdicts"], dtype=str) if made.get("verdicts") else None


def _verdicts(order: MiningSettings, inherited: pd.DataFrame | None, data: Dataset) -> pd.DataFrame | None:
    """The file's verdicts, and the run's on any other pairs."""
    if order.verdicts == "none":
        return None
    found = [] if inherited is None else [unordered(following_contents(inherited, data), data.references is not None)]
    if order.verdicts:
        found.append(read_verdicts(Path(order.verdicts), data))
    return pd.concat(found).drop_duplicates(PAIR, keep="last")[SETTLED] if found else None


def _run_splits(run: Run | None, made: dict[str, Any]) -> RunSplits | None:
    """Of the run that is the model, or that `made` the given vectors."""
    if run:
        return RunSplits(str(run), *trained.parted(run.splits()))
    if "trained_on" in made:
        return RunSplits(made["model"], pd.DataFrame(made["trained_on"]), pd.DataFrame(made.get("held_out")))
    return None


def _over_copies(verdicts: dict[tuple[int, int], Relation], data: Dataset) -> dict[tuple[int, int], Relation]:
    """A trainer sees contents, so a candidate that is barred for one row is barred for all with the same query."""
    barred = {pair: verdict for pair, verdict in verdicts.items() if verdict != NEGATIVE}
    barred |= {} if data.references else {(j, i): verdict for (i, j), verdict in barred.items()}
    content = data.queries.content
    rows = np.flatnonzero(np.isin(content, [content[i] for i, _ in barred]) & data.queries.present)
    copies = pd.Series(rows).groupby(content[rows]).agg(list)
    spread = {(k, j): verdict for (i, j), verdict in barred.items() for k in copies.get(content[i], ())}
    return spread | verdicts
