"""Top-k search that is as exact as float64 brute force, and much faster.

A search has three steps:

1. **Screen.** A *screen* scores every pair of a query and a reference quickly, in low precision, with a known bound on
   its error. For each query it keeps a few *candidates*, and drops all other references.
2. **Rescore.** The candidates are scored in float64.
3. **Prove.** A query is *proven* if the error bound shows that no dropped reference can reach its k-th best
   candidate. An unproven query goes on to a more precise screen. The last screen works in float64, and never fails.

The files of this package share these terms:

- *Score*: the cosine, the dot product, or the negated Euclidean distance. Higher is better.
- *Tie*: two float64 scores that agree to about 12 digits. The reference with the lower index comes first.
- *Level*: what a screen computes in place of a score. It is one dot product plus a bias, whatever the metric, and it
  ranks a query's references as the score does. `centring.py` has the formula.
- *Bar*: a level that none of a query's dropped references exceeds. The proof compares the k-th best candidate with it.
- *Ceiling*: the highest score that a query may return. References above it are counted, and left out.
- *Group*: an integer for each query and reference, such as an identity. A query never finds a reference of its group.
- *Tile*: a block of pairs, some queries by some references, that a screen scores at once.

Start reading at `exact.py`, which checks the inputs and chooses among the screens. `approximate.py` uses faiss in
place of a screen, and proves nothing.
"""

from hardneg.miners.search.approximate import Approximate, IndexKind, build_index
from hardneg.miners.search.exact import Index, SearchResult, nearest
from hardneg.miners.search.vectors import Metric

__all__ = ["Approximate", "Index", "IndexKind", "Metric", "SearchResult", "build_index", "nearest"]
