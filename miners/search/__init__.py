"""Top-k search: a screen finds candidates that provably hold the answer, then float64 ranks them."""

from hardneg.miners.search.approximate import Approximate, IndexKind, build_index
from hardneg.miners.search.exact import Index, SearchResult, nearest
from hardneg.miners.search.vectors import Metric

__all__ = ["Approximate", "Index", "IndexKind", "Metric", "SearchResult", "build_index", "nearest"]
