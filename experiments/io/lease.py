"""A lock on a folder in an object store, which has none of its own: a file that its holder keeps rewriting."""

import logging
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

logger = logging.getLogger(__name__)

FILE = ".lease"
BEAT = 2.0  # seconds between the holder's rewrites of the file
STALE = 30.0  # seconds without a rewrite, after which the holder counts as dead


class Folder(Protocol):
    """What a lease needs of a `Storage`."""

    def names(self) -> list[str]:
        """Return the names of the folder's files."""

    def read(self, name: str) -> bytes:
        """Return a file's bytes."""

    def write(self, name: str, data: bytes) -> None:
        """Write a file, whole or not at all."""

    def delete(self, name: str) -> None:
        """Delete a file."""


@contextmanager
def leased(storage: Folder, busy: InputError) -> Iterator[None]:
    """Hold the lease on a folder for the length of a `with` block.

    A holder counts as alive while its file keeps changing, so no two machines' clocks are compared. A holder that
    was taken for dead sends itself SIGTERM once it sees its successor's file.

    Args:
        storage: The folder.
        busy: The error for a folder that another command holds.

    Raises:
        InputError: `busy`, on entry if another command holds the lease, and on exit if one has taken it over.
    """
    token = uuid4().hex.encode()
    _acquire(storage, token, busy)
    ending = Event()
    lost = Event()
    heartbeat = Thread(target=_keep_rewriting, args=(storage, token, ending, lost), daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        ending.set()
        heartbeat.join()
        if lost.is_set():
            raise busy
        with suppress(InputError):
            storage.delete(FILE)


def _content(storage: Folder) -> bytes | None:
    return storage.read(FILE) if FILE in storage.names() else None


def _acquire(storage: Folder, token: bytes, busy: InputError) -> None:
    """Write `token` as the lease once any earlier one is gone or stale. Raises `busy` if its holder is alive."""
    earlier = _content(storage)
    deadline = time.monotonic() + STALE
    if earlier:
        logger.info("%s has a lease. Watching for up to %g s whether its holder is alive.", storage, STALE)
    while earlier and time.monotonic() < deadline:
        time.sleep(BEAT / 2)
        current = _content(storage)
        if current not in (earlier, None):
            raise busy
        earlier = current
    storage.write(FILE, token)
    time.sleep(BEAT / 2)  # of two that start together, the later write wins
    if _content(storage) != token:
        raise busy


def _keep_rewriting(storage: Folder, token: bytes, ending: Event, lost: Event) -> None:
    """Rewrite the lease until `ending` is set. If another command has taken it, set `lost` and stop this process."""
    for number in count():
        if ending.wait(BEAT):
            return
        with suppress(InputError):  # the store may be back at the next beat
            content = _content(storage)
            if content and not content.startswith(token):
                lost.set()
                os.kill(os.getpid(), signal.SIGTERM)
                return
            storage.write(FILE, token + b" %d" % number)
