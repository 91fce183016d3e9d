"""The optimiser, its schedule, and loss scaling for fp16."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hardneg.experiments import recipe
from hardneg.experiments.training.model import Model

NORMS = ("Norm", "Norm1d", "Norm2d", "Norm3d")  # how the names of normalising layers end


def rate_at(settings: recipe.Optimizer, start: float, end: float) -> float:
    """The learning rate of the step that covers this share of the run, however many steps an epoch has."""
    if end < settings.warmup:
        return settings.lr * end / settings.warmup
    if settings.decay == "cosine":
        return settings.lr * (1 + math.cos(math.pi * max(0, start - settings.warmup) / (1 - settings.warmup))) / 2
    return settings.lr * (0.1 if settings.decay == "step" and start >= settings.step_at else 1)


def decayed_weights(encoders: nn.Module) -> set[nn.Parameter]:
    """The matrices and kernels. Decay would pull biases, norms' gains and learned scalars to a meaningless zero."""
    layers = [layer for layer in encoders.modules() if not type(layer).__name__.endswith(NORMS)]
    return {weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim > 1}


class Optimizer:
    def __init__(self, model: Model, settings: recipe.Optimizer) -> None:
        self.settings, self.parameters = settings, [p for p in model.parameters() if p.requires_grad]
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        decayed = set(self.parameters) if settings.weight_decay_on == "all" else decayed_weights(model.towers)
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in self.parameters if weight in decayed]},
            {"params": [weight for weight in self.parameters if weight not in decayed], "weight_decay": 0.0},
        ]
        self.inner = kind(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)
        self.scaler = torch.amp.GradScaler(model.peers.device.type, enabled=model.precision == "fp16")

    def step(self, loss: Tensor, rate: float, teaches: Tensor) -> None:
        """A batch that teaches nothing moves no weight, not even by momentum or decay. Only fp16 waits to know."""
        for group in self.inner.param_groups:
            group["lr"] = rate
        self.inner.zero_grad()
        self.scaler.scale(loss).backward()
        if not self.scaler.is_enabled():
            self.inner.found_inf = (~teaches).float()  # type: ignore[attr-defined]  # the fused step obeys it
        elif not teaches:
            return
        if self.settings.clip_value:
            self.scaler.unscale_(self.inner)
            torch.nn.utils.clip_grad_value_(self.parameters, self.settings.clip_value)
        self.scaler.step(self.inner)
        self.scaler.update()

    def tensors(self) -> dict[str, Tensor]:
        state = self.inner.state_dict()["state"]
        return {f"{at}/{name}": value for at, moments in state.items() for name, value in moments.items()}

    def restore(self, tensors: dict[str, Tensor], scaler: dict[str, float]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            at, name = key.split("/")
            state.setdefault(int(at), {})[name] = value
        self.inner.load_state_dict(self.inner.state_dict() | {"state": state})
        if scaler:
            self.scaler.load_state_dict(scaler)
