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

PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}  # no chat template


def load(name: str, pooling: str, trust_remote_code: bool, as_published: bool) -> Any:
    """Return a `SentenceTransformer` in float32 on the CPU. The arguments are those of `TextEncoder`.

    Raises:
        InputError: If the model cannot be loaded whole, or is no embedding model.
    """
    library = require("sentence_transformers", "text")
    with _loading(name):
        if as_published:
            _refuse_other_kinds(name, trust_remote_code)
            pipeline = library.SentenceTransformer(
                name, device="cpu", trust_remote_code=trust_remote_code, model_kwargs=_model_options()
            )
            if pooling != "auto":
                pipeline = _with_pooling(pipeline[0], pooling, prompts=pipeline.prompts)
            _refuse_random_layers(pipeline, name)
        else:
            pipeline = _bare(name, pooling)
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
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    if not hasattr(transformer, "model"):
        raise InputError("This model does not begin with a transformer, so leave encoder.pooling at auto.")
    layers = [transformer, Pooling(transformer.get_embedding_dimension(), pooling)]
    return SentenceTransformer(modules=layers, device="cpu", prompts=prompts)


def _bare(name: str, pooling: str) -> Any:
    """The transformer and a pooling, with none of the model's other settings."""
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    transformer = Transformer(
        name,
        model_kwargs=_model_options(),
        modality_config=PLAIN_TEXT,
        module_output_name="token_embeddings",
    )
    transformer.tokenizer.padding_side = "right"
    if pooling == "auto":
        folders = [layer["path"] for layer in _file(name, "modules.json") if layer["type"].endswith("Pooling")]
        pooling = str(Pooling.load(name, subfolder=folders[0]).pooling_mode) if folders else "mean"
    return _with_pooling(transformer, pooling)


def _refuse_other_kinds(name: str, trust_remote_code: bool) -> None:
    config = _file(name, "config.json")
    layers = _file(name, "modules.json")
    kind = _file(name, "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if not layers and any(found.endswith("ForSequenceClassification") for found in config.get("architectures") or ()):
        kind = "CrossEncoder"
    if kind == "CrossEncoder":
        raise InputError(
            f"{name!r} is a cross-encoder or a classifier. It scores its input, and gives no vector for a text. "
            "Choose an embedding model."
        )
    if kind != "SentenceTransformer":
        raise InputError(f"{name!r} is a {kind}, which does not give one dense vector for a text.")
    own_layers = any(not layer["type"].startswith("sentence_transformers.") for layer in layers)
    own_network = {"AutoConfig", "AutoModel"} & set(config.get("auto_map", ()))
    if (own_layers or own_network) and not trust_remote_code:
        raise InputError(
            f"{name!r} comes with Python code of its own, and is another model without it. If you trust that code, "
            "add --trust-remote-code or, in a recipe, encoder.trust_remote_code=true."
        )


def _refuse_random_layers(pipeline: Any, name: str) -> None:
    """transformers fills the weights that a file lacks with random ones, and marks those that it has read."""
    network = transformer_of(pipeline)
    weights = dict(network.named_parameters()) if network is not None else {}
    read = {key for key, weight in weights.items() if getattr(weight, "_is_hf_initialized", False)}
    missing = [key for key in weights if key not in read and not key.startswith("pooler.")]
    if read and missing:
        raise InputError(f"{name!r} lacks {len(missing):,} of its network's weights, such as {missing[0]}.")
    if weights and not read:
        raise InputError(f"None of the weights in {name!r} fit the network that its config.json names.")


def _file(name: str, file: str) -> Any:
    """One of the model's JSON files, or an empty dictionary if there is none."""
    from sentence_transformers.util import load_file_path

    path = load_file_path(name, file)
    return json.loads(Path(path).read_bytes()) if path else {}


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Keeps the libraries quiet and away from pickles, and turns their errors into one line."""

    def refuse_pickle(path: Any, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(f"{name!r} keeps weights in a pickle, {Path(str(path)).name}. Convert it to safetensors.")

    require("transformers", "text").logging.disable_progress_bar()
    with ExitStack() as stack:
        stack.enter_context(patch("torch.load", refuse_pickle))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, ("transformers", "sentence_transformers", "huggingface_hub")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # each kind of layer raises its own
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            raise InputError(f"Cannot load the text model {name!r}: {cause}") from error
