"""The floating-point type that the encoders compute in."""

from collections.abc import Iterable

import torch

from hardneg.experiments.config.recipe import Precision

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}  # fp32 needs no autocast


def best_for(device: torch.device) -> Precision:
    """Return the fastest precision that this device has in hardware."""
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def shared_by(choices: Iterable[Precision]) -> Precision:
    """Return one precision for workers whose own best ones are `choices`. Every GPU with bf16 has fp16 too."""
    order: list[Precision] = ["fp32", "fp16", "bf16"]
    return min(choices, key=order.index)
