"""MinkLoc3D's network against a masked dense one, its augmentation, and its metric."""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv3d, conv_transpose3d, max_pool3d

from hardneg.experiments.data.clouds import Clouds
from hardneg.experiments.data.inputs import Seeds
from hardneg.experiments.evaluation.places import PlaceRecognition
from hardneg.miners import Embeddings
from hardneg.models.encoders.clouds import MinkLoc3D
from tests.experiments.evaluation.test_retrieval import dataset


def dense_network(net, clouds):
    """The same weights on a full grid. Empty cells are masked after each layer, and left out of BN and GeM."""
    mask = torch.zeros(len(clouds), 1, 16, 16, 16, dtype=torch.float64)
    for at, cloud in enumerate(clouds):
        mask[at, 0][tuple((cloud / net.voxel).floor().long().T + 8)] = 1

    def kernel(layer):
        side = round(len(layer.weight) ** (1 / 3))
        return layer.weight.unflatten(0, (side,) * 3).permute(4, 3, 0, 1, 2)

    def normalised(layer, grid, mask, stride=1):
        weight = kernel(layer.convolution)
        grid = conv3d(grid, weight, stride=stride, padding=(weight.shape[-1] - 1) // 2).movedim(1, -1)
        cells = mask[:, 0].nonzero(as_tuple=True)
        return torch.zeros_like(grid).index_put(cells, layer.norm(grid[cells])).movedim(-1, 1)

    grid, levels = normalised(net.stem, mask, mask).relu(), []
    for stage in net.stages:
        mask = max_pool3d(mask, 2)
        grid = normalised(stage.down, grid, mask, stride=2).relu()
        shortcut = grid if isinstance(stage.shortcut, torch.nn.Identity) else normalised(stage.shortcut, grid, mask)
        grid = (normalised(stage.second, normalised(stage.first, grid, mask).relu(), mask) + shortcut).relu()
        levels.append((grid, mask))
    (middle, mask), top = levels[1], conv3d(grid, kernel(net.top))
    grid = conv_transpose3d(top, kernel(net.up).transpose(0, 1), stride=2) + conv3d(middle, kernel(net.lateral))
    return ((grid.clamp(min=1e-6) ** net.power * mask).sum((2, 3, 4)) / mask.sum((2, 3, 4))) ** (1 / net.power)


def test_the_sparse_network_and_its_gradients_equal_a_masked_dense_one():
    torch.manual_seed(0)
    net = MinkLoc3D(voxel=0.125, dimensions=12).double()
    clouds = [torch.rand(count, 3).double() * 2 - 1 for count in (900, 25, 3)]
    outputs = [net(clouds), dense_network(net, clouds)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), list(net.parameters())) for out in outputs))


def test_it_has_the_papers_parameters_and_runs_in_half_precision():
    net, clouds = MinkLoc3D(), [torch.rand(300, 3) / 5] * 2
    assert sum(parameter.numel() for parameter in net.parameters()) == 1_055_713
    with torch.autocast("cpu", torch.bfloat16):
        half = net(clouds)
    torch.testing.assert_close(half, net(clouds), rtol=0.2, atol=0.1)


def test_clouds_are_disturbed_one_by_one_and_turned_together():
    cloud = np.random.default_rng(0).uniform(0.4, 0.8, (1000, 3)).astype(np.float32)
    signs, sizes = set(), []
    for batch in range(20):
        clouds = Clouds().augment([cloud] * 6, None, Seeds(batch, np.arange(6) + 6 * batch))[0]
        (sign,) = {tuple(np.sign(points.mean(axis=0))) for points in clouds}
        assert min(np.linalg.norm(points, axis=1).min() for points in clouds) > 0.5  # none was moved to the origin
        assert len({points.tobytes() for points in clouds}) == 6
        signs.add(sign)
        sizes += map(len, clouds)
    assert signs == {(1, 1, 1), (-1, 1, 1), (1, -1, 1)} and 500 < min(sizes) < 850 < np.median(sizes) < 1000


def test_cloud_files(tmp_path):
    points = np.random.default_rng(0).random((7, 3))
    points.tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", np.array([{}], object))
    np.testing.assert_allclose(Clouds().read(str(tmp_path / "a.bin"), "query"), points, rtol=1e-6)
    np.random.default_rng(0).uniform(-1, 1, (100, 3)).astype(np.float32).tofile(tmp_path / "c.bin")
    with pytest.raises(ValueError, match="float32"):
        Clouds().read(str(tmp_path / "c.bin"), "query")
    with pytest.raises(ValueError, match="allow_pickle"):
        Clouds().read(str(tmp_path / "b.npy"), "query")


@pytest.mark.parametrize("seed", range(3))
def test_average_recall_follows_the_benchmarks_protocol(seed):
    rng = np.random.default_rng(seed)
    run, site = np.repeat(list("abcde"), [250, 350, 7, 30, 3]), np.repeat(["one", "two"], [607, 33])
    x, role = rng.uniform(0, 3000, 640), rng.choice(["both", "gallery"], 640)
    vectors = x[:, None] + rng.normal(0, 60, (640, 2))
    recalls = []
    for asking, searched in ("ab", "ba", "ac", "ca", "bc", "cb", "de", "ed"):
        database, ranks = np.flatnonzero(run == searched), []
        for query in np.flatnonzero((run == asking) & (role == "both")):
            order = database[np.argsort(np.linalg.norm(vectors[database] - vectors[query], axis=1))]
            ranks += list(np.flatnonzero(abs(x[order] - x[query]) <= 25)[:1] + 1)
        if ranks:
            recalls.append([np.mean(np.array(ranks) <= n) for n in (1, {"a": 2, "b": 4}.get(searched, 1))])
    data = dataset(query=range(640), easting=x, northing=0 * x, run=run, site=site, role=role)
    metrics = PlaceRecognition().score(data, "test", lambda _: Embeddings(vectors, vectors, "euclidean")).mean()
    assert [metrics["recall_at_1"], metrics["recall_at_1_percent"]] == pytest.approx(np.mean(recalls, axis=0))
