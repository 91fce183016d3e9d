"""Inside `ray job submit`, the working folder is a cache that Ray deletes."""

import os
from pathlib import Path


def in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def is_temporary(path: Path | None) -> bool:
    """Whether what is written at `path` would vanish with the job."""
    return in_job() and path is not None and "runtime_resources" in path.resolve().parts
