"""Top-k search: a screen finds candidates that provably hold the answer, then float64 ranks them."""

from hardneg.miners.search.approximate import Approximate, Method, build_index
from hardneg.miners.search.exact import Found, Index, nearest
from hardneg.miners.search.vectors import Metric

__all__ = ["Approximate", "Found", "Index", "Method", "Metric", "build_index", "nearest"]
