"""Joins the user's Ray cluster, or starts a private one."""

import logging
import os
import random
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hardneg.experiments.io.storage import redacted
from hardneg.miners import InputError
from hardneg.orchestration import privacy
from hardneg.orchestration.ray import jobs

QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
SETTLING = 90  # seconds, the longest wait for Ray to call a node dead


@dataclass(frozen=True)
class Cluster:
    """`folder` is where the command began. `scratch` is on a private cluster's one machine, else None."""

    folder: Path
    scratch: Path | None

    def __str__(self) -> str:
        return f"{'a private' if self.private else 'your'} Ray cluster"

    @property
    def private(self) -> bool:
        return self.scratch is not None


@contextmanager
def connect() -> Iterator[Cluster]:
    """Call this before anything imports Ray. On leaving, all that was started through it stops."""
    address, folder = privacy.cluster_address(), Path.cwd()
    if address:
        _refuse_unreachable(address)
    else:
        privacy.isolate_ray()
    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # so that relative paths in a user's encoder work on the workers
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    on_terminate = signal.getsignal(signal.SIGTERM)
    import ray

    with ExitStack() as stack:
        home = None if address else stack.enter_context(privacy.scratch_home())
        if jobs.is_temporary(folder):
            os.chdir(folder.anchor)  # a second node on this machine would unpack the job's folder again, under our feet
        stack.callback(ray.shutdown)
        if home:
            with privacy.at_home(home) as real_home:
                ray.init("local", include_dashboard=False, runtime_env={"env_vars": real_home}, **QUIET)
        else:
            try:
                ray.init(address, **QUIET)
            except (ConnectionError, RuntimeError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put in its own, which skips our clean-up
        yield Cluster(folder, home)


def live_nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def free_resources() -> list[dict[str, float]]:
    """Return what each node has that no other job holds."""
    import ray

    return list(ray._private.state.available_resources_per_node().values())


def settled_nodes() -> list[dict[str, float]]:
    """The nodes that answer, once Ray has given up on the others. Until then it would place workers on them."""
    deadline = time.monotonic() + SETTLING
    while len(nodes := list(_answering())) < len(live_nodes()) and time.monotonic() < deadline:
        time.sleep(1)
    return [node["Resources"] for node in nodes]


def roomiest_node() -> str | None:
    """The id of the node with the most memory, or nearly, of those that answer. Jobs spread over equal nodes."""
    return next((node["NodeID"] for node in _answering()), None)


def _answering() -> Iterator[dict[str, Any]]:
    """Nodes, roomiest first. Ray itself takes up to a minute to call one dead, and places actors there meanwhile."""
    import ray

    for node in sorted(ray.nodes(), key=lambda node: -node["Resources"].get("memory", 0) * random.uniform(0.9, 1)):
        if node["Alive"]:
            try:
                socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), timeout=5).close()
            except OSError:
                continue
            yield node


def _refuse_unreachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {redacted(address)}, but training must run on a node of the cluster. Use "
            "'ray job submit -- hardneg train ...', or on a node set RAY_ADDRESS=auto."
        )
    host, colon, port = address.rpartition(":")
    try:
        if colon:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at RAY_ADDRESS={address}. Unset it to train on this machine."
        ) from error
