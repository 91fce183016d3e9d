"""Detects `ray job submit`, under which the working folder is a cache that Ray deletes."""

import os
from pathlib import Path

JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray sets it for a job's command
CACHE_FOLDER = "runtime_resources"  # into which Ray unpacks a job's working folder


def in_job() -> bool:
    """Return whether this process was started by `ray job submit`."""
    return JOB_VARIABLE in os.environ


def is_temporary(path: Path | None) -> bool:
    """Return whether what is written at `path` would be deleted with the job. None stands for a place on no disk."""
    return in_job() and path is not None and CACHE_FOLDER in path.resolve().parts
