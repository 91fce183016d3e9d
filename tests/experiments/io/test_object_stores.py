"""Runs in an S3 bucket."""

import sys

import pytest
import requests

from hardneg.experiments.io import lease
from hardneg.experiments.io.storage import Storage
from hardneg.miners import InputError
from tests import clusters
from tests.samples import SECRET, assert_no_secret, assert_same_run, command, succeeds, tracked
from tests.stopping import stopped_after

ALONE = ("--workers", 0)


@pytest.fixture(scope="module")
def bucket():
    """Makes URIs in a local S3 server. With a region and keys in the URI, the client asks no one else for them."""
    with (
        pytest.MonkeyPatch.context() as patch,
        clusters.serving([sys.executable, "-m", "moto.server", "--host", "127.0.0.1"]) as (address, _),
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        requests.put(f"{address}/bucket", timeout=10).raise_for_status()
        options = f"endpoint_override={address.removeprefix('http://')}&scheme=http&region=us-east-1"
        yield lambda name: f"s3://key:{SECRET}@bucket/{name}?{options}"


def downloaded(storage, folder):
    for name in [*storage.names(), *(f"checkpoints/{name}" for name in storage.names("checkpoints"))]:
        if "." in name[1:]:
            Storage(folder).write(name, storage.read(name))
    return folder


@pytest.mark.slow
def test_a_run_on_s3_resumes_on_ray_and_keeps_its_keys_to_itself(bucket, pictures, finished, cluster, tmp_path):
    output = stopped_after(2, *(run := ("train", pictures, "--out", bucket("run"))), *ALONE)
    done = command(*run, "--workers", 2, env=cluster | {"AWS_EC2_METADATA_DISABLED": "true"})
    assert "Resuming after epoch 2" in done.stdout and done.returncode == 0, done.stderr
    assert_same_run(copy := downloaded(Storage(bucket("run")), tmp_path / "copy"), finished, 1e-4)
    output += succeeds("mine", pictures.parent / "pairs.csv", "--model", bucket("run"), "--out", tmp_path / "out.csv")
    assert_no_secret(tmp_path, output, done.stdout, done.stderr, str(tracked(copy)[1]))


@pytest.mark.slow
def test_a_folder_on_s3_has_one_writer_and_outlives_a_dead_one(bucket, monkeypatch):
    monkeypatch.setattr(lease, "BEAT", 0.2)
    monkeypatch.setattr(lease, "STALE", 3)
    with (storage := Storage(bucket("locked"))).locked(), pytest.raises(InputError, match="Another command"):
        Storage(bucket("locked")).locked().__enter__()
    assert storage.names() == []
    storage.write(lease.FILE, b"of a command that died")
    with storage.locked():
        assert storage.read(lease.FILE) != b"of a command that died"
