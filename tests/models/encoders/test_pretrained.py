"""Pretrained models give the vectors that their own libraries give."""

import io
import json
import shutil
import struct
import zlib

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.data.pixels import open_rgb
from hardneg.models.encoders.text import TextEncoder
from tests.samples import WORDS, mined, refuses, succeeds

QUERIES = ["w1 w2", "W3", " ".join(WORDS * 10)]
DOCUMENTS = ["w4", "w5 W6 w7", " ".join(reversed(WORDS * 9))]
PROMPTS = {"query": "w8 w9 ", "document": "w10 "}
PUBLISHED = {
    "prompts": lambda: {"prompts": PROMPTS},
    "prompts left out of the pooling": lambda: {"prompts": PROMPTS, "pooling": {"include_prompt": False}},
    "a short limit": lambda: {"length": 8},
    "a long limit": lambda: {"length": 384},
    "mixed pooling": lambda: {"pooling": {"pooling_mode": ("cls", "max")}},
    "causal pooling": lambda: {"pooling": {"pooling_mode": "weightedmean"}},
    "dense and normalised": lambda: {
        "layers": [modules.Dense(16, 6), modules.Normalize()],
        "similarity_fn_name": "dot",
    },
    "cut short": lambda: {"truncate_dim": 5, "similarity_fn_name": "euclidean"},
}


def published(folder, text_model, length=None, pooling=None, layers=(), **settings):
    layers = [
        modules.Transformer(str(text_model), max_seq_length=length),
        modules.Pooling(16, **pooling or {}),
        *layers,
    ]
    SentenceTransformer(modules=layers, **settings).save(str(folder), create_model_card=False)
    return folder


def texts(folder):
    rows = [f"{query},{document}" for query, document in zip(QUERIES, DOCUMENTS, strict=True)]
    (folder / "texts.csv").write_text("\n".join(["query,reference", *rows]))
    return folder / "texts.csv"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_embeds_as_its_library(model, folder, *options, prompt=None):
    succeeds("embed", model, texts(folder), "--out", folder / "vectors", "--overwrite", *options)
    theirs = SentenceTransformer(str(model))
    unit = {"normalize_embeddings": theirs.similarity_fn_name == "cosine"}
    expected = theirs.encode_query(QUERIES, prompt=prompt, **unit), theirs.encode_document(DOCUMENTS, **unit)
    for name, vectors in zip(("queries", "references"), expected, strict=True):
        np.testing.assert_allclose(np.load(folder / f"vectors/{name}.npy"), vectors, atol=1e-5)
    assert json.loads((folder / "vectors/embeddings.json").read_text())["metric"] == theirs.similarity_fn_name


@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_text_model_runs_as_it_was_published(kind, text_model, tmp_path):
    model = published(tmp_path / "model", text_model, **PUBLISHED[kind]())
    assert_embeds_as_its_library(model, tmp_path)
    assert_embeds_as_its_library(model, tmp_path, "--query-prompt", "w11 ", prompt="w11 ")


@pytest.mark.parametrize("dense", [False, True])
def test_a_bag_of_words_runs_as_in_its_library(dense, tmp_path):
    layers = [modules.BoW(list(WORDS))]
    if dense:
        layers.append(modules.Dense(len(WORDS), 6))
    model = tmp_path / "model"
    SentenceTransformer(modules=layers).save(str(model), create_model_card=False)
    assert_embeds_as_its_library(model, tmp_path)
    mined(tmp_path / "out.csv", "mine", texts(tmp_path), "--model", model)
    assert dict(TextEncoder(str(model)).settings()["vocabulary"]) == {word: at for at, word in enumerate(WORDS)}


def test_a_model_that_asks_for_lower_case_gets_it(text_model, tmp_path):
    model = published(tmp_path / "model", text_model)
    edit_json(model / "tokenizer_config.json", do_lower_case=False)
    cased = TextEncoder(str(model)).eval()
    edit_json(model / "sentence_bert_config.json", do_lower_case=True)
    lowered = TextEncoder(str(model)).eval()
    assert torch.equal(lowered(["W3"]), lowered(["w3"])) and not torch.equal(cased(["W3"]), cased(["w3"]))


