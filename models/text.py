"""The text encoder. It takes a list of strings."""

import json
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hardneg.miners import InputError
from hardneg.models.extras import require

POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}


class TextEncoder(nn.Module):
    """A Hugging Face text model, pooled over its tokens. Only safetensors weights are loaded.

    Args:
        name: a hub name, or a folder.
        pooling: `auto` follows the model's sentence-transformers files, and is `mean` without them.
        max_tokens: longer texts are cut, as are those past the model's own limit.
    """

    modality = "text"

    def __init__(
        self, name: str, pooling: Literal["auto", "mean", "cls", "lasttoken"] = "auto", max_tokens: int = 256
    ) -> None:
        super().__init__()
        transformers = require("transformers", "text")
        transformers.logging.disable_progress_bar()
        try:
            model = transformers.AutoModel.from_pretrained(name, use_safetensors=True, dtype=torch.float32)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the text model {name!r}: {str(error).splitlines()[0]}") from error
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.pooling = _declared_pooling(name) if pooling == "auto" else pooling
        self.max_tokens = min(max_tokens, self.tokenizer.model_max_length)
        self.tokenizer.padding_side = "right"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def forward(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        states = self.model(**tokens.to(self.model.device)).last_hidden_state
        mask = tokens["attention_mask"]
        if self.pooling == "mean":
            return (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
        return states[:, 0] if self.pooling == "cls" else states[range(len(texts)), mask.sum(dim=1) - 1]


def _declared_pooling(name: str) -> str:
    def read(file: str) -> Any:
        path = require("transformers", "text").utils.cached_file(
            name,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return json.loads(Path(path).read_bytes()) if path else []

    modules = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
    if "Pooling" not in modules:
        return "mean"
    config = read(f"{modules['Pooling']}/config.json")
    modes = [m for m, old in POOLINGS.items() if config.get("pooling_mode") == m or config.get(f"pooling_mode_{old}")]
    if len(modes) != 1 or set(modules) - {"Transformer", "Pooling", "Normalize"}:
        raise InputError(
            f"{name!r} declares layers or a pooling that hardneg does not run ({', '.join(modules)}). "
            "To train its transformer alone, set encoder.pooling."
        )
    return modes[0]
