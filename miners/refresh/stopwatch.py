"""Measures where an epoch's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

PHASES = ("training", "embedding", "search", "packing", "validation")


class Stopwatch:
    """Adds up the time of each of the `PHASES`.

    Attributes:
        seconds: The time so far, by phase.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Count the time of the `with` block towards this phase."""
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start
