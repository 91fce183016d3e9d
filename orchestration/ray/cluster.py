"""Joins the user's Ray cluster or starts a private one, and tells what its nodes have.

Ray is imported only inside the functions, since it reads its privacy settings on import.
"""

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

QUIET_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}  # of `ray.init`
DEAD_NODE_SECONDS = 90  # the longest wait for Ray to mark a node as dead
HEAD_TIMEOUT_SECONDS = 10  # for the cluster's address to take a connection
NODE_TIMEOUT_SECONDS = 5  # for a node to take one
NEARLY_AS_MUCH = 0.9  # a node with this share of another's memory may be chosen in its place

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cluster:
    """A Ray cluster that this process is connected to.

    Attributes:
        folder: The current folder when the command began.
        scratch: A temporary folder on a private cluster's one machine. None on the user's own cluster.
    """

    folder: Path
    scratch: Path | None

    def __str__(self) -> str:
        return "a private Ray cluster" if self.private else "your Ray cluster"

    @property
    def private(self) -> bool:
        """Whether this command started the cluster, for itself alone."""
        return self.scratch is not None


@contextmanager
def connect() -> Iterator[Cluster]:
    """Join the cluster at `RAY_ADDRESS` or, without one, start a private cluster on this machine.

    Call this before anything imports Ray. On leaving, all that was started through it stops.

    Raises:
        InputError: If the user's cluster cannot be reached or joined.
    """
    address = privacy.cluster_address()
    folder = Path.cwd()
    if address:
        _refuse_unreachable(address)
    else:
        privacy.isolate_ray()
    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # so that relative paths in a user's encoder work on the workers
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    on_terminate = signal.getsignal(signal.SIGTERM)
    import ray

    with ExitStack() as stack:
        scratch = None if address else stack.enter_context(privacy.scratch_home())
        if jobs.is_temporary(folder):
            # A second node on this machine would unpack the job's folder again, while this process stands in it.
            os.chdir(folder.anchor)
        stack.callback(ray.shutdown)
        if scratch:
            logger.info("Starting a private Ray cluster, since RAY_ADDRESS names none.")
            with privacy.at_home(scratch) as real_home:
                ray.init("local", include_dashboard=False, runtime_env={"env_vars": real_home}, **QUIET_OPTIONS)
        else:
            try:
                ray.init(address, **QUIET_OPTIONS)
            except (ConnectionError, RuntimeError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put in its own handler, which skips our clean-up
        yield Cluster(folder, scratch)


def live_nodes() -> list[dict[str, float]]:
    """Return the resources of each node that Ray takes to be alive, whether they are in use or not."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def free_resources() -> list[dict[str, float]]:
    """Return what each node has that no other job holds."""
    import ray

    return list(ray._private.state.available_resources_per_node().values())


def settled_nodes() -> list[dict[str, float]]:
    """Wait until Ray has marked the nodes that do not answer as dead, and return the resources of the others.

    Until then, Ray would still place workers on the dead ones. The wait ends after `DEAD_NODE_SECONDS` in any case.
    """
    deadline = time.monotonic() + DEAD_NODE_SECONDS
    nodes = list(_answering_nodes())
    while len(nodes) < len(live_nodes()) and time.monotonic() < deadline:
        time.sleep(1)
        nodes = list(_answering_nodes())
    return [node["Resources"] for node in nodes]


def roomiest_node() -> str | None:
    """Return the id of the node with the most memory, or nearly, among those that answer. None if none answers."""
    for node in _answering_nodes():
        return node["NodeID"]
    return None


def _answering_nodes() -> Iterator[dict[str, Any]]:
    """Yield Ray's record of each node that takes a connection, roughly in falling order of memory.

    Ray itself takes up to a minute to mark a node as dead, and places actors there meanwhile.
    """
    import ray

    for node in sorted(ray.nodes(), key=_jittered_memory, reverse=True):
        if node["Alive"] and _answers(node):
            yield node


def _jittered_memory(node: dict[str, Any]) -> float:
    """Return a node's memory less a random share, so that jobs spread over nodes that are about equal."""
    return node["Resources"].get("memory", 0) * random.uniform(NEARLY_AS_MUCH, 1)


def _answers(node: dict[str, Any]) -> bool:
    address = (node["NodeManagerAddress"], node["NodeManagerPort"])
    try:
        socket.create_connection(address, timeout=NODE_TIMEOUT_SECONDS).close()
    except OSError:
        return False
    return True


def _refuse_unreachable(address: str) -> None:
    """Raise an `InputError` for an address that cannot be joined. Ray itself would retry for minutes."""
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {redacted(address)}, but training must run on a node of the cluster. Use "
            "'ray job submit -- hardneg train ...', or on a node set RAY_ADDRESS=auto."
        )
    if ":" not in address:  # such as `auto`, which Ray looks up itself
        return
    host, _, port = address.rpartition(":")
    host = host.strip("[]")  # an IPv6 address stands in brackets
    try:
        socket.create_connection((host, int(port)), timeout=HEAD_TIMEOUT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at RAY_ADDRESS={address}. Unset it to train on this machine."
        ) from error
