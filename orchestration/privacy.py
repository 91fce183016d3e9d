"""Settings that keep Ray and MLflow from calling out. Both read them on import, so this file imports neither."""

import os
import secrets
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def cluster_address() -> str | None:
    """The cluster to join. Ray sets `RAY_ADDRESS` inside a job too."""
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if address in ("", "local") else address


def silence_mlflow() -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")


def isolate_ray() -> None:
    """Prepare this process to start a Ray of its own: on loopback, behind a fresh token, with no statistics."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, this binds every listener to loopback
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_worker_niceness="0",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


@contextmanager
def scratch_home() -> Iterator[Path]:
    """A home for Ray's own processes. Without this file, its head asks the cloud metadata addresses where it is."""
    with TemporaryDirectory(prefix="hardneg-", ignore_cleanup_errors=True) as folder:
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
        yield Path(folder)


@contextmanager
def at_home(folder: Path) -> Iterator[dict[str, str]]:
    """Point `HOME` at `folder` for a while. Yields the variables that give workers the real one back."""
    real = {"HOME": str(Path.home())}
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # or `pip install --user` packages would vanish
    os.environ["HOME"] = str(folder)
    try:
        yield real
    finally:
        os.environ.update(real)
