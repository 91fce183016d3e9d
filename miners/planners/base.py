"""The base classes of planners, which decide which rows share a batch."""

from copy import copy
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.relations.rule import Relations
from hardneg.miners.search import IndexKind
from hardneg.miners.search.approximate import sampled_recall

EPOCH_LIMIT = 10_000  # `first_refresh` looks only at the epochs before this one


@dataclass(frozen=True)
class Epoch:
    """Everything that a plan depends on, apart from the neighbour lists.

    Attributes:
        number: Which epoch this is, counted from 1.
        batch_size: How many rows a batch holds, over all workers.
        relations: Among the N training rows, which a planner knows by their numbers, from 0 to N - 1.
        seed: The run's seed.
        of: How many epochs the run has, if that is known.

    Raises:
        InputError: If `relations` are between queries and a corpus, and not among a table's rows.
    """

    number: int
    batch_size: int
    relations: Relations
    seed: int = 0
    of: int | None = None

    def __post_init__(self) -> None:
        self.relations.refuse_unpaired("A planner")

    def rng(self) -> np.random.Generator:
        """Return a new generator that depends only on `seed` and `number`. Each call starts the same sequence."""
        return np.random.default_rng([self.seed, self.number])


class Planner:
    """Decides which rows share a batch. Subclass it to add a method.

    A planner that needs no embeddings defines only `plan`. One that mines with the model also defines `refreshes`
    and `search`. The other methods have defaults that suit most planners.

    The trainer, or a batch sampler, calls `check` once. Before each epoch it then takes these steps:

    1. It asks `refreshes` whether to mine anew. If not, it goes on at step 4 with the lists that it has.
    2. It embeds every row, and each worker calls `search` for its share of the rows.
    3. It joins the workers' lists, and passes them through `settle`. The result is the neighbour lists: an [N, K]
       array that holds up to K negatives for each of the N rows, with -1 in the empty places.
    4. It calls `plan` with the neighbour lists, or with None before the first refresh, and trains on the batches.

    A planner keeps no state, and takes its random numbers from `epoch.rng()`. The same inputs then give the same
    plan in every process and after a resume, and there is nothing to save. Write it as a frozen dataclass: its fields
    become the recipe's `planner.*` keys, and `planner.use=my_module:MyPlanner` selects it.

    It must never list a positive or an unknown pair as a negative. `similar_negatives` sees to that, and `pack` turns
    lists into batches.

    Attributes:
        memory: With None, each refresh embeds every row anew. With a number from 0 to below 1, a refresh uses a
            running mean of the embeddings that training computed anyway, in which the old mean has this weight.
        patience: If set, batches are random for the rest of the run once the model has overfitted for this many
            epochs in a row.

    This planner puts each row in a batch with its hardest negative, from the second epoch on:

    >>> from hardneg.miners import pack, similar_negatives
    >>> @dataclass(frozen=True)
    ... class Hardest(Planner):
    ...     start: int = 2
    ...
    ...     def refreshes(self, epoch):
    ...         return epoch >= self.start
    ...
    ...     def search(self, epoch, table, rows):
    ...         return similar_negatives(table.queries[rows], table.references, 1, epoch.relations, table.metric, rows)
    ...
    ...     def plan(self, epoch, neighbours=None):
    ...         return pack(epoch.relations, epoch.batch_size, epoch.rng(), neighbours)
    >>> points = np.array([[0.0], [10.0], [1.0], [11.0]])
    >>> epoch = Epoch(2, batch_size=2, relations=Relations(4, two_views=True))
    >>> lists = Hardest().search(epoch, Embeddings(points, points, "euclidean"), np.arange(4))
    >>> lists.tolist()
    [[2], [3], [0], [1]]
    >>> sorted(sorted(batch.tolist()) for batch in Hardest().plan(epoch, lists))
    [[0, 2], [1, 3]]
    """

    memory: float | None = None
    patience: int | None = None

    def plan(self, epoch: Epoch, neighbours: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the epoch's batches. Every planner must define this.

        Args:
            epoch: The epoch to plan.
            neighbours: The [N, K] lists from the latest refresh, or None if there has been none. Do not change them.

        Returns:
            An array of row numbers for each batch, in the order of training. With two views, each row brings its own
            positive. With one view, the batch must also hold positives of its rows, which `pack` adds.
            `HardBatches` needs exactly `epoch.batch_size` rows in each.
        """
        raise NotImplementedError(f"{type(self).__name__} must define plan().")

    def refreshes(self, epoch: int) -> bool:
        """Return whether to mine new lists before the epoch with this number, counted from 1. By default, never."""
        return False

    def search(self, epoch: Epoch, table: Embeddings, rows: np.ndarray) -> np.ndarray:
        """Return the mined negatives of some rows. A planner that ever refreshes must define this.

        Args:
            epoch: The first epoch that the lists will serve.
            table: The embeddings of all N rows, as tensors that may be on a GPU. Do not change them.
            rows: The rows to search for, which are one worker's share.

        Returns:
            [len(rows), K] row numbers as int32, with -1 at the end of a short list. K must be the same for every share.
        """
        raise NotImplementedError(f"{type(self).__name__} refreshes, so it must define search().")

    def settle(self, epoch: Epoch, table: Embeddings, lists: np.ndarray) -> np.ndarray:
        """Decide what needs all rows' lists at once, such as a cap on how often one row is a negative.

        Args:
            epoch: The first epoch that the lists will serve.
            table: The embeddings of all N rows. Do not change them.
            lists: What `search` returned, joined over all N rows.

        Returns:
            The [N, K] neighbour lists that `plan` gets until the next refresh. By default, `lists` as they are.
        """
        return lists

    def check(self, epoch: Epoch) -> None:
        """Raise `InputError` if this planner cannot serve the data. It gets the first epoch, before any training."""

    def stage(self, epoch: int) -> str:
        """Return a word for the logs that says how this epoch's batches are made.

        By default it is the class's name, or `random` before the first refresh.
        """
        if epoch < (self.first_refresh() or 0):
            return "random"
        return type(self).__name__.lower()

    def measure(self, epoch: Epoch, table: Embeddings, rows: np.ndarray, lists: np.ndarray) -> dict[str, float]:
        """Return named figures about a search, to be logged. By default, none.

        Args:
            epoch: As given to `search`.
            table: As given to `search`.
            rows: The first worker's share of the rows.
            lists: What `search` returned for them.
        """
        return {}

    def passes(self, relations: Relations) -> int:
        """Return how many times an epoch shows each row, from which a batch sampler works out its length."""
        return 1

    def in_use(self, epoch: int, neighbours: np.ndarray) -> np.ndarray:
        """Return the columns of the [N, K] `neighbours` that this epoch draws on, for reports. By default, all."""
        return neighbours

    def first_refresh(self) -> int | None:
        """Return the number of the first epoch that `refreshes`, or None if there is none."""
        return next(filter(self.refreshes, range(1, EPOCH_LIMIT)), None)


class RefreshingPlanner(Planner):
    """A planner that starts with random batches, and then mines at regular intervals.

    A subclass is a dataclass that declares the first two of these attributes as fields, and defines `search` and
    `plan`.

    Attributes:
        switch_epoch: The first epoch with mined batches.
        refresh_every: How many epochs the lists of one refresh serve.
        index: The index that `search` should use: `exact`, or faiss's `ivf` or `hnsw`.

    Raises:
        InputError: If `switch_epoch` or `refresh_every` is below 1, or the index is unknown.
    """

    switch_epoch: int
    refresh_every: int
    index: IndexKind = "exact"

    def __post_init__(self) -> None:
        refuse_below_one(self, "switch_epoch", "refresh_every")
        refuse_unknown("index", self.index, get_args(IndexKind))

    def stage(self, epoch: int) -> str:
        """Return `random` before `switch_epoch`, and the class's name from then on."""
        return "random" if epoch < self.switch_epoch else super().stage(epoch)

    def refreshes(self, epoch: int) -> bool:
        """Return True at `switch_epoch`, and every `refresh_every` epochs after it."""
        return epoch >= self.switch_epoch and (epoch - self.switch_epoch) % self.refresh_every == 0

    def measure(self, epoch: Epoch, table: Embeddings, rows: np.ndarray, lists: np.ndarray) -> dict[str, float]:
        """Return an approximate index's `recall` against exact search, on a sample of the rows.

        Args:
            epoch: As given to `search`.
            table: As given to `search`.
            rows: The rows that were searched for.
            lists: What `search` returned for them.
        """
        if self.index == "exact":
            return {}
        exact_planner = copy(self)
        object.__setattr__(exact_planner, "index", "exact")  # a frozen dataclass refuses plain assignment

        def approximate_and_exact(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return lists[sample], exact_planner.search(epoch, table, rows[sample])

        return {"recall": sampled_recall(len(rows), approximate_and_exact, epoch.rng())}

    def lists_for(self, epoch: Epoch, neighbours: np.ndarray | None) -> np.ndarray | None:
        """Return the lists that `plan` should use: None before `switch_epoch`, and `neighbours` from then on.

        Raises:
            InputError: If the epoch needs lists, and `neighbours` is None.
        """
        if epoch.number < self.switch_epoch:
            return None
        if neighbours is None:
            name = type(self).__name__
            raise InputError(f"From epoch {self.switch_epoch} on, {name} needs the lists that search() returns.")
        return neighbours


def refuse_below_one(planner: Planner, *names: str) -> None:
    """Raise `InputError` if any of the planner's settings with these names is below 1. None is allowed."""
    for name in names:
        value = getattr(planner, name)
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")


def check_k_and_pool(planner: Any) -> None:
    """Raise `InputError` if the planner's `k` or `pool` is below 1, or `k` exceeds `pool`. Either may be None."""
    refuse_below_one(planner, "k", "pool")
    if planner.k and planner.pool and planner.k > planner.pool:
        raise InputError(f"k ({planner.k}) cannot exceed pool ({planner.pool}), the list that it is drawn from.")
