"""Where a command writes."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from hardneg.experiments.io.storage import Storage
from hardneg.miners import InputError
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.ray import jobs
from hardneg.orchestration.tracking.store import TrackingStore


def output_folder(out: str | None, name: str, store: TrackingStore) -> Storage:
    """`out`, or a fresh folder under runs/. Neither it nor the store may vanish with a job."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    fresh = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    storage = Storage(out or next(folder for folder in fresh if not folder.exists()))
    if jobs.is_temporary(storage.local):
        raise InputError(
            f"{out or 'The output'} would land in the job's temporary folder, and be lost. Give --out a path that "
            "every node shares, such as /mnt/shared/run, or a URI, such as s3://bucket/run."
        )
    store.refuse_if_temporary()
    return storage


@contextmanager
def resumable(storage: Storage) -> Iterator[None]:
    """If the work is stopped or crashes, say how to go on."""
    try:
        yield
    except (KeyboardInterrupt, WorkerError) as error:
        error.add_note(f"To resume, repeat the command with --out {shlex.quote(str(storage))}")
        raise
