import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.training.optimizer import Optimizer
from hardneg.miners import NEGATIVE, InputError, Relations, batch_hard
from hardneg.miners.distributed import WorkerGroup
from hardneg.models import InfoNCE
from hardneg.models.encoders.images import TimmEncoder
from tests.pairs import random_relations


def plain_pairs(size):
    return Relations(size, two_views=True).among(range(size))


def test_infonce_is_symmetric_cross_entropy_with_smoothing():
    queries, references = torch.randn(2, 16, 8, generator=torch.manual_seed(0))
    logits = normalize(queries) @ normalize(references).T / 0.07
    expected = sum(cross_entropy(z, torch.arange(16), label_smoothing=0.1) for z in (logits, logits.T)) / 2
    objective = InfoNCE()
    loss = objective(queries, references, plain_pairs(16)).value
    loss.backward()
    torch.testing.assert_close(loss, expected)
    assert objective.log_scale.grad != 0


def test_the_lowest_loss_of_128_pairs():
    losses = [InfoNCE(t)(torch.eye(128), torch.eye(128), plain_pairs(128)).value for t in torch.linspace(0.1, 0.2, 50)]
    assert min(losses).item() == pytest.approx(0.804, abs=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_smoothing_covers_only_a_rows_own_pair_and_its_negatives(seed):
    block = torch.tensor(random_relations(seed, two_views=True).among(range(60)))
    queries, references = torch.randn(2, 60, 8, generator=torch.manual_seed(seed))
    logits, expected = normalize(queries) @ normalize(references).T / 0.07, 0
    for scores, relations in ((logits, block), (logits.T, block.T)):
        for row in range(60):
            rivals = torch.cat([scores[row, row, None], scores[row][relations[row] == NEGATIVE]])
            expected += cross_entropy(rivals, torch.tensor(0), label_smoothing=0.1) / 120
    torch.testing.assert_close(InfoNCE()(queries, references, block).value, expected)


def test_half_precision_embeddings_are_scored_in_float32():
    vectors = torch.randn(8, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = InfoNCE()(vectors, vectors, plain_pairs(8)).value
    assert mixed == InfoNCE()(vectors.float(), vectors.float(), plain_pairs(8)).value


def test_timm_models_get_their_own_normalisation_and_no_classifier():
    encoder, images = TimmEncoder("resnet10t", pretrained=False).eval(), torch.rand(2, 3, 32, 48)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    assert encoder(images).shape == (2, 512)
    torch.testing.assert_close(encoder(images), encoder.backbone((images - mean) / std))
    with pytest.raises(InputError, match="timm cannot load 'resnet19'"):
        TimmEncoder("resnet19")


def test_infonce_refuses_relations_of_one_view():
    with pytest.raises(InputError, match="two_views=True"):
        InfoNCE()(torch.eye(4), torch.eye(4), Relations(4).among(range(4)))


def test_a_row_without_a_label_is_nobodys_negative():
    points, labels = torch.tensor([[0.0], [1.0], [0.1], [5.0]]), torch.tensor([0, 0, torch.nan, 1])
    assert [part.tolist() for part in batch_hard(points, labels)] == [[0, 1], [1, 0], [3, 3]]


@pytest.mark.parametrize(("setting", "gain"), [("weights", 1.0), ("all", 0.5)])
def test_weight_decay_spares_the_temperature_norms_and_biases(setting, gain):
    recipe = Recipe.resolve({"optimizer": {"weight_decay": 0.5, "weight_decay_on": setting}})
    embedder = Embedder(recipe, WorkerGroup.single())
    model = embedder.model
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    Optimizer(embedder, recipe.optimizer).step(0 * sum(w.sum() for w in model.parameters()), 1.0, torch.tensor(True))
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight, before[name] * (0.5 if weight.ndim > 1 else gain))
