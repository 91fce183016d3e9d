"""Runs that are stopped or fail, with real processes."""

import signal
import subprocess

import psutil
import pytest

from tests.samples import HARDNEG, assert_same_run, command, succeeds, tracked

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_driver_leaves_no_ray_and_resumes_on_other_workers(stop, pictures, tmp_path):
    run = ["train", pictures, "epochs=40", "optimizer.lr=3e-4", "--out"]
    with subprocess.Popen([*HARDNEG, *run, tmp_path / "run", "--workers", "2"], stdout=subprocess.PIPE) as driver:
        next(line for line in driver.stdout if line.startswith(b"epoch  2/"))
        children = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(stop)
        assert driver.wait(30) == (-stop if stop == signal.SIGKILL else 130)
    assert not [child for child in psutil.wait_procs(children, timeout=150)[1] if child.status() != "zombie"]

    assert "Resuming after epoch" in succeeds(*run, tmp_path / "run", "--workers", 0)
    succeeds(*run, tmp_path / "unbroken", "--workers", 0)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", tolerance=1e-3)
    client, found = tracked(tmp_path / "run")
    assert [point.step for point in client.get_metric_history(found.info.run_id, "train/loss")] == [*range(1, 41)]


@pytest.mark.parametrize(("fail", "status", "message"), [("later", 2, "holds NaN"), ("crash", 1, "a bug in the")])
def test_a_workers_error_reaches_the_user_and_frees_the_cluster(fail, status, message, pictures, cluster, tmp_path):
    encoder = f"encoder={{use: 'own_encoder:Flat', fail: {fail}}}"
    done = command("train", pictures, encoder, "--out", tmp_path, "--workers", 2, env=cluster, cwd=pictures.parent)
    assert done.returncode == status and message in done.stderr
    assert ("Traceback" in done.stderr) == (fail == "crash") and "busy" not in done.stdout
