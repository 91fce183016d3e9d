"""Exact top-k search: a screen finds candidates that provably hold the answer, then float64 ranks them."""

from hardneg.miners.search.exact import nearest
from hardneg.miners.search.vectors import Metric

__all__ = ["Metric", "nearest"]
