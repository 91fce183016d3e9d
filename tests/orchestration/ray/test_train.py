"""The same loop on Ray. Each training run here starts Ray Train, which takes about half a minute."""

import os
import socket
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from hardneg.experiments.config.recipe import HardwareSettings
from hardneg.orchestration.ray.sizing import WorkerSpec, choose_workers
from tests.samples import HARDNEG, assert_same_run, command, refuses, tracked


def test_one_worker_on_the_users_cluster_matches_no_ray(pictures, finished, cluster, tmp_path):
    done = command("train", pictures, "--out", tmp_path, env=cluster)
    assert done.returncode == 0 and "on your Ray cluster: 1 worker with 2 CPUs" in done.stdout, done.stderr
    assert_same_run(tmp_path, finished, tolerance=1e-4)


def test_two_workers_on_a_private_cluster_match_no_ray_and_keep_to_themselves(pictures, finished, tmp_path):
    """Batches of 15 divide unevenly. Any web request would reach the proxy, which only counts callers."""
    (home := tmp_path / "home").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        kept = {k: v for k, v in os.environ.items() if not k.upper().startswith(("MLFLOW", "RAY", "PYTEST", "CI"))}
        environment = kept | {"HOME": str(home), "http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1"}
        arguments = [*HARDNEG, "train", pictures, "--out", "run", "--workers", "2"]
        with (tmp_path / "output").open("w") as output:
            process = subprocess.Popen(arguments, cwd=tmp_path, env=environment, stdout=output, stderr=output)
        children, listeners = set(), set()
        while process.poll() is None:
            with suppress(psutil.Error):
                children |= set(now := psutil.Process(process.pid).children(recursive=True))
                listeners |= {c.laddr.ip for p in now for c in p.net_connections() if c.status == "LISTEN"}
            time.sleep(1)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()

    lines = (tmp_path / "output").read_text().splitlines()
    assert process.returncode == 0 and len(lines) == 11 and lines[-1] == "MLflow: hardneg ui", lines
    assert_same_run(tmp_path / "run", finished, tolerance=1e-4)
    assert listeners and listeners <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not list(home.iterdir())
    assert not [p for p in psutil.wait_procs(children, timeout=15)[1] if p.status() != "zombie"]
    assert tracked(tmp_path / "run", f"sqlite:///{tmp_path}/mlflow.db")[1].info.status == "FINISHED"


def test_a_request_that_cannot_fit_is_refused_with_the_numbers(pictures, cluster, tmp_path):
    done = command("train", pictures, "--out", tmp_path / "run", "--workers", 3, env=cluster)
    assert done.returncode == 2 and not (tmp_path / "run").exists()
    assert "3 workers with 1 CPU each cannot fit: the cluster has 2 CPUs and 0 GPUs on 1 node" in done.stderr


@pytest.mark.parametrize(("address", "message"), [("127.0.0.1:9", "No Ray cluster"), ("http://a:1", "job submit")])
def test_an_address_that_cannot_work_is_refused(address, message, pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert message in refuses("train", pictures, "--out", tmp_path)


def test_workers_take_every_gpu_and_fit_the_smallest_node():
    nodes = [{"CPU": 4}, {"CPU": 64, "GPU": 4}, {"CPU": 12, "GPU": 2}]
    assert choose_workers(None, HardwareSettings(), 128, nodes, private=False) == WorkerSpec(6, cpus=6, gpus=1)
    assert choose_workers(None, HardwareSettings(gpus_per_worker=0.5), 128, nodes, private=False) == WorkerSpec(
        12, cpus=3, gpus=0.5
    )
    assert choose_workers(None, HardwareSettings(), 128, [{"CPU": 32}], private=True) == WorkerSpec(1, cpus=32, gpus=0)
    assert "room for 6" in choose_workers(7, HardwareSettings(), 128, nodes, private=False).shortfall(nodes)
