"""How a manifest's cells become what an encoder takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from hardneg.models.encoders.text import PromptedTexts

Side = Literal["query", "reference"]
SIDES: tuple[Side, Side] = ("query", "reference")


@dataclass(frozen=True)
class Seeds:
    """The random seeds for augmenting one batch. They do not depend on the number of workers.

    Attributes:
        batch: A seed that the whole batch shares, on every worker.
        rows: [B] a seed for each row of this worker's part of the batch.
    """

    batch: int
    rows: np.ndarray


class Preview(NamedTuple):
    """An item as a report shows it: text, or the bytes of a file and their media type."""

    content: str | bytes
    media_type: str = "text/plain"


class Inputs:
    """Reads, augments and batches one kind of item. Subclass it for a kind of your own.

    A subclass must define `read` and `collate`. Their `side` says whether the items are queries or references.

    Attributes:
        modality: The kind of item, such as `text`, by which an encoder that takes another kind is refused.
        files: Whether the manifest's cells are paths. If so, `read` returns an array.
    """

    modality: str | None = None
    files = True

    def fitted_to(self, encoder: type, settings: dict[str, Any]) -> Inputs:
        """Return these inputs as the class `encoder`, built with `settings`, expects them. By default, unchanged."""
        return self

    def read(self, cell: str, side: Side) -> Any:
        """Return the item for one `cell`, which is an absolute path if `files` is True, and otherwise its own text."""
        raise NotImplementedError(f"{type(self).__name__} must define read().")

    def augment(self, queries: Any, references: Any, seeds: Seeds) -> tuple[Any, Any]:
        """Return a training batch's queries and references, augmented. By default, unchanged.

        Args:
            queries: The B items that `read` returned. Do not change them in place, since they may be kept in memory.
            references: The same for the references, or None with one view.
            seeds: The source of all random choices, so that a run can be repeated.
        """
        return queries, references

    def collate(self, items: Any, side: Side) -> Any:
        """Return `items` as the encoder's argument: a tensor, or lists, tuples and dicts of tensors and strings."""
        raise NotImplementedError(f"{type(self).__name__} must define collate().")

    def preview(self, item: Any, side: Side) -> Preview | None:
        """Return `item` as a report shows it, or None to show only its id."""
        return None


@dataclass(frozen=True)
class Texts(Inputs):
    """Cells that are text.

    Args:
        query_prompt: Goes before each query, as `query: ` does for E5. By default, the model's own.
        reference_prompt: The same, for references.
    """

    query_prompt: str | None = None
    reference_prompt: str | None = None

    modality = "text"
    files = False

    def read(self, cell: str, side: Side) -> str:
        """Return the cell itself."""
        return cell

    def collate(self, items: Sequence[str], side: Side) -> list[str]:
        """Return the texts, each after the prompt of its `side` if one is set."""
        prompt = self.query_prompt if side == "query" else self.reference_prompt
        batch = PromptedTexts((prompt or "") + text for text in items)
        batch.prompt = prompt
        return batch

    def preview(self, item: str, side: Side) -> Preview:
        """Return the text itself, without a prompt."""
        return Preview(item)
