"""A lock on a folder in an object store, which has none of its own: a file that its holder keeps rewriting."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from threading import Event, Thread
from typing import Protocol
from uuid import uuid4

from hardneg.miners import InputError

FILE = ".lease"
BEAT, STALE = 2.0, 30.0  # seconds between rewrites, and without one after which the holder counts as dead


class Folder(Protocol):
    """What a lease needs of a `Storage`."""

    def names(self) -> list[str]: ...

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes) -> None: ...

    def delete(self, name: str) -> None: ...


@contextmanager
def leased(storage: Folder, busy: InputError) -> Iterator[None]:
    """No clocks are compared. A holder that was taken for dead stops itself once it sees its successor."""
    token, ending, lost = uuid4().hex.encode(), Event(), Event()

    def content() -> bytes | None:
        return storage.read(FILE) if FILE in storage.names() else None

    def beat() -> None:
        for number in count():
            if ending.wait(BEAT):
                return
            with suppress(InputError):  # the store may be back at the next beat
                if not (content() or token).startswith(token):
                    lost.set()
                    return os.kill(os.getpid(), signal.SIGTERM)
                storage.write(FILE, token + b" %d" % number)

    first, deadline = content(), time.monotonic() + STALE
    while first and time.monotonic() < deadline:
        time.sleep(BEAT / 2)
        if (now := content()) not in (first, None):
            raise busy
        first = now
    storage.write(FILE, token)
    time.sleep(BEAT / 2)  # of two that start together, the later write wins
    if content() != token:
        raise busy
    (heart := Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ending.set()
        heart.join()
        if lost.is_set():
            raise busy
        with suppress(InputError):
            storage.delete(FILE)
