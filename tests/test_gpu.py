"""What only GPUs and GPU clusters do, as far as a CPU can show it."""

import json
from copy import deepcopy

import pytest
import timm
import torch
import torch.distributed as dist

from hardneg.experiments.config.recipe import HardwareSettings
from hardneg.experiments.inference import precision
from hardneg.experiments.training.batches import BatchLoss
from hardneg.experiments.training.optimizer import Optimizer
from hardneg.miners import Embeddings, InputError, Relations, Selection, mine
from hardneg.miners.distributed import WorkerGroup, is_lost_worker_error, with_shared_batch_norm
from hardneg.miners.negatives import neighbours
from hardneg.models import InfoNCE
from hardneg.orchestration.ray.sizing import choose_workers
from tests import samples
from tests.pretend_gpu import pretend_gpu
from tests.samples import mined, result_of, succeeds


def test_the_pretend_gpu_fails_as_a_real_one_does():
    with pretend_gpu() as gpu:
        here, there = torch.ones(2), torch.ones(2, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            here + there * 2
        with pytest.raises(TypeError, match="numpy"):
            there[:1].numpy()
        assert not gpu.waits and float(there.sum()) == 2 and gpu.waits and here.to(there).is_cuda


@pytest.mark.parametrize(
    "recipe", ["earth", "images", "text", "glyphs", "semi-hard", "lap", "minkloc3d", "lvs", "avsd", "sample4geo"]
)
def test_every_recipe_trains_resumes_and_evaluates_on_a_gpu(recipe, pictures, text_model, tmp_path):
    train = [
        "train",
        *samples.recipe_project(recipe, tmp_path, pictures, text_model),
        "--workers",
        0,
        "--out",
        tmp_path / "run",
    ]
    with pretend_gpu():
        assert "on cuda" in succeeds(*train)
        (tmp_path / "run/result.json").unlink()
        assert "Resuming" in succeeds(*train)
        scored = json.loads(succeeds("evaluate", tmp_path / "run", "--json"))
    assert scored["test"] == pytest.approx(result_of(tmp_path / "run")["test"])


@pytest.mark.parametrize("objective", ["infonce", "triplet", "pair"])
def test_a_step_does_not_wait_for_the_gpu(objective, pictures, tmp_path, monkeypatch):
    waits = []

    def counted(function):
        def run(*arguments, **options):
            before, result = len(gpu.waits), function(*arguments, **options)
            waits.append(gpu.waits[before:])
            return result

        return run

    monkeypatch.setattr(BatchLoss, "forward", counted(BatchLoss.forward))
    monkeypatch.setattr(Optimizer, "step", counted(Optimizer.step))
    with pretend_gpu() as gpu:
        succeeds("train", pictures, "epochs=1", f"objective.use={objective}", "--workers", 0, "--out", tmp_path)
    assert len(waits) == 10 and not any(waits)


@pytest.mark.parametrize("method", ["top", "semi-hard", "dss", "assignment"])
def test_embed_mine_and_audit_give_on_a_gpu_what_they_give_on_a_cpu(method, pictures, finished, tmp_path):
    manifest = pictures.parent / "pairs.csv"
    run = ["mine", manifest, "--model", finished, "--method", method, "--per-identity", 6, "--precision", "fp32"]
    expected = mined(tmp_path / "cpu/out.csv", *run)[0]
    with pretend_gpu() as gpu:
        table = mined(tmp_path / "gpu/out.csv", *run)[0]
        succeeds("audit", "draw", tmp_path / "gpu/out.csv", "--out", tmp_path / "audit", "--budget", 4)
        succeeds("embed", finished, manifest, "--out", tmp_path / "vectors")
    assert gpu.uploads and table.filter(like="_id").equals(expected.filter(like="_id"))
    assert json.loads((tmp_path / "vectors/embeddings.json").read_text())["precision"] == "bf16"


def test_an_old_gpu_trains_in_fp16(pictures, tmp_path):
    with pretend_gpu(bf16=False):
        succeeds("train", pictures, "epochs=1", "--workers", 0, "--out", tmp_path / "run")
        record = mined(tmp_path / "out.csv", "mine", pictures.parent / "pairs.csv", "--model", tmp_path / "run")[1]
    assert record["order"]["precision"] == precision.shared_by(["bf16", "fp16", "bf16"]) == "fp16"


def test_the_library_searches_where_the_vectors_are_and_keeps_its_index_under_a_cap(monkeypatch):
    built, build = [], neighbours.build_index
    monkeypatch.setattr(neighbours, "build_index", lambda *given: built.append(given[3:]) or build(*given))
    points = torch.randn(60, 4, generator=torch.manual_seed(0)) + 3
    with pretend_gpu():
        table = Embeddings(points.cuda(), points.cuda(), "dot")
        mine(table, Relations(60, two_views=True), Selection(2, per_identity=4), "ivf")
        with pytest.raises(InputError, match="two_views=True"):
            InfoNCE().cuda()(table.queries, table.references, Relations(60).among(range(60)))
    assert len(built) > 1 and set(built) == {("ivf", torch.device("cuda", 0))}


@pytest.mark.parametrize(
    "name", ["efficientnet_b0", "mobilenetv3_small_050", "regnetx_002", "densenet121", "resnet10t"]
)
def test_shared_batch_norm_leaves_the_network_as_it_was(name):
    network, images = timm.create_model(name).eval(), torch.rand(2, 3, 32, 32)
    shared = with_shared_batch_norm(deepcopy(network))
    assert torch.equal(shared(images), network(images)) and list(shared.state_dict()) == list(network.state_dict())
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in shared.modules())


@pytest.mark.parametrize(("share", "workers"), [(0.3, 9), (0.4, 6), (0.5, 6), (0.75, 3), (0.1, 30), (1, 3)])
def test_no_worker_straddles_two_gpus(share, workers):
    assert (
        choose_workers(None, HardwareSettings(gpus_per_worker=share), 128, [{"CPU": 64, "GPU": 3}], True).count
        == workers
    )


def test_a_default_group_on_gpus_is_known_as_one(tmp_path, monkeypatch):
    dist.init_process_group(init_method=(tmp_path / "meeting").as_uri(), rank=0, world_size=1, backend="gloo")
    try:
        with pretend_gpu():
            assert WorkerGroup.current().device.type == "cpu"
            monkeypatch.setattr(dist, "get_backend", lambda: "undefined")
            monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
            assert WorkerGroup.current().device.type == "cuda"
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("message", "retried"),
    [
        ("NCCL error: remote process exited or there was a network error. ncclRemoteError", True),
        ("Watchdog caught collective operation timeout", True),
        ("NCCL error: invalid usage. ncclInvalidUsage: Duplicate GPU detected", False),
        ("NCCL error: unhandled cuda error. ncclUnhandledCudaError: out of memory", False),
    ],
)
def test_only_a_lost_peer_is_retried(message, retried):
    assert is_lost_worker_error(dist.DistBackendError(message)) == retried
