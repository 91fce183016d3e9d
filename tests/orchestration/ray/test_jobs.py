"""`ray job submit` from a user's own folder, on two nodes."""

import json
import os
import subprocess
import sys

import pytest

from tests import clusters
from tests.samples import assert_same_run, family, result_of, succeeds, tracked

pytestmark = pytest.mark.slow
OWN = "encoder.use=own_encoder:Flat", "encoder.dimensions=10"


@pytest.fixture(scope="module")
def submit(pictures, tmp_path_factory):
    port, home = clusters.free_port(), tmp_path_factory.mktemp("home")
    with clusters.running(home, [1, 1], port, without=["MLFLOW_TRACKING_URI"]) as environment:

        def submit(*arguments, command=("train", "recipe.yaml"), **variables):
            job = ["ray", "job", "submit", "--address", f"http://127.0.0.1:{port}", "--working-dir", "."]
            job += ["--runtime-env-json", json.dumps({"env_vars": variables})]
            job += ["--", "hardneg", *command, *map(str, arguments)]
            done = subprocess.run(
                job, cwd=pictures.parent, env=environment, capture_output=True, text=True, timeout=400
            )
            return done.returncode, done.stdout + done.stderr

        yield submit


def test_a_job_trains_the_users_encoder_on_both_nodes(submit, pictures, tracking_uri, tmp_path, monkeypatch):
    monkeypatch.chdir(pictures.parent)
    succeeds("train", pictures, *OWN, "--out", tmp_path / "alone", "--workers", 0)
    arguments = *OWN, "--out", (tmp_path / "job").as_uri(), "--workers", 2
    status, output = submit(*arguments, MLFLOW_TRACKING_URI=tracking_uri)
    assert status == 0 and "2 workers with 1 CPU each" in output, output
    assert_same_run(tmp_path / "job", tmp_path / "alone", tolerance=1e-4)
    client, run = tracked(tmp_path / "job")
    assert "runtime_resources" not in run.info.artifact_uri and client.list_artifacts(run.info.run_id)
    assert "already finished" in submit(*arguments, MLFLOW_TRACKING_URI=tracking_uri)[1]


def test_what_would_land_in_the_jobs_folder_is_refused(submit, tracking_uri, tmp_path):
    status, output = submit("--out", "run", MLFLOW_TRACKING_URI=tracking_uri)
    assert status != 0 and "Give --out a path that every node shares" in output
    status, output = submit("--out", tmp_path)
    assert status != 0 and '"MLFLOW_TRACKING_URI": "http://HOST:5000"' in output


def test_a_sweep_runs_as_a_job_with_a_real_server(submit, tmp_path):
    server = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    lean = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with clusters.serving(server, cwd=tmp_path, env=lean) as (address, _):
        arguments = "encoder.fail=''", "--out", tmp_path / "sweep"
        status, output = submit(*arguments, command=("sweep", "sweep.yaml"), MLFLOW_TRACKING_URI=address)
        assert status == 0 and "2 at a time" in output, output
        parent, children = family(tmp_path / "sweep", address)
        assert len(children) == 3 and parent.data.metrics["test/mrr"] == result_of(tmp_path / "sweep")["test"]["mrr"]
