"""The text encoder. sentence-transformers loads, prompts and pools the model."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hardneg.miners import InputError
from hardneg.models.encoders import text_loading

# The names under which a model may store the prompt for each task, in the order of preference.
STORED_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


class PromptedTexts(list[str]):
    """A batch of texts that remembers which prompt they begin with.

    Attributes:
        prompt: What each text begins with. If it is None, the encoder adds the model's own prompt.
    """

    prompt: str | None = None


class TextEncoder(nn.Module):
    """A text model, with the prompts, length limit, pooling and further layers that it was published with.

    It takes a list of texts and returns their [B, D] embeddings. Only safetensors weights are loaded.

    Args:
        name: A hub name, or a folder.
        pooling: How token embeddings become one vector. `auto` keeps the model's own way. Any other value replaces
            all layers after the model's transformer.
        max_tokens: Texts are cut to this many tokens, if that is fewer than the model's own limit.
        trust_remote_code: Whether a model may run the Python code that comes with it.
        as_published: False runs only the transformer and a plain pooling, and ignores the model's other settings.

    Attributes:
        pipeline: The `SentenceTransformer` that runs the layers.
        model: The Hugging Face transformer, if the model begins with one.
        head: The other layers, if the model runs as published.

    Raises:
        InputError: If the model cannot be loaded whole, or is no embedding model.
    """

    modality = "text"
    pipeline: Any

    def __init__(
        self,
        name: str,
        pooling: Literal["auto", "mean", "cls", "lasttoken"] = "auto",
        max_tokens: int | None = None,
        trust_remote_code: bool = False,
        as_published: bool = True,
    ) -> None:
        super().__init__()
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}.")
        pipeline = text_loading.load(name, pooling, trust_remote_code, as_published)
        if max_tokens is not None and (pipeline.max_seq_length or 0) > max_tokens:
            pipeline.max_seq_length = max_tokens

        # The pipeline is hidden from torch and its layers are registered one by one, so that the keys of stored
        # weights do not depend on the library.
        object.__setattr__(self, "pipeline", pipeline)
        layers = list(pipeline)
        transformer = text_loading.transformer_of(pipeline)
        if transformer is not None:
            self.model = transformer
            layers = layers[1:]
        if as_published:
            self.head = nn.ModuleList(layers)

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        return self.pipeline.tokenizer

    @property
    def similarity(self) -> str:
        """How the model's authors compare its vectors: `cosine`, `dot`, `euclidean` or `manhattan`."""
        return str(self.pipeline.similarity_fn_name)

    def forward(self, texts: list[str]) -> Tensor:
        """Return the [B, D] embeddings of B `texts` that are queries."""
        return self._encode(texts, "query")

    def encode_references(self, texts: list[str]) -> Tensor:
        """Return the [B, D] embeddings of B `texts` that are documents."""
        return self._encode(texts, "document")

    def stored_prompt(self, task: str) -> str:
        """Return the model's own prompt for a `task`, as sentence-transformers chooses it, or "" if it has none.

        The task is `query` or `document`.
        """
        prompts = self.pipeline.prompts
        for name in [*STORED_PROMPTS[task], self.pipeline.default_prompt_name]:
            if name in prompts:
                return prompts[name] or ""
        return ""

    def settings(self) -> dict[str, Any]:
        """Return all that decides the vectors, apart from the weights. Caches of vectors hash it."""
        vocabulary = self.tokenizer.get_vocab()
        if not isinstance(vocabulary, Mapping):  # a bag of words has a plain list
            vocabulary = {word: index for index, word in enumerate(vocabulary)}
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return {
            "layers": [layer.get_config_dict() for layer in self.pipeline if hasattr(layer, "get_config_dict")],
            "prompts": [self.stored_prompt(task) for task in STORED_PROMPTS],
            "max_tokens": self.pipeline.max_seq_length,
            "width": self.pipeline.truncate_dim,
            "vocabulary": sorted(vocabulary.items()),
            "normalizer": str(getattr(backend, "normalizer", None)),
        }

    def _encode(self, texts: list[str], task: str) -> Tensor:
        prompt = getattr(texts, "prompt", None)
        if prompt is None:
            prompt = self.stored_prompt(task)
        else:  # a model may leave the prompt out of its pooling, so it must know where the text begins
            texts = [text.removeprefix(prompt) for text in texts]
        features = self.pipeline.preprocess(list(texts), prompt=prompt, task=task)
        device = self._device()
        for key, value in features.items():
            if torch.is_tensor(value):
                features[key] = value.to(device, non_blocking=True)
        embeddings = self.pipeline(features, task=task)["sentence_embedding"]
        return embeddings[:, : self.pipeline.truncate_dim]

    def _device(self) -> torch.device:
        """Return where the weights are. A model without any, such as a bag of words, runs on the CPU."""
        parameter = next(self.parameters(), None)
        return torch.device("cpu") if parameter is None else parameter.device
