"""A planner's batches for any DataLoader."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from hardneg.miners.distributed import WorkerGroup
from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.integrations.separation import OFFERS, separated
from hardneg.miners.planners.base import Epoch, Planner
from hardneg.miners.planners.graph import Graph
from hardneg.miners.planners.random_batches import Random
from hardneg.miners.refresh.memory import EmbeddingMemory
from hardneg.miners.refresh.overfitting import EpochScores
from hardneg.miners.refresh.refresher import Refresher
from hardneg.miners.refresh.stopwatch import Stopwatch
from hardneg.miners.refresh.store import LocalStore
from hardneg.miners.refresh.table import EmbeddingTable, ReplicatedTable
from hardneg.miners.relations.relation import NEGATIVE
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import Metric
from hardneg.miners.search.vectors import as_matrix

STATE_FORMAT = 2  # format 1 has neither `memory` nor `history`
PLACED = 2 / 3  # of the rows. Data of which fewer can be kept apart is refused
EMBED_BATCHES = 4  # `embed` gets this many batches' worth of rows at once, since it keeps no gradients


class HardBatches(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold hard negatives. Every epoch has `len(self)` full batches, on every rank.

    Args:
        relations: Among the dataset's rows.
        batch_size: On each rank. Under `torch.distributed`, each rank gets its slice of one global batch.
        embed: Takes a list of rows, and returns their [rows, D] embeddings or, with two views, the queries' and the
            references'. It is called without gradients whenever the planner is due a refresh, on each rank for its
            share of the rows. Without it, call `refresh` yourself.
        planner: By default, `Graph()`.
        metric: How the embeddings are compared.
        seed: With the epoch and the embeddings, it decides the batches.
        separate: With two views, whether rows that are not negatives of each other go to different batches. A loss
            that takes every other row for a negative needs that. hardneg's own objectives mask such pairs.
        epochs: The run's length, which only `Assignment` needs.
        sliced: False gives every rank whole batches, for trainers that deal them out themselves.

    Raises:
        InputError: If the rows cannot fill such batches, or the planner cannot serve them.

    >>> points = torch.randn(32, 4)
    >>> sampler = HardBatches(Relations(32, labels=torch.arange(32) // 4), 8, lambda rows: points[rows])
    >>> sampler.set_epoch(3)
    >>> len(sampler), [len(batch) for batch in sampler]
    (4, [8, 8, 8, 8])
    """

    drop_last = True

    def __init__(
        self,
        relations: Relations,
        batch_size: int,
        embed: Callable[[list[int]], Any] | None = None,
        planner: Planner | None = None,
        *,
        metric: Metric = "cosine",
        seed: int = 0,
        separate: bool = True,
        epochs: int | None = None,
        sliced: bool = True,
    ) -> None:
        if not isinstance(relations, Relations) or not isinstance(planner, Planner | None):
            raise InputError(
                "HardBatches takes a Relations and a planner, as in Relations(n, labels=labels) and DSS()."
            )
        refuse_unknown("metric", metric, get_args(Metric))
        if not relations.two_views and batch_size % 2:
            raise InputError(f"With one view a batch holds pairs, so batch_size must be even, not {batch_size}.")
        self.relations = relations
        self.batch_size = batch_size
        self.embed = embed
        self.metric = metric
        self.planner = planner or Graph()
        self.separate = separate and relations.two_views and self.planner.passes(relations) == 1
        self.epoch = 0
        self._counts_epochs = True
        self._workers = WorkerGroup.current()
        self._slices = self._workers if sliced else WorkerGroup(self._workers.device)
        self._first_epoch = Epoch(1, batch_size * self._slices.size, relations, seed, epochs)
        self.planner.check(self._first_epoch)
        self._length = self._count_batches()
        self._refresher = Refresher(self.planner, self._new_table(), self._workers)

    def __len__(self) -> int:
        """Return the number of batches in each epoch."""
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        """Yield this rank's rows of each batch of the current epoch."""
        epoch = self._current_epoch()
        plan = self._refresher.plan(epoch, self._embed_rows if self.embed else None, Stopwatch())
        misfits = sum(len(batch) != epoch.batch_size for batch in plan.batches)
        if misfits > max(1, len(plan.batches) / 2):
            raise InputError(
                f"HardBatches takes batches of exactly {epoch.batch_size} rows, "
                f"but {misfits} of the planner's {len(plan.batches)} have another size."
            )
        batches = self._usable(plan.batches)
        for attempt in count(1):  # rows that could not be placed are made up for by others
            if len(batches) >= self._length:
                break
            more = self._usable(Random().plan(replace(epoch, seed=epoch.seed + attempt)))
            if not more and attempt > OFFERS:
                raise self._too_few_rows()
            batches += more
        if self._counts_epochs:
            self.epoch += 1
        for batch in batches[: self._length]:
            yield batch[self._slices.share(len(batch))].tolist()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, counted from 0. If this is never called, each pass is the next epoch."""
        self.epoch = epoch
        self._counts_epochs = False

    def refresh(self, queries: Any, references: Any = None) -> None:
        """Mine anew. Under `torch.distributed`, every rank must call it.

        Args:
            queries: [N, D] the embeddings of every row.
            references: With two views, those of every row's reference.

        Raises:
            InputError: If the embeddings do not fit the relations, or hold NaN.
        """
        views = self._as_views(queries, references)
        table = Embeddings(views[0], views[-1], self.metric)
        table.check(self.relations)
        table.refuse_zeros()
        if self.planner.first_refresh():
            share = self._workers.share(len(self.relations))
            vectors = torch.stack([view[share] for view in views], dim=1)
            self._refresher.refresh(self._current_epoch(), vectors, Stopwatch())

    def observe(self, rows: Any, queries: Tensor, references: Tensor | None = None) -> None:
        """Pass on a step's own embeddings, so that a planner with a `memory` need not embed every row again.

        Call it in every step, on every rank, or not at all.

        Args:
            rows: The B rows that this rank was given.
            queries: [B, D] their embeddings.
            references: With two views, those of their references.
        """
        memory = self._memory()
        if memory is None:
            return
        parts = [torch.as_tensor(rows), *(view.float() for view in self._as_views(queries, references))]
        if self._workers.size > 1:
            total = len(parts[0]) * self._workers.size
            parts = [self._workers.gather(part.to(self._workers.device), total) for part in parts]
        memory.update(parts[0].cpu().numpy(), parts[1:])

    def report(self, validation: float, accuracy: float) -> None:
        """Pass on an epoch's scores, so that a planner with a `patience` ends its mining once the model overfits.

        Call it after every epoch, or not at all.

        Args:
            validation: The score on validation data, from 0 to 1, such as the mean reciprocal rank.
            accuracy: The share of the training batches' queries that the model got right.
        """
        self._refresher.history.append(EpochScores(float(validation), float(accuracy)))

    def state_dict(self) -> dict[str, Any]:
        """Return all that a resume needs, in types that `torch.load` takes with `weights_only`.

        If you call `observe` under `torch.distributed`, every rank must call this too.
        """
        refresher = self._refresher
        memory = refresher.memory.whole() if refresher.memory else None
        return {
            "format": STATE_FORMAT,
            "epoch": self.epoch,
            "refreshed": refresher.refreshed,
            "neighbours": None if refresher.neighbours is None else torch.tensor(refresher.neighbours),
            "memory": None if memory is None else torch.from_numpy(memory),
            "history": [list(scores) for scores in refresher.history],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned.

        Raises:
            InputError: If the state is of other data, or of a newer format.
        """
        neighbours = None if state["neighbours"] is None else state["neighbours"].cpu().numpy()
        if state["format"] > STATE_FORMAT or (neighbours is not None and len(neighbours) != len(self.relations)):
            raise InputError("This state is from other data, or from a newer hardneg.")
        self.epoch = state["epoch"]
        self._refresher.restore(neighbours, state["refreshed"])
        self._refresher.history = [EpochScores(*scores) for scores in state.get("history", ())]
        self._refresher.memory = None
        memory = None if state.get("memory") is None else self._memory()
        if memory:
            memory.restore(state["memory"].cpu().numpy())

    def clashes(self, rows: np.ndarray) -> np.ndarray:
        """Return a [B, B] mask of the pairs of `rows` that `separate` keeps apart. The diagonal is ignored."""
        return self.relations.among(rows) != NEGATIVE

    def _new_table(self) -> EmbeddingTable:
        store = LocalStore(len(self.relations), self.metric)
        if self._workers.size == 1:
            return EmbeddingTable(self.planner, self._first_epoch, store)
        return ReplicatedTable(self.planner, self._first_epoch, store, self._workers)

    def _memory(self) -> EmbeddingMemory | None:
        """The planner's memory. It is made on first use, since one that nothing updates would go stale."""
        if self._refresher.memory is None and self.planner.memory is not None:
            size = len(self.relations)
            self._refresher.memory = EmbeddingMemory(size, self.planner.memory, self.metric, self._workers)
        return self._refresher.memory

    def _current_epoch(self) -> Epoch:
        return replace(self._first_epoch, number=self.epoch + 1)

    def _count_batches(self) -> int:
        plan = Random().plan(self._first_epoch)
        usable = self._usable(plan)
        if not usable or len(usable) < PLACED * len(plan) - 1:
            raise self._too_few_rows()
        return len(usable) * self.planner.passes(self.relations)

    def _as_views(self, queries: Any, references: Any = None) -> list[Tensor]:
        if (references is not None) != self.relations.two_views:
            wanted = "the queries' and the references'" if self.relations.two_views else "one tensor of"
            raise InputError(f"These relations call for {wanted} embeddings.")
        views = [as_matrix(queries, "queries")]
        if references is not None:
            views.append(as_matrix(references, "references").to(views[0].device))
        if views[0].shape[1] != views[-1].shape[1]:
            raise InputError(f"Queries have {views[0].shape[1]} dimensions, but references have {views[-1].shape[1]}.")
        return views

    @torch.no_grad()
    def _embed_rows(self, rows: np.ndarray) -> Tensor:
        """The user's embeddings of these rows, as [rows, views, D]."""
        assert self.embed
        blocks = []
        step = EMBED_BATCHES * self.batch_size
        for start in range(0, len(rows), step):
            block = rows[start : start + step].tolist()
            given = self.embed(block)
            has_views = np.ndim(given[0][0]) > 0
            views = self._as_views(*map(_stacked, given if has_views else [given]))
            if any(len(view) != len(block) for view in views):
                raise InputError(f"embed must return a vector for each of the {len(block)} rows that it is given.")
            blocks.append(torch.stack(views, dim=1).float())
        vectors = torch.cat(blocks)
        if self.metric == "cosine":
            for row in rows[~vectors.any(dim=2).all(dim=1).cpu().numpy()][:1]:
                raise InputError(f"embed gave row {row} a vector of all zeros, which has no cosine.")
        return vectors

    def _usable(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        size = self._first_epoch.batch_size
        full = [batch for batch in batches if len(batch) == size]
        return list(separated(full, self.clashes, size)) if self.separate else full

    def _too_few_rows(self) -> InputError:
        message = f"Too few of the {len(self.relations)} rows go into batches of {self._first_epoch.batch_size}"
        if self.separate:
            message += " that are all negatives of each other. If your loss masks pairs, pass separate=False"
        return InputError(f"{message}.")


def _stacked(vectors: Any) -> Tensor:
    return vectors if torch.is_tensor(vectors) else torch.stack([torch.as_tensor(vector) for vector in vectors])
