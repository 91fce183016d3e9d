"""Loads a text model through sentence-transformers, and refuses one that would give wrong vectors."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from hardneg.miners import InputError
from hardneg.models.extras import require

logger = logging.getLogger(__name__)

# Makes a transformer take its texts as they are, without a chat template.
PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
NOISY_LIBRARIES = ("transformers", "sentence_transformers", "huggingface_hub")


def load(name: str, pooling: str, trust_remote_code: bool, as_published: bool) -> Any:
    """Return a `SentenceTransformer` in float32 on the CPU.

    Args:
        name: A hub name, or a folder.
        pooling: `auto` for the model's own, or a pooling that replaces all layers after the transformer.
        trust_remote_code: Whether the model may run the Python code that comes with it.
        as_published: False loads only the transformer and a plain pooling, and ignores the model's other settings.

    Raises:
        InputError: If the model cannot be loaded whole, or is no embedding model.
    """
    library = require("sentence_transformers", "text")
    logger.info("Loading the text model %s", name)
    with _guarded_loading(name):
        if as_published:
            _refuse_other_kinds(name, trust_remote_code)
            pipeline = library.SentenceTransformer(
                name, device="cpu", trust_remote_code=trust_remote_code, model_kwargs=_model_options()
            )
            if pooling != "auto":
                pipeline = _with_pooling(pipeline[0], pooling, prompts=pipeline.prompts)
            _refuse_random_layers(pipeline, name)
        else:
            pipeline = _load_transformer_only(name, pooling)
    tokenizer = pipeline.tokenizer
    if hasattr(tokenizer, "pad_token") and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return pipeline


def transformer_of(pipeline: Any) -> Any:
    """Return the Hugging Face network that `pipeline` begins with, or None if it begins with another layer."""
    network: Any = getattr(pipeline[0], "model", None)
    if not hasattr(network, "config"):
        return None
    only_wraps_encoder = type(network).__name__.endswith("EncoderModel") and hasattr(network, "get_encoder")
    return network.get_encoder() if only_wraps_encoder else network


def _model_options() -> dict[str, Any]:
    # On a GPU, transformers would fetch kernels from the hub and run them.
    return {"use_safetensors": True, "dtype": torch.float32, "use_kernels": False}


def _with_pooling(transformer: Any, pooling: str, prompts: dict[str, str] | None = None) -> Any:
    """Return a `SentenceTransformer` of just this transformer and this pooling."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    if not hasattr(transformer, "model"):
        raise InputError("This model does not begin with a transformer, so leave encoder.pooling at auto.")
    layers = [transformer, Pooling(transformer.get_embedding_dimension(), pooling)]
    return SentenceTransformer(modules=layers, device="cpu", prompts=prompts)


def _load_transformer_only(name: str, pooling: str) -> Any:
    """Return the transformer and a pooling, with none of the model's other settings."""
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    transformer = Transformer(
        name,
        model_kwargs=_model_options(),
        modality_config=PLAIN_TEXT,
        module_output_name="token_embeddings",
    )
    transformer.tokenizer.padding_side = "right"
    if pooling == "auto":
        layers = _read_json(name, "modules.json")
        folders = [layer["path"] for layer in layers if layer["type"].endswith("Pooling")]
        pooling = str(Pooling.load(name, subfolder=folders[0]).pooling_mode) if folders else "mean"
    return _with_pooling(transformer, pooling)


def _refuse_other_kinds(name: str, trust_remote_code: bool) -> None:
    """Refuse a model that gives no dense vector for a text, or that needs code which is not trusted."""
    config = _read_json(name, "config.json")
    layers = _read_json(name, "modules.json")
    kind = _read_json(name, "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    architectures = config.get("architectures") or ()
    if not layers and any(architecture.endswith("ForSequenceClassification") for architecture in architectures):
        kind = "CrossEncoder"
    if kind == "CrossEncoder":
        raise InputError(
            f"{name!r} is a cross-encoder or a classifier. It scores its input, and gives no vector for a text. "
            "Choose an embedding model."
        )
    if kind != "SentenceTransformer":
        raise InputError(f"{name!r} is a {kind}, which does not give one dense vector for a text.")
    has_custom_layers = any(not layer["type"].startswith("sentence_transformers.") for layer in layers)
    has_custom_network = not {"AutoConfig", "AutoModel"}.isdisjoint(config.get("auto_map", ()))
    if (has_custom_layers or has_custom_network) and not trust_remote_code:
        raise InputError(
            f"{name!r} comes with Python code of its own, and is another model without it. If you trust that code, "
            "add --trust-remote-code or, in a recipe, encoder.trust_remote_code=true."
        )


def _refuse_random_layers(pipeline: Any, name: str) -> None:
    """Refuse a model whose file lacks some of its network's weights, which transformers would make up at random."""
    network = transformer_of(pipeline)
    weights = dict(network.named_parameters()) if network is not None else {}
    # transformers marks the weights that it has read from the file.
    loaded = {key for key, weight in weights.items() if getattr(weight, "_is_hf_initialized", False)}
    missing = [key for key in weights if key not in loaded and not key.startswith("pooler.")]
    if loaded and missing:
        raise InputError(f"{name!r} lacks {len(missing):,} of its network's weights, such as {missing[0]}.")
    if weights and not loaded:
        raise InputError(f"None of the weights in {name!r} fit the network that its config.json names.")


def _read_json(name: str, file: str) -> Any:
    """Return one of the model's JSON files, or an empty dictionary if there is none."""
    from sentence_transformers.util import load_file_path

    path = load_file_path(name, file)
    return json.loads(Path(path).read_bytes()) if path else {}


@contextmanager
def _guarded_loading(name: str) -> Iterator[None]:
    """Keep the libraries quiet, stop them from loading pickles, and turn their errors into one line."""

    def refuse_pickle(path: Any, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(f"{name!r} keeps weights in a pickle, {Path(str(path)).name}. Convert it to safetensors.")

    require("transformers", "text").logging.disable_progress_bar()
    with ExitStack() as stack:
        stack.enter_context(patch("torch.load", refuse_pickle))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for library in NOISY_LIBRARIES:
            library_logger = logging.getLogger(library)
            stack.callback(library_logger.setLevel, library_logger.level)
            library_logger.setLevel(logging.ERROR)
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # each kind of layer raises its own
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            raise InputError(f"Cannot load the text model {name!r}: {cause}") from error
