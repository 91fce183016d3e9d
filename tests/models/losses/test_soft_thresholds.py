"""Soft thresholds, the audio front end, and localization."""

import numpy as np
import pytest
import soundfile
import torch

from hardneg.experiments.data.audio_visual import AudioVisual
from hardneg.experiments.evaluation.localization import CENTRE, Localization, ciou, summary, truth
from hardneg.miners import Embeddings, InputError, Relations
from hardneg.models import SoftThresholds
from hardneg.models.encoders.audio_visual import AudioVisualEncoder
from hardneg.models.losses.soft_thresholds import soft_pool
from tests.experiments.evaluation.test_retrieval import dataset

SCORES = torch.tensor([[[0.9, 0.5, 0.1], [0.3, 0.2, 0]], [[0.1, 0.6, -0.2], [0.7, 0.45, 0.3]]])
BLOCK = torch.tensor(Relations(2, two_views=True).among(range(2)))


def test_the_tri_map_loss():
    positive, hard = soft_pool(SCORES, (SCORES - 0.65) / 0.03), soft_pool(SCORES, (0.4 - SCORES) / 0.03).diagonal()
    assert positive.flatten().tolist() == pytest.approx([0.8973, 0.2965, 0.6, 0.6996], abs=1e-4)
    assert hard.tolist() == pytest.approx([0.1133, 0.3212], abs=1e-4)
    assert SoftThresholds().of_scores(SCORES, BLOCK).value.item() == pytest.approx(0.1098, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"band": False}, {"hard_negative": False}])
def test_it_and_its_ablations_equal_the_plain_formula(settings):
    maps, sounds = torch.randn(5, 3, 4, 3).double().requires_grad_(), torch.randn(5, 3).double()
    scores = torch.cosine_similarity(maps.flatten(1, 2)[:, None], sounds[:, None], dim=-1)
    above = torch.sigmoid((scores - 0.65) / 0.03)
    below = torch.sigmoid(((0.4 if settings.get("band", True) else 0.65) - scores) / 0.03)
    logits = (above * scores).sum(2) / above.sum(2)
    if settings.get("hard_negative", True):
        logits = torch.column_stack([logits, ((below * scores).sum(2) / below.sum(2)).diagonal()])
    losses = [torch.nn.functional.cross_entropy(logits / 0.07, torch.arange(5))]
    losses.append(SoftThresholds(**settings)(maps, sounds, Relations(5, two_views=True).among(range(5))).value)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, maps) for loss in losses))


@pytest.mark.parametrize("kind", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cosine", [1.0, 0.1, -0.05, -1.0])
def test_it_is_finite_where_all_weights_underflow_and_a_sound_is_not_its_own_negative(kind, cosine):
    maps = torch.tensor([cosine, (1 - cosine**2) ** 0.5]).expand(2, 2, 2, 2).to(kind).requires_grad_()
    with torch.autocast("cpu", kind, enabled=kind != torch.float32):
        loss = SoftThresholds()(maps, torch.tensor([[1.0, 0]] * 2).to(kind), BLOCK).value
    assert loss.item() == pytest.approx(np.log(3), abs=1e-4) and torch.autograd.grad(loss, maps)[0].isfinite().all()


def test_thresholds_in_the_wrong_order_are_refused():
    with pytest.raises(InputError, match="cannot exceed"):
        SoftThresholds(positive=0.3, negative=0.5)


def test_the_towers_are_resnet_18s_with_a_last_stride_of_1():
    encoder = AudioVisualEncoder().eval()
    assert sum(parameter.numel() for parameter in encoder.frames.parameters()) == 11_176_512
    with torch.no_grad():
        assert encoder(torch.rand(1, 3, 224, 224)).shape == (1, 14, 14, 512)
        assert encoder.encode_references(torch.rand(1, 1, 65, 40)).shape == (1, 512)


def test_any_rate_and_any_channels_give_one_spectrogram(tmp_path):
    found = []
    for rate, channels in ((16_000, 1), (22_050, 2), (44_100, 1)):
        tone = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(rate) / rate)
        soundfile.write(tmp_path / "tone.wav", np.tile(tone[:, None], channels), rate, "FLOAT")
        found.append(AudioVisual().read(str(tmp_path / "tone.wav"), "reference"))
    assert all(power.shape == (257, 671) and (power.argmax(axis=0) == 32).all() for power in found)
    np.testing.assert_allclose(found[1][32], found[0][32], atol=1e-3)


def test_ciou_and_auc():
    left = -np.indices((224, 224))[1]
    assert ciou(left, truth([[0, 0, 0.5, 1]])) == 1 and ciou(left, truth([[-2.9e16, 0, 0.25, 1]])) == 0.5
    assert ciou(left, truth([[0, 0, 0.5, 1], [0, 0, 0.25, 1], [0.5, 0, 1, 1]], consensus=2)) == 0.6
    assert ciou(0 * left, truth([[0, 0, 1, 1]])) == ciou(left, truth([[0.3, 0, 0.2, 1]])) == 0
    assert {name: values.tolist() for name, values in summary(np.array([1, 0.5, 0])).items()} == {
        "auc": pytest.approx([1, 0.525, 0.025]),
        "ciou": [True, True, False],
    }


def test_heat_maps_are_scored_beside_the_centre_and_without_boxes_by_matching():
    maps = torch.eye(2)[torch.tensor([[[0, 1], [0, 1]], [[0, 0], [1, 1]]])]  # left and right; top and bottom
    table, columns = Embeddings(maps, torch.eye(2)), {"query": list("ab"), "reference": list("xy")}
    data = dataset(**columns, boxes=["[[0, 0, 0.5, 1]]", "[0, 0.5, 1, 1]"])
    metrics = Localization().score(data, "test", lambda _: table).mean()
    assert metrics == pytest.approx({"auc": 1, "ciou": 1, "centre_auc": 0.325, "centre_ciou": 0})
    assert ciou(CENTRE, truth([[0, 0, 0.5, 1]])) == pytest.approx(1 / 3, abs=0.01)
    assert Localization().score(dataset(**columns), "test", lambda _: table).mean() == {"match_rate": 0}  # all tie
    with pytest.raises(InputError, match="row '1': boxes must be"):
        Localization().check(dataset(**columns, boxes=["", "[[10, 10, 90, 90]]"]), "test")
