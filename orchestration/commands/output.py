"""Chooses the folder that a command writes, and tells the user how to resume in it."""

import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hardneg.experiments.io.storage import Storage
from hardneg.miners import InputError
from hardneg.orchestration.errors import WorkerError
from hardneg.orchestration.ray import jobs
from hardneg.orchestration.tracking.store import TrackingStore

logger = logging.getLogger(__name__)


def output_folder(out: str | None, name: str, store: TrackingStore) -> Storage:
    """Return the folder that a run or a study goes into. It is not created.

    Args:
        out: The path or URI that the user gave. With None, a new folder under runs/.
        name: Begins the name of a new folder. The date and the time follow it.
        store: Where MLflow keeps its records.

    Raises:
        InputError: If the folder or MLflow's records would be deleted at the end of a Ray job.
    """
    storage = Storage(out or _unused_folder(name))
    if jobs.is_temporary(storage.local):
        raise InputError(
            f"{out or 'The output'} would land in the job's temporary folder, and be lost. Give --out a path that "
            "every node shares, such as /mnt/shared/run, or a URI, such as s3://bucket/run."
        )
    store.refuse_if_temporary()
    logger.info("The output goes to %s, and is tracked in MLflow at %s.", storage, store)
    return storage


def _unused_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = Path("runs", stem)
    number = 1
    while folder.exists():
        number += 1
        folder = Path("runs", f"{stem}-{number}")
    return folder


@contextmanager
def resume_hint(storage: Storage) -> Iterator[None]:
    """If the work inside is interrupted or a worker crashes, add a note to the error on how to resume in `storage`."""
    try:
        yield
    except (KeyboardInterrupt, WorkerError) as error:
        error.add_note(f"To resume, repeat the command with --out {shlex.quote(str(storage))}")
        raise
