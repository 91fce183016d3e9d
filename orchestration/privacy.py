"""Environment variables that keep Ray and MLflow from contacting other machines unasked.

Both libraries read these variables when they are imported, so this file imports neither.
"""

import os
import secrets
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

TOKEN_BYTES = 32


def cluster_address() -> str | None:
    """Return the address of the Ray cluster to join, or None if hardneg is to start a Ray of its own.

    The address is `RAY_ADDRESS`, which Ray also sets inside a submitted job.
    """
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if address in ("", "local") else address


def silence_mlflow() -> None:
    """Turn off MLflow's telemetry and, unless the user has named one, its remote catalogue of models."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")


def isolate_ray() -> None:
    """Prepare this process to start a Ray of its own: on loopback, behind a fresh token, without usage reports."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, this binds every listener to loopback
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(TOKEN_BYTES),
        RAY_worker_niceness="0",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


@contextmanager
def scratch_home() -> Iterator[Path]:
    """Yield a temporary home folder for Ray's own processes, and delete it afterwards.

    It holds an empty cluster configuration. Without that file, Ray's head process asks the cloud providers' metadata
    addresses where it is running.
    """
    with TemporaryDirectory(prefix="hardneg-", ignore_cleanup_errors=True) as folder:
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
        yield Path(folder)


@contextmanager
def at_home(folder: Path) -> Iterator[dict[str, str]]:
    """Point `HOME` at `folder` within the block, so that processes that are started there inherit it.

    Yields:
        The environment variables that give workers the real home folder back.
    """
    real_home = {"HOME": str(Path.home())}
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # or `pip install --user` packages would vanish
    os.environ["HOME"] = str(folder)
    try:
        yield real_home
    finally:
        os.environ.update(real_home)
