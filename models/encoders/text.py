"""The text encoder. sentence-transformers loads, prompts and pools the model."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from hardneg.miners import InputError
from hardneg.models.encoders import text_loading

STORED_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}  # in the order of preference


class PromptedTexts(list[str]):
    """A batch of texts that each begin with `prompt`. With None, the model's own prompt is still to be added."""

    prompt: str | None = None


class TextEncoder(nn.Module):
    """A text model, with the prompts, length limit, pooling and further layers that it was published with.

    It takes a list of texts and returns their [B, D] embeddings. Only safetensors weights are loaded.

    Args:
        name: A hub name, or a folder.
        pooling: `auto` follows the model. Any other value replaces all that follows the model's transformer.
        max_tokens: Cuts texts sooner than the model's own limit does.
        trust_remote_code: Whether a model may run the Python code that comes with it.
        as_published: False runs only the transformer and a plain pooling, and ignores the model's other settings.

    Raises:
        InputError: If the model cannot be loaded whole, or is no embedding model.
    """

    modality = "text"
    pipeline: Any  # the `SentenceTransformer`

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
        if max_tokens is not None and pipeline.max_seq_length > max_tokens:
            pipeline.max_seq_length = max_tokens

        # The layers are registered one by one, so that the keys of stored weights do not depend on the library.
        object.__setattr__(self, "pipeline", pipeline)
        layers = list(pipeline)
        if (transformer := text_loading.transformer_of(pipeline)) is not None:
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
        """Embed queries."""
        return self._encode(texts, "query")

    def encode_references(self, texts: list[str]) -> Tensor:
        """Embed documents."""
        return self._encode(texts, "document")

    def stored_prompt(self, task: str) -> str:
        """Return the model's own prompt for a `query` or a `document`, as sentence-transformers chooses it."""
        prompts = self.pipeline.prompts
        names = [*STORED_PROMPTS[task], self.pipeline.default_prompt_name]
        return next((prompts[name] for name in names if name in prompts), None) or ""

    def settings(self) -> dict[str, Any]:
        """Return all that decides the vectors, apart from the weights."""
        tokenizer = getattr(self.tokenizer, "backend_tokenizer", None)
        return {
            "layers": [layer.get_config_dict() for layer in self.pipeline if hasattr(layer, "get_config_dict")],
            "prompts": [self.stored_prompt(task) for task in STORED_PROMPTS],
            "max_tokens": self.pipeline.max_seq_length,
            "width": self.pipeline.truncate_dim,
            "vocabulary": sorted(self.tokenizer.get_vocab().items()),
            "normalizer": str(getattr(tokenizer, "normalizer", None)),
        }

    def _encode(self, texts: list[str], task: str) -> Tensor:
        prompt = getattr(texts, "prompt", None)
        if prompt is None:
            prompt = self.stored_prompt(task)
        else:  # a model may leave the prompt out of its pooling, so it must know where the text begins
            texts = [text.removeprefix(prompt) for text in texts]
        features = self.pipeline.preprocess(list(texts), prompt=prompt, task=task)
        device = next(self.parameters()).device
        for key, value in features.items():
            if torch.is_tensor(value):
                features[key] = value.to(device, non_blocking=True)
        return self.pipeline(features, task=task)["sentence_embedding"][:, : self.pipeline.truncate_dim]
