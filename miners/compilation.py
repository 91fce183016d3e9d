"""Compiles loops with numba, but only once a process has enough work for that to pay."""

from collections.abc import Callable
from functools import cache
from typing import Any


class CompileThreshold:
    """Adds up a kernel's work in this process, so that a small job never waits for the compiler.

    Loading a cached kernel takes about half a second, and compiling it takes several. The compiled code and the plain
    code give the same answer.

    Args:
        worth: The amount of work that takes the plain code about as long as loading the kernel does. Each kernel
            counts work in a unit of its own.
    """

    def __init__(self, worth: float) -> None:
        self.worth = worth
        self.total_work = 0.0

    def pays(self, work: float) -> bool:
        """Add the `work` that is about to be done to the total, and return whether compiled code is now worth it."""
        self.total_work += work
        return self.total_work >= self.worth

    def choose(self, function: Callable[..., Any], work: float) -> Callable[..., Any]:
        """Add `work` to the total, and return `function` compiled if that now pays, or else as it is."""
        return _compile_once(function) if self.pays(work) else function


def compile_cached(function: Callable[..., Any], **options: Any) -> Any:
    """Return `function` under numba, with its `options`. The machine code is kept on disk, if that can be written."""
    from numba import njit

    try:
        return njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return njit(nogil=True, **options)(function)


_compile_once = cache(compile_cached)
