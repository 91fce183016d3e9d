"""Loads and checks all that a search for negatives needs: the rows, their relations and their vectors."""

import logging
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

CACHE = "hardneg-cache"  # the folder of a model's vectors, beside the output
INHERITED = ("holdout", "positive_within", "negative_beyond", "labels", "na_labels")  # from the run, unless given

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MiningInputs:
    """All that a search for negatives needs.

    Attributes:
        settings: The user's, completed with those that were left to the model or to its run.
        rows: The table and the corpus, and which rows are anchors and candidates.
        relations: Says which pairs of rows are positive, negative or unknown.
        embeddings: The rows' vectors, which are read from the disk as they are needed.
        verdicts: One for each reviewed pair, or None.
        hashes: Of the `data`, and of the `model` or the `vectors`. They tell whether the inputs are still the same.
        embedder: The model, or None if the vectors were given.
    """

    settings: MiningSettings
    rows: MiningRows
    relations: Relations
    embeddings: Embeddings
    verdicts: pd.DataFrame | None
    hashes: dict[str, str]
    embedder: Embedder | None

    @classmethod
    def load(
        cls,
        settings: MiningSettings,
        folder: Path,
        progress: Progress,
        executor: Executor | None = None,
        verdicts: pd.DataFrame | None = None,
        check: Callable[[MiningRows], None] = lambda _: None,
    ) -> MiningInputs:
        """Read the table, and open its vectors or embed it.

        Args:
            settings: What the user asked for.
            folder: The output's folder, where a model's vectors are cached.
            progress: Is told how far the reading and the embedding are.
            executor: Does the embedding. With None, this process does.
            verdicts: One for each pair, to be used in place of the settings' file and the run's own.
            check: May refuse the rows before they are embedded.

        Raises:
            InputError: If the table, the vectors, the model or the verdicts cannot be used.
        """
        embed_record = vector_folder.record_beside(settings.queries) if settings.queries else {}
        run = trained.run_at(settings.model) if settings.model else None
        embedder = _load_model(settings)
        inherited = run.recipe().data if run else DataSettings(**embed_record.get("data", {}))
        data_settings = _data_settings(settings, inherited)
        inputs = embedder.inputs if embedder else None
        rows = MiningRows.load(settings, data_settings, inputs, progress, _run_splits(run, embed_record))
        data = rows.data
        if data.manifest.places is None:
            if settings.positive_within or settings.negative_beyond:
                raise InputError(f"A radius is given, but {settings.manifest} has no positions.")
            # A run's radii mean nothing without positions.
            data_settings = data_settings.model_copy(update={"positive_within": 0, "negative_beyond": None})
        if verdicts is None:
            verdicts = _verdicts(settings, _inherited_verdicts(run, embedder, embed_record), data)
        relations = data.relations(
            verdicts=None if verdicts is None else _extended_to_copies(by_row(verdicts, data.manifest), data),
            positive_within=data_settings.positive_within,
            negative_beyond=data_settings.negative_beyond,
        )
        check(rows)

        usual_metric = embedder.metric if embedder else embed_record.get("metric", "cosine")
        metric = settings.metric or usual_metric
        settings = replace(settings, metric=metric, **{name: getattr(data_settings, name) for name in INHERITED})
        logger.info("Mining for %d anchors among %d rows, by %s.", len(rows.anchors), len(rows.candidates), metric)
        hashes = {"data": data.digest(rows.inputs)}
        if embedder:
            executor = executor or Executor()
            if embedder.recipe.hardware.precision == "auto":
                embedder.precision = executor.best_precision()
            settings = replace(settings, precision=embedder.precision)
            vectors_by_view = vector_cache.embed_rows(rows, embedder, folder / CACHE, executor, progress)
        else:
            vectors_by_view = given_vectors(rows, settings)
        queries = vectors_by_view[0]
        references = vectors_by_view[-1]
        # A model's vectors are hashed too, since that also checks them.
        digest = queries.digest(data, rows.anchors, metric) + references.digest(data, rows.candidates, metric)
        hashes |= {"model": vector_cache.fingerprint(embedder)} if embedder else {"vectors": digest}
        return cls(settings, rows, relations, Embeddings(queries, references, metric), verdicts, hashes, embedder)


def _load_model(settings: MiningSettings) -> Embedder | None:
    if not settings.model:
        return None
    choice = trained.ModelChoice(
        settings.model,
        settings.query_prompt,
        settings.document_prompt,
        settings.precision,
        settings.trust_remote_code,
        settings.as_published,
    )
    return trained.load_model(choice)


def _data_settings(settings: MiningSettings, inherited: DataSettings) -> DataSettings:
    """Return the run's settings for data, overridden by those that the user gave."""
    given = {name: getattr(settings, name) for name in INHERITED if getattr(settings, name) is not None}
    if "positive_within" in given and given["positive_within"] > (inherited.negative_beyond or 0):
        inherited = inherited.model_copy(update={"negative_beyond": None})  # it would lie within the new radius
    return trained.settings_for(inherited, given | {"manifest": settings.manifest})


def _inherited_verdicts(
    run: Run | None, embedder: Embedder | None, embed_record: dict[str, Any]
) -> pd.DataFrame | None:
    """Return the verdicts of the run that is the model, or that made the given vectors."""
    if run and embedder:
        return of_run(run.verdicts(), run.splits(), embedder.inputs.files)
    if embed_record.get("verdicts"):
        return pd.DataFrame(embed_record["verdicts"], dtype=str)
    return None


def _verdicts(settings: MiningSettings, inherited: pd.DataFrame | None, data: Dataset) -> pd.DataFrame | None:
    """Return the verdicts of the user's file, and the run's on any other pairs."""
    if settings.verdicts == "none":
        return None
    tables = []
    if inherited is not None:
        tables.append(unordered(following_contents(inherited, data), two_views=data.references is not None))
    if settings.verdicts:
        tables.append(read_verdicts(Path(settings.verdicts), data))
    if not tables:
        return None
    return pd.concat(tables).drop_duplicates(PAIR, keep="last")[SETTLED]


def _run_splits(run: Run | None, embed_record: dict[str, Any]) -> RunSplits | None:
    """Return the splits of the run that is the model, or that made the given vectors."""
    if run:
        trained_on, held_out = trained.parted(run.splits())
        return RunSplits(str(run), trained_on, held_out)
    if "trained_on" in embed_record:
        trained_on = pd.DataFrame(embed_record["trained_on"])
        return RunSplits(embed_record["model"], trained_on, pd.DataFrame(embed_record.get("held_out")))
    return None


def _extended_to_copies(verdicts: dict[tuple[int, int], Relation], data: Dataset) -> dict[tuple[int, int], Relation]:
    """Return the verdicts, with a candidate that is barred for one row also barred for all with the same query.

    A trainer sees the queries' contents and not their rows, so it cannot tell such rows apart.
    """
    barred = {pair: verdict for pair, verdict in verdicts.items() if verdict != NEGATIVE}
    if not data.references:
        barred |= {(candidate, anchor): verdict for (anchor, candidate), verdict in barred.items()}
    contents = data.queries.content
    rows = np.flatnonzero(np.isin(contents, [contents[anchor] for anchor, _ in barred]) & data.queries.present)
    rows_by_content = pd.Series(rows).groupby(contents[rows]).agg(list)
    for_copies = {}
    for (anchor, candidate), verdict in barred.items():
        for copy in rows_by_content.get(contents[anchor], ()):
            for_copies[copy, candidate] = verdict
    return for_copies | verdicts
