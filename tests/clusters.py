"""Ray clusters for tests: on loopback, with a home of their own, and never calling a metadata address."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests

SCRIPT = """
import json, sys
from ray.cluster_utils import Cluster
nodes, port = json.loads(sys.argv[1])
cluster = Cluster()
try:
    for at, cpus in enumerate(nodes):
        head = {"include_dashboard": bool(port), "dashboard_port": port or None} if at == 0 else {}
        cluster.add_node(num_cpus=cpus, object_store_memory=300_000_000, dashboard_agent_listen_port=0, **head)
    print("ADDRESS", cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serving(command, port=None, **options):
    """A server's address and process. MLflow's inherits the tests' setting against telemetry."""
    address = f"http://127.0.0.1:{(port := port or free_port())}"
    with subprocess.Popen([*command, "--port", str(port)], start_new_session=True, **options) as server:
        try:
            for _ in range(240):
                with suppress(requests.ConnectionError):
                    requests.get(f"{address}/health", timeout=10)
                    break
                time.sleep(0.5)
            yield address, psutil.Process(server.pid)
        finally:
            os.killpg(server.pid, signal.SIGTERM)


@contextmanager
def running(home, nodes, dashboard_port=0, without=()):
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {name: value for name, value in os.environ.items() if name not in without} | {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_worker_niceness": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-c", SCRIPT, json.dumps([nodes, dashboard_port])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=home, text=True, **pipes) as process:
        address = next(line.split()[1] for line in process.stdout if line.startswith("ADDRESS"))
        yield environment | {"RAY_ADDRESS": address}