@pytest.mark.parametrize("network", ["T5EncoderModel", "T5Model", "LlamaForCausalLM"])
def test_other_architectures_run_as_in_their_library(network, text_model, tmp_path):
    model = shutil.copytree(text_model, tmp_path / "model")
    config = transformers.T5Config(vocab_size=45, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    if network.startswith("Llama"):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=45, **sizes)
    getattr(transformers, network)(config).save_pretrained(model)
    assert_embeds_as_its_library(model, tmp_path)


@pytest.mark.parametrize("pooling", ["mean", "cls", "lasttoken"])
def test_padding_does_not_change_a_texts_embedding(text_model, pooling):
    encoder = TextEncoder(str(text_model), pooling).eval()
    torch.testing.assert_close(encoder(["w1 w2", "w3 " * 600])[0], encoder(["w1 w2"])[0])


def test_further_layers_are_trained_and_stored(text_model, tmp_path):
    model = published(tmp_path / "model", text_model, **PUBLISHED["dense and normalised"]())
    encoder = TextEncoder(str(model))
    encoder(["w1"]).sum().backward()
    assert dict(encoder.named_parameters())["head.1.linear.weight"].grad.any()
    assert TextEncoder(str(model), pooling="mean")(["w1"]).shape == (1, 16)


def test_models_that_would_give_wrong_vectors_are_refused(text_model, tmp_path):
    def refusal(model):
        return refuses("embed", model, texts(tmp_path), "--out", tmp_path / "refused")

    ranker = shutil.copytree(text_model, tmp_path / "ranker")
    transformers.BertForSequenceClassification.from_pretrained(text_model, num_labels=1).save_pretrained(ranker)
    assert "cross-encoder" in refusal(ranker)

    deeper = shutil.copytree(text_model, tmp_path / "deeper")
    edit_json(deeper / "config.json", num_hidden_layers=2)
    assert "lacks 16 of its network's weights" in refusal(deeper)

    pickled = published(tmp_path / "pickled", text_model, layers=[modules.Dense(16, 6)])
    (pickled / "2_Dense/model.safetensors").rename(pickled / "2_Dense/pytorch_model.bin")
    assert "pickle" in refusal(pickled)
    assert "manhattan" in refusal(published(tmp_path / "blocks", text_model, similarity_fn_name="manhattan"))


