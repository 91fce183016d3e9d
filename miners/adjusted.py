"""The best negatives by a score that its caller alters, which `nearest` cannot screen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hardneg.miners.planners import Embeddings
from hardneg.miners.relations import NEGATIVE, Relations

PAIRS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Scorer:
    """Float32 scores between rows of a table. Euclidean scores are negated distances."""

    queries: Tensor
    references: Tensor
    squares: Tensor | None  # of the references' norms, for distances

    @classmethod
    def of(cls, table: Embeddings) -> "Scorer":
        sides = table.queries, table.references
        queries, references = (s.detach() if isinstance(s, Tensor) else torch.tensor(np.asarray(s)) for s in sides)
        queries, references = queries.to(references.device).float(), references.float()
        if table.metric == "cosine":
            return cls(normalize(queries), normalize(references), None)
        if table.metric == "dot":
            return cls(queries, references, None)
        centre = references.median(dim=0).values
        return cls(queries - centre, references - centre, (references - centre).square().sum(1))

    def block(self, rows: np.ndarray) -> Tensor:
        """These rows' queries against every reference."""
        queries = self.queries[rows]
        if self.squares is None:
            return queries @ self.references.T
        squares = torch.addmm(self.squares, queries, self.references.T, alpha=-2)
        return squares.add_(queries.square().sum(1, keepdim=True)).clamp_(min=0).sqrt_().neg_()

    def pairs(self, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """Each row's query against its own list of references."""
        queries, references = self.queries[rows, None], self.references[columns]
        return (references * queries).sum(2) if self.squares is None else -(references - queries).norm(dim=2)


def best_negatives(
    score: Callable[[np.ndarray], Tensor], rows: np.ndarray, k: int, relations: Relations
) -> tuple[np.ndarray, np.ndarray]:
    """The `k` best negatives of each row, best first, and their scores; -1 and minus infinity fill a short list.

    `score` gives a block of rows against all columns, with minus infinity where a pair is out of the running.
    """
    size = len(relations)
    lists, values = np.full((len(rows), k), -1, np.int32), np.full((len(rows), k), -np.inf, np.float32)
    step = max(16, PAIRS_AT_ONCE // size)
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        scores = score(block)
        top, columns = (part.cpu().numpy() for part in scores.topk(min(k + 16, size)))
        negative = relations.between(block[:, None], columns) == NEGATIVE
        if len(short := np.flatnonzero((negative.sum(1) < k) & (top[:, -1] > -np.inf))):
            barred = torch.as_tensor(relations.between(block[short, None], np.arange(size)) != NEGATIVE)
            again = scores[short].masked_fill_(barred.to(scores.device), -torch.inf).topk(top.shape[1])
            top[short], columns[short], negative[short] = again[0].cpu().numpy(), again[1].cpu().numpy(), True
        keep = negative & (top > -np.inf)
        place = keep.cumsum(axis=1) - 1
        at = np.nonzero(keep & (place < k))
        lists[start + at[0], place[at]], values[start + at[0], place[at]] = columns[at], top[at]
    return lists, values
