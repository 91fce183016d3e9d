"""When compiled code is worth its start-up."""

from collections.abc import Callable
from functools import cache
from typing import Any


class CompileThreshold:
    """Counts a kernel's work in this process, so that a small job never waits for the compiler.

    Loading a cached kernel takes about half a second, and compiling it takes several. `worth` is the work
    that takes about as long as the loading on the plain path. Both paths give the same answer.
    """

    def __init__(self, worth: float) -> None:
        self.worth, self.done = worth, 0.0

    def pays(self, work: float) -> bool:
        self.done += work
        return self.done >= self.worth

    def choose(self, function: Callable[..., Any], work: float) -> Callable[..., Any]:
        """`function` as it is, or compiled."""
        return _compiled(function) if self.pays(work) else function


def compile_cached(function: Callable[..., Any], **options: Any) -> Any:
    """Return `function` under numba, with its `options`. The machine code is kept on disk, if that can be written."""
    from numba import njit

    try:
        return njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return njit(nogil=True, **options)(function)


_compiled = cache(compile_cached)
