"""An order's rows, relations and vectors, loaded and checked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments import trained
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.verdicts import by_row, read_verdicts
from hardneg.experiments.data.views import Progress
from hardneg.experiments.mining import vectors
from hardneg.experiments.mining.order import Order
from hardneg.experiments.mining.run_splits import RunSplits
from hardneg.experiments.mining.source import Source
from hardneg.experiments.recipe import Data
from hardneg.experiments.runs import Run
from hardneg.miners import NEGATIVE, Embeddings, InputError, Relation, Relations

CACHE = "hardneg-cache"  # beside the output


@dataclass(frozen=True)
class Problem:
    """`order` has its blanks filled in. `hashes` tell whether the inputs are still the same."""

    order: Order
    source: Source
    relations: Relations
    table: Embeddings
    verdicts: pd.DataFrame | None
    hashes: dict[str, str]

    @classmethod
    def load(
        cls,
        order: Order,
        folder: Path,
        progress: Progress,
        spread: vectors.Spread = vectors.in_process,
        verdicts: pd.DataFrame | None = None,
        check: Callable[[Source], None] = lambda _: None,
    ) -> Problem:
        """Settled `verdicts` stand in for the order's file. `check` may refuse the rows before they are embedded."""
        made = vectors.provenance(order.queries) if order.queries else {}
        model = trained.load_model(order.model, order.query_prompt, order.document_prompt) if order.model else None
        run = trained.run_at(order.model) if order.model else None
        own = run.recipe().data if run else Data(**made.get("data", {}))
        given: dict[str, Any] = {
            name: getattr(order, name) for name in ("holdout", "positive_within", "negative_beyond")
        }
        settings = own.model_copy(
            update={k: v for k, v in given.items() if v is not None} | {"manifest": order.manifest}
        )
        source = Source.load(order, settings, model.inputs if model else None, progress, _run_splits(run, made))
        data = source.data
        if data.manifest.places is None and (order.positive_within or order.negative_beyond):
            raise InputError(f"A radius is given, but {order.manifest} has no positions.")
        if data.manifest.places is None:  # a run's radii then mean nothing
            settings = settings.model_copy(update={"positive_within": 0, "negative_beyond": None})
        if order.verdicts and verdicts is None:
            verdicts = read_verdicts(Path(order.verdicts), data.manifest, data.references is not None)
        rules = {name: getattr(settings, name) for name in ("positive_within", "negative_beyond")}
        relations = data.relations(
            verdicts=None if verdicts is None else _over_copies(by_row(verdicts, data.manifest), data), **rules
        )
        check(source)

        hashes = {"data": data.digest(source.inputs)}
        if model:
            views = vectors.embedded(source, model, folder / CACHE, spread, progress)
            hashes["model"] = vectors.fingerprint(model)
        else:
            views = vectors.given(source, [f for f in (order.queries, order.references) if f], order.corpus_vectors)
            hashes["vectors"] = views[0].digest(data, source.anchors) + views[-1].digest(data, source.candidates)
        metric = order.metric or (model.objective.metric if model else made.get("metric", "cosine"))
        order = replace(order, metric=metric, **{name: getattr(settings, name) for name in given})
        return cls(order, source, relations, Embeddings(views[0], views[-1], metric), verdicts, hashes)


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