def test_a_models_own_code_runs_only_if_trusted(text_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache"))
    model = shutil.copytree(text_model, tmp_path / "own")
    mark = tmp_path / "ran"
    code = f"import transformers\nopen({str(mark)!r}, 'w').close()\nclass Own(transformers.BertModel): pass\n"
    (model / "own.py").write_text(code)
    edit_json(model / "config.json", auto_map={"AutoModel": "own.Own"})
    run = ["embed", model, texts(tmp_path), "--out", tmp_path / "vectors"]
    assert "--trust-remote-code" in refuses(*run) and not mark.exists()
    succeeds(*run, "--trust-remote-code")
    assert mark.exists()


def test_the_cache_knows_the_precision_and_the_models_settings(text_model, tmp_path):
    model = published(tmp_path / "model", text_model)
    run = ["mine", texts(tmp_path), "--model", model]
    counts = []
    for options in ([], [], ["--precision", "bf16"], ["--precision", "fp32"]):
        record = mined(tmp_path / "out.csv", *run, *options)[1]
        counts.append(len(list((tmp_path / "hardneg-cache").iterdir())))
    edit_json(model / "config_sentence_transformers.json", prompts=PROMPTS)
    mined(tmp_path / "out.csv", *run)
    assert [*counts, len(list((tmp_path / "hardneg-cache").iterdir()))] == [2, 2, 4, 4, 6]
    assert record["order"]["precision"] == "fp32"


@pytest.mark.parametrize("crop", [("center", 0.8, "bicubic"), ("squash", 0.9, "bilinear"), ("border", 1.0, "bicubic")])
def test_a_picture_model_gets_timms_transform(crop, tmp_path):
    config = dict(zip(("crop_mode", "crop_pct", "interpolation"), crop, strict=True)) | {"input_size": (3, 48, 48)}
    network = timm.create_model("test_resnet", pretrained_cfg_overlay=config).eval()
    timm.models._hub.save_for_hf(network, tmp_path / "model", safe_serialization=True)
    pixels = np.random.default_rng(0).integers(256, size=(30, 20, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((400, 250)).save(tmp_path / "wide.jpg")
    (tmp_path / "pictures.csv").write_text("query\nwide.jpg\n")
    name = f"local-dir:{tmp_path / 'model'}"
    succeeds("embed", f"timm/{name}", tmp_path / "pictures.csv", "--out", tmp_path / "vectors")

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    network.reset_classifier(0)
    expected = torch.nn.functional.normalize(network(transform(Image.open(tmp_path / "wide.jpg"))[None])).detach()
    np.testing.assert_allclose(np.load(tmp_path / "vectors/queries.npy"), expected, atol=1e-5)

    inputs = RecipeRequest.parse("images", [f"encoder.name={name}"]).recipe().build("inputs")
    batch = inputs.collate([inputs.read(str(tmp_path / "wide.jpg"), "query")], "query")
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network), normalize=False)
    assert torch.equal(batch[0], expected(Image.open(tmp_path / "wide.jpg")))


def test_the_papers_recipes_keep_their_transform_and_other_encoders_their_size(tmp_path):
    Image.fromarray(np.repeat(np.uint8([[0] + [255] * 9]), 2, axis=0)).save(tmp_path / "edge.png")
    assert (
        RecipeRequest.parse("sample4geo").recipe().build("inputs").read(str(tmp_path / "edge.png"), "reference").min()
        == 0
    )
    assert RecipeRequest.parse("images", ["encoder.use=small"]).recipe().build("inputs").shape("query") == (224, 224)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def deep_png(levels):
    height, width, channels = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 3: 2}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_16_bit_picture_uses_the_range_of_its_data(bits, channels, tmp_path):
    shades = np.random.default_rng(0).integers(256, size=(8, 8, channels))
    (tmp_path / "deep.png").write_bytes(deep_png(shades << (bits - 8)))
    np.testing.assert_array_equal(open_rgb(tmp_path / "deep.png"), np.broadcast_to(shades, (8, 8, 3)))
    assert np.asarray(open_rgb(tmp_path / "deep.png", bits=16)).max() == shades.max() << (bits - 8) >> 8


@pytest.mark.parametrize("damage", ["exif", "checksum", "text", "profile", "jpeg exif", "jpeg profile"])
def test_sound_pixels_are_read_despite_damaged_metadata(damage, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "jpeg" if damage.startswith("jpeg") else "png")
    extra = {
        "exif": chunk(b"eXIf", b"no exif at all"),
        "checksum": chunk(b"tEXt", b"a\0b")[:-1] + b"?",
        "text": chunk(b"zTXt", b"a\0\0" + zlib.compress(b" " * 3_000_000)),
        "profile": chunk(b"iCCP", b"a\0\7broken"),
        "jpeg exif": b"\xff\xe1\x00\x10Exif\0\0MM\0*\xff\xff\xff\xff",
        "jpeg profile": b"\xff\xe2\x00\x0eICC_PROFILE\0",
    }[damage]
    at = 2 if damage.startswith("jpeg") else 33
    (tmp_path / "picture").write_bytes(file.getvalue()[:at] + extra + file.getvalue()[at:])
    np.testing.assert_array_equal(open_rgb(tmp_path / "picture"), Image.open(file))
