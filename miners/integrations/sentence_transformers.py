"""Hard batches for sentence-transformers' trainer. This file does not import that package."""

import base64
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor
from torch.utils.data import BatchSampler, SequentialSampler

from hardneg.miners.errors import InputError
from hardneg.miners.integrations.batch_sampler import HardBatches
from hardneg.miners.planners.base import Planner
from hardneg.miners.relations.labels import normalise_text
from hardneg.miners.relations.relation import NEGATIVE, POSITIVE
from hardneg.miners.relations.rule import Relations

Columns = dict[str, list[str]]  # a data set's texts: the anchors, the positives, and any negatives


@dataclass
class SentenceBatches:
    """Pass it as `batch_sampler` in the training arguments of a `SentenceTransformerTrainer`.

    The first two text columns are the anchors and the positives, and any further ones are negatives. No anchor meets
    one of its positives, or a copy of itself, in another row of its batch. The mined lists are saved in the trainer's
    checkpoints, so a resume within an epoch goes on with the same batches.

    Args:
        model: The `SentenceTransformer` that is being trained.
        eval_dataset: The evaluation set, or a dict of them, which then gets plain batches.
        planner: By default, `Graph()`.
        prompts: For the anchors and for the positives. By default, those that the trainer trains with.
    """

    model: Any = field(repr=False)
    eval_dataset: Any = field(default=None, repr=False)
    planner: Planner | None = None
    prompts: tuple[str | None, str | None] = (None, None)

    def __call__(self, dataset: Any, batch_size: int, drop_last: bool, seed: int = 0, **options: Any) -> Any:
        """Return the batch sampler for one data set. The trainer calls this.

        Raises:
            InputError: If the data set does not begin with two columns of text, or cannot fill batches.
        """
        label_columns = options.get("valid_label_columns") or ()
        columns = _columns(dataset, label_columns)
        held_out = self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]
        if any(_columns(other, label_columns) == columns for other in held_out if other):
            return BatchSampler(SequentialSampler(dataset), batch_size, drop_last)
        if len(columns) < 2:
            raise InputError(f"The training set must begin with two columns of text, but has {dataset.column_names}.")
        name = dataset[0].get("dataset_name")
        return TextBatches(self, columns, name, _calling_trainer(self), batch_size, seed)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the model and the data, since the trainer saves its arguments in each checkpoint."""
        return vars(self) | {"model": None, "eval_dataset": None}


class TextBatches(HardBatches):
    """The `HardBatches` of one data set of texts.

    Args:
        settings: The model, the planner and the prompts.
        columns: The data set's texts.
        name: The data set's name, if the trainer has several.
        trainer: The trainer, or None if there is none.
        batch_size: The rows in a batch.
        seed: Of the batches.
    """

    def __init__(
        self, settings: SentenceBatches, columns: Columns, name: str | None, trainer: Any, batch_size: int, seed: int
    ) -> None:
        self._settings = settings
        self._columns = columns
        self._name = name
        self._trainer = trainer
        anchors, *documents = ([normalise_text(text or "") for text in texts] for texts in columns.values())
        size = len(anchors)
        # Reference c·N + i is the text of row i in the c-th column after the anchors.
        self._with_negatives = Relations.from_judgements(
            (size, size * len(documents)),
            {(row, row): POSITIVE for row in range(size)},
            query_content=anchors,
            reference_content=[text for texts in documents for text in texts],
        )
        digest = hashlib.sha256("\0".join([str(name), *anchors, *documents[0]]).encode(errors="replace"))
        self._state_key = f"hardneg-{digest.hexdigest()[:16]}"
        relations = Relations(size, two_views=True, query_content=anchors, reference_content=documents[0])
        similarity = settings.model.similarity_fn_name
        metric: Any = similarity if similarity in ("dot", "euclidean") else "cosine"
        super().__init__(relations, batch_size, self._encode, settings.planner, metric=metric, seed=seed, sliced=False)

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the epoch's batches, and keep the lists behind them in the trainer's state, which it saves."""
        saved = self._trainer.state.stateful_callbacks if self._trainer else {}
        if self._state_key in saved:
            self._load(saved[self._state_key])
        for number, batch in enumerate(super().__iter__()):
            if number == 0:
                saved[self._state_key] = self._dump()
            yield batch

    def clashes(self, rows: np.ndarray) -> np.ndarray:
        """Return a [B, B] mask of the rows whose anchor has a match among the other row's texts."""
        size, references = self._with_negatives.shape
        blocks = (self._with_negatives.among(rows, start + rows) for start in range(0, references, size))
        return np.any([block != NEGATIVE for block in blocks], axis=0)

    def _encode(self, rows: list[int]) -> list[Tensor]:
        """Embeds anchors and positives with the prompts and the routes that training gives them."""
        model = self._settings.model
        was_training = model.training
        views = []
        for (column, texts), given in zip(self._columns.items(), self._settings.prompts, strict=False):
            prompt = self._trainers_setting("prompts", column) if given is None else given
            task = self._trainers_setting("router_mapping", column)
            options = {"task": task} if task else {}
            chosen = [texts[row] for row in rows]
            # The empty prompt keeps out the model's default one, which the trainer does not use.
            views.append(
                model.encode(chosen, prompt=prompt or "", convert_to_tensor=True, show_progress_bar=False, **options)
            )
        model.train(was_training)
        return views

    def _trainers_setting(self, name: str, column: str) -> str | None:
        """A setting that the trainer may have for all texts, by data set, by column, or by both."""
        value = getattr(self._trainer.data_collator, name, None) if self._trainer else None
        if isinstance(value, Mapping) and self._name in value:
            value = value[self._name]
        if isinstance(value, Mapping):
            value = value.get(column)
        return value if isinstance(value, str) else None

    def _dump(self) -> dict[str, Any]:
        """The sampler's state as JSON."""
        state = self.state_dict()
        if state["neighbours"] is not None:
            data = safetensors.torch.save({"neighbours": state["neighbours"].contiguous()})
            state["neighbours"] = base64.b64encode(data).decode()
        return state

    def _load(self, saved: dict[str, Any]) -> None:
        neighbours = saved["neighbours"]
        if neighbours is not None:
            neighbours = safetensors.torch.load(base64.b64decode(neighbours))["neighbours"]
        self.load_state_dict(saved | {"epoch": self.epoch, "neighbours": neighbours})


def _columns(dataset: Any, label_columns: Any) -> Columns:
    """The leading columns of text."""
    columns = {}
    for name in dataset.column_names:
        if name in (*label_columns, "dataset_name"):
            continue
        if not isinstance(dataset[0][name], str):
            break
        columns[name] = list(dataset[name])
    return columns


def _calling_trainer(batch_sampler: SentenceBatches) -> Any:
    """The trainer that is asking for a sampler. It passes nothing of itself, so it is found among the callers."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if getattr(getattr(caller, "args", None), "batch_sampler", None) is batch_sampler:
            return caller
        frame = frame.f_back
    return None
