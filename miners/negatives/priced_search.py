"""The best negatives by a score that its caller alters, which `nearest` cannot screen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from hardneg.miners.embeddings import Embeddings
from hardneg.miners.negatives.candidates import CandidateSet
from hardneg.miners.negatives.neighbours import NegativeSearch, Ranking, first_negatives
from hardneg.miners.search.vectors import BLOCK


@dataclass(frozen=True)
class PairScorer:
    """Float32 scores between rows of a table. Euclidean scores are negated distances."""

    queries: Tensor
    references: Tensor
    squares: Tensor | None  # of the references' norms, for distances

    @classmethod
    def of(cls, table: Embeddings) -> PairScorer:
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
        at = torch.as_tensor(columns % len(self.references), device=self.references.device)
        queries, references = self.queries[rows, None], embedding(at, self.references)
        return references.mul_(queries).sum(2) if self.squares is None else -references.sub_(queries).norm(dim=2)


def search_with_costs(
    scorer: PairScorer, costs: Tensor, rows: np.ndarray, k: int, candidate_set: CandidateSet
) -> tuple[np.ndarray, np.ndarray]:
    """The best negatives by product less each column's cost, which is a product too, and so can be screened."""
    references = torch.cat([scorer.references[candidate_set.rows], -costs[candidate_set.rows, None]], dim=1)
    queries = torch.cat([scorer.queries[rows], references.new_ones(len(rows), 1)], dim=1)
    found = NegativeSearch(candidate_set, references, "dot").search(rows, queries, k)[0]
    return candidate_set.rows_of(found.columns), found.scores


def best_negatives(
    score: Callable[[np.ndarray], Tensor], at: np.ndarray, k: int, candidate_set: CandidateSet, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The `k` best negatives of `rows[at]`, best first, and their scores; -1 and minus infinity fill a short list.

    `score` gives a block of `at` against all columns, with minus infinity where a pair is out of the running.
    """
    relations, anchors = candidate_set.relations, rows[at]
    theirs, ours = torch.from_numpy(relations.reference_groups[candidate_set.rows]), relations.skipped_groups(anchors)

    def rank(which: np.ndarray, depth: int) -> Ranking:
        # Small results that were kept between the large temporaries would fragment the heap.
        best, columns = torch.empty(len(which), depth), torch.empty(len(which), depth, dtype=torch.int64)
        step = max(16, 2 * BLOCK // len(candidate_set))
        for start in range(0, len(which), step):
            block = which[part := slice(start, start + step)]
            scores = score(at[block])
            if depth > 2 * k:  # a large label is in the way
                scores.masked_fill_((torch.from_numpy(ours[block, None]) == theirs).to(scores.device), -torch.inf)
            best[part], columns[part] = scores.topk(depth)
        return best.numpy(), columns.masked_fill_(best == -torch.inf, -1).numpy()

    def relate(which: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return candidate_set.between(anchors[which, None], columns)

    return first_negatives(rank, relate, relations.most_negatives(anchors, k), k, len(candidate_set))[:2]
