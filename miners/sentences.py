"""Hard batches for sentence-transformers' trainer. This file does not import that package."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, SequentialSampler

from hardneg.miners.codes import fold
from hardneg.miners.errors import InputError
from hardneg.miners.planners import Planner
from hardneg.miners.relations import Relations
from hardneg.miners.sampler import HardBatches


@dataclass
class SentenceBatches:
    """Pass it as `batch_sampler` in the training arguments. The first two text columns are anchors and positives.

    Rows that share an anchor or a positive never share a batch.

    Args:
        model: the `SentenceTransformer` that is being trained.
        eval_dataset: the evaluation set, or a dict of them, which then gets plain batches.
        planner: by default, `Graph()`.
        prompts: for the anchors and for the positives, if the trainer has any.
    """

    model: Any = field(repr=False)
    eval_dataset: Any = field(default=None, repr=False)
    planner: Planner | None = None
    prompts: tuple[str | None, str | None] = (None, None)

    def __call__(self, dataset: Any, batch_size: int, drop_last: bool, seed: int = 0, **options: Any) -> Any:
        texts = partial(_texts, labels=options.get("valid_label_columns") or ())
        columns = texts(dataset)
        held_out = self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]
        if columns in map(texts, filter(None, held_out)):
            return BatchSampler(SequentialSampler(dataset), batch_size, drop_last)
        if len(columns) < 2 or not all(isinstance(column[0], str) for column in columns):
            raise InputError(f"The training set must begin with two columns of text, but has {dataset.column_names}.")
        queries, references = ([fold(text) for text in column] for column in columns)
        relations = Relations(len(dataset), two_views=True, query_content=queries, reference_content=references)
        metric: Any = {"dot": "dot", "euclidean": "euclidean"}.get(self.model.similarity_fn_name, "cosine")
        embed = partial(self._embed, columns)
        return HardBatches(relations, batch_size, embed, self.planner, metric=metric, seed=seed, sliced=False)

    def __getstate__(self) -> dict[str, Any]:
        """The trainer saves its arguments in each checkpoint, where the model and the data do not belong."""
        return vars(self) | {"model": None, "eval_dataset": None}

    def _embed(self, columns: list[list[str]], rows: list[int]) -> list[Any]:
        training = self.model.training
        views = [
            encode([column[row] for row in rows], prompt=prompt, convert_to_tensor=True, show_progress_bar=False)
            for encode, column, prompt in zip(
                (self.model.encode_query, self.model.encode_document), columns, self.prompts, strict=True
            )
        ]
        self.model.train(training)
        return views


def _texts(dataset: Any, labels: Any) -> list[list[str]]:
    return [list(dataset[name]) for name in [n for n in dataset.column_names if n not in (*labels, "dataset_name")][:2]]
