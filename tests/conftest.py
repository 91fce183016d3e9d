import os

import pytest

from hardneg.orchestration.privacy import silence_mlflow
from tests import clusters, samples

silence_mlflow()
os.environ["HF_HUB_OFFLINE"] = os.environ["TRITON_INTERPRET"] = "1"
for name in ("RAY_ADDRESS", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def tracking_uri(tmp_path_factory):
    """One store for all the tests, since creating one takes seconds."""
    os.environ["MLFLOW_TRACKING_URI"] = uri = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"
    return uri


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A recipe file for 120 pairs of small pictures. Tests must not change its folder."""
    return samples.picture_project(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def finished(pictures, tmp_path_factory):
    """A run of that recipe, without Ray."""
    out = tmp_path_factory.mktemp("runs") / "finished"
    samples.succeeds("train", pictures, "--out", out, "--workers", 0)
    return out


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return samples.text_model(tmp_path_factory.mktemp("text-model"))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The environment in which a command joins a one-node cluster of 2 CPUs."""
    with clusters.running(tmp_path_factory.mktemp("ray-home"), nodes=[2]) as environment:
        yield environment


@pytest.fixture(scope="session")
def swept(pictures, cluster, tmp_path_factory):
    """The folder and the output of a sweep in which some trials are impossible, crash, or learn nothing."""
    out = tmp_path_factory.mktemp("sweeps") / "swept"
    done = samples.command("sweep", "sweep.yaml", "--out", out, cwd=pictures.parent, env=cluster)
    assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    assert len(done.stdout.splitlines()) == 14, done.stdout  # none of them is Tune's
    return out, done.stdout
