"""A planner's batches for any DataLoader."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.graph import Graph
from hardneg.miners.peers import Peers
from hardneg.miners.planners import Embeddings, Epoch, Planner, Random
from hardneg.miners.relations import NEGATIVE, Relations
from hardneg.miners.search import Metric

Embed = Callable[[list[int]], Any]

TRIES = 64  # batches' worth of rows that are offered to one batch, before it is given up
PLACED = 2 / 3  # of the rows. Data of which fewer can be kept apart is refused


class HardBatches(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold hard negatives. Every epoch has `len(self)` full batches, on every rank.

    Args:
        relations: among the dataset's rows.
        batch_size: on each rank. Under `torch.distributed`, each rank gets its slice of one global batch.
        embed: gives the embeddings of some rows: one tensor or, with two views, the queries' and the references'.
            It is called without gradients whenever the planner is due a refresh, on each rank for its share of
            the rows. Without it, call `refresh` yourself.
        planner: by default, `Graph()`.
        separate: with two views, whether rows that are not negatives of each other go to different batches. A loss
            that takes every other row for a negative needs that. hardneg's own objectives mask such pairs.
        epochs: the run's length, which only `Assignment` needs.
        sliced: False gives every rank whole batches, for trainers that deal them out themselves.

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
        embed: Embed | None = None,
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
        self.relations, self.batch_size, self.embed, self.metric = relations, batch_size, embed, metric
        self.planner, self.peers = planner or Graph(), Peers.current()
        self.slicer = self.peers if sliced else Peers(self.peers.device)
        self.separate = separate and relations.two_views and self.planner.passes(relations) == 1
        if not relations.two_views and batch_size % 2:
            raise InputError(f"With one view a batch holds pairs, so batch_size must be even, not {batch_size}.")
        self._first = Epoch(1, batch_size * self.slicer.count, relations, seed, epochs)
        self.planner.check(self._first)
        usable = self._usable(plan := Random().plan(self._first))
        if not usable or len(usable) < PLACED * len(plan) - 1:
            raise self._unfilled()
        self._length = len(usable) * self.planner.passes(relations)
        self.epoch, self._counting = 0, True
        self._neighbours: np.ndarray | None = None
        self._refreshed = 0  # the number of the first epoch that the neighbours served

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        due = any(map(self.planner.refreshes, range(self._refreshed + 1, self.epoch + 2)))
        if due and self.embed:
            self.refresh(*self._embedded(self.embed))
        elif due and self._neighbours is None:
            raise InputError(f"From epoch {self.epoch} on the planner needs embeddings: pass embed, or call refresh().")
        epoch = replace(self._first, number=self.epoch + 1)
        batches = self._usable(self.planner.plan(epoch, self._neighbours))
        for extra in count(1):  # rows that could not be placed are made up for by others
            if len(batches) >= self._length:
                break
            if not (more := self._usable(Random().plan(replace(epoch, seed=epoch.seed + extra)))) and extra > TRIES:
                raise self._unfilled()
            batches += more
        self.epoch += self._counting
        for batch in batches[: self._length]:
            yield batch[self.slicer.share(len(batch))].tolist()

    def set_epoch(self, epoch: int) -> None:
        """Epochs count from 0. If this is never called, each pass is the next epoch."""
        self.epoch, self._counting = epoch, False

    def refresh(self, queries: Any, references: Any = None) -> None:
        """Mine anew from every row's embeddings. Under `torch.distributed`, every rank must call it."""
        if (references is not None) != self.relations.two_views:
            wanted = "the queries' and the references'" if self.relations.two_views else "one tensor of"
            raise InputError(f"These relations call for {wanted} embeddings.")
        table = Embeddings(queries, queries if references is None else references, self.metric)
        table.check(self.relations)
        table.refuse_zeros()
        epoch = replace(self._first, number=self.epoch + 1)
        if self.planner.first_refresh():
            lists = self.planner.search(epoch, table, self._share())
            lists = self.peers.gather(torch.tensor(lists, device=self.peers.device), len(queries)).cpu().numpy()
            self._neighbours = self.peers.leaders(
                self.planner.settle(epoch, table, lists) if self.peers.leads else None
            )
        self._refreshed = epoch.number

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the neighbour lists, in types that `torch.load` takes with `weights_only`."""
        neighbours = None if self._neighbours is None else torch.tensor(self._neighbours)
        return {"format": 1, "epoch": self.epoch, "refreshed": self._refreshed, "neighbours": neighbours}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        neighbours = None if state["neighbours"] is None else state["neighbours"].cpu().numpy()
        if state["format"] != 1 or (neighbours is not None and len(neighbours) != len(self.relations)):
            raise InputError("This state is from other data, or from a newer hardneg.")
        self.epoch, self._refreshed, self._neighbours = state["epoch"], state["refreshed"], neighbours

    def _share(self) -> np.ndarray:
        return np.arange(len(self.relations))[self.peers.share(len(self.relations))]

    @torch.no_grad()
    def _embedded(self, embed: Embed) -> list[Tensor]:
        rows, step = self._share().tolist(), 4 * self.batch_size
        parts = [embed(rows[start : start + step]) for start in range(0, len(rows), step)]
        views = zip(*(part if np.ndim(part[0][0]) else [part] for part in parts), strict=True)
        shares = [torch.cat([_stacked(piece) for piece in view]).float() for view in views]
        if self.peers.count == 1:
            return shares
        return [self.peers.gather(share.to(self.peers.device), len(self.relations)) for share in shares]

    def _usable(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        size = self._first.batch_size
        batches = [batch for batch in batches if len(batch) == size]
        return list(_separated(batches, self.relations, size)) if self.separate else batches

    def _unfilled(self) -> InputError:
        hint = " that are all negatives of each other. If your loss masks pairs, pass separate=False" * self.separate
        return InputError(
            f"Too few of the {len(self.relations)} rows go into batches of {self._first.batch_size}{hint}."
        )


def _stacked(vectors: Any) -> Tensor:
    return vectors if torch.is_tensor(vectors) else torch.stack([torch.as_tensor(vector) for vector in vectors])


def _separated(batches: list[np.ndarray], relations: Relations, size: int) -> Iterator[np.ndarray]:
    """Rows that clash leave their batch. Those that left earlier ones take their places, and then the last batches."""
    spare, unfilled = deque[int](), 0
    while batches and unfilled < 3:
        kept, offer = np.empty(0, np.int64), batches.pop(0)
        for _ in range(TRIES):
            rows = np.concatenate([kept, offer])
            clashes = relations.among(rows) != NEGATIVE
            clashes, keep = np.tril(clashes | clashes.T, -1), np.ones(len(rows), bool)
            for at in np.flatnonzero(clashes.any(axis=1)):
                keep[at] = not (clashes[at] & keep).any()
            keep &= keep.cumsum() <= size
            kept = rows[keep]
            spare.extend(rows[~keep])
            if len(kept) == size:
                break
            if batches and (len(spare) < size or not keep[-len(offer) :].any()):
                spare.extendleft(batches.pop())
            if not spare:
                break
            offer = np.array([spare.popleft() for _ in range(min(size, len(spare)))])
        unfilled = 0 if len(kept) == size else unfilled + 1
        if not unfilled:
            yield kept
