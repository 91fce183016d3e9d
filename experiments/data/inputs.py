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
    """One seed that a whole batch shares, and one for each row here. Neither depends on the worker count."""

    batch: int
    rows: np.ndarray


class Preview(NamedTuple):
    """An item as a report shows it: text, or the bytes of a file and their media type."""

    content: str | bytes
    media_type: str = "text/plain"


class Inputs:
    """Reads, augments and batches one kind of item. Subclass it for a kind of your own."""

    modality: str | None = None
    files = True  # whether cells are paths. If so, `read` returns an array

    def fitted_to(self, encoder: type, settings: dict[str, Any]) -> Inputs:
        """These inputs as an `encoder` with these `settings` expects them."""
        return self

    def read(self, cell: str, side: Side) -> Any:
        """One item, from an absolute path or from the cell's own text."""
        raise NotImplementedError(f"{type(self).__name__} must define read().")

    def augment(self, queries: Any, references: Any, seeds: Seeds) -> tuple[Any, Any]:
        """Training's view of a batch's items. `references` is None with one view. Do not change them in place."""
        return queries, references

    def collate(self, items: Any, side: Side) -> Any:
        """The encoder's argument: a tensor, or lists, tuples and dicts of tensors and strings."""
        raise NotImplementedError(f"{type(self).__name__} must define collate().")

    def preview(self, item: Any, side: Side) -> Preview | None:
        """The item in a report. With None, its id stands alone."""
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
        return cell

    def collate(self, items: Sequence[str], side: Side) -> list[str]:
        prompt = self.query_prompt if side == "query" else self.reference_prompt
        batch = PromptedTexts((prompt or "") + text for text in items)
        batch.prompt = prompt
        return batch

    def preview(self, item: str, side: Side) -> Preview:
        return Preview(item)
