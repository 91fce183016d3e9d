"""The optimiser, its learning-rate schedule, and loss scaling for fp16."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hardneg.experiments.config.recipe import OptimizerSettings
from hardneg.experiments.inference.embedder import Embedder
from hardneg.experiments.runs.tensor_files import Tensors

NORMS = ("Norm", "Norm1d", "Norm2d", "Norm3d")  # how the names of normalising layers end
STEP_FACTOR = 0.1  # of the `step` schedule


def learning_rate(settings: OptimizerSettings, start: float, end: float) -> float:
    """Return the learning rate of the step that covers the run from `start` to `end`, as shares of it from 0 to 1."""
    if end < settings.warmup:
        return settings.lr * end / settings.warmup
    if settings.decay == "cosine":
        angle = math.pi * max(0, start - settings.warmup) / (1 - settings.warmup)
        return settings.lr * (1 + math.cos(angle)) / 2
    if settings.decay == "step" and start >= settings.step_at:
        return settings.lr * STEP_FACTOR
    return settings.lr


def decayed_weights(encoders: nn.Module) -> set[nn.Parameter]:
    """Return the matrices and kernels. Decay would pull biases, norms' gains and learned scalars to a false zero."""
    layers = [layer for layer in encoders.modules() if not type(layer).__name__.endswith(NORMS)]
    return {weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim > 1}


class Optimizer:
    """Adam or AdamW, with clipping and loss scaling.

    Args:
        embedder: Has the model, its device and its precision.
        settings: The recipe's `optimizer` section.
    """

    def __init__(self, embedder: Embedder, settings: OptimizerSettings) -> None:
        self.settings = settings
        self.parameters = [weight for weight in embedder.model.parameters() if weight.requires_grad]
        decayed = set(self.parameters) if settings.weight_decay_on == "all" else decayed_weights(embedder.model.towers)
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in self.parameters if weight in decayed]},
            {"params": [weight for weight in self.parameters if weight not in decayed], "weight_decay": 0.0},
        ]
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        self.adam = kind(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)
        self.scaler = torch.amp.GradScaler(embedder.workers.device.type, enabled=embedder.precision == "fp16")

    @property
    def rate(self) -> float:
        """The learning rate of the last step."""
        return self.adam.param_groups[0]["lr"]

    def step(self, loss: Tensor, rate: float, has_anchors: Tensor) -> None:
        """Compute the gradients of `loss`, and update the weights.

        Args:
            loss: A scalar.
            rate: The learning rate.
            has_anchors: A scalar on the loss's device. If it is false the batch taught nothing, and no weight moves,
                not even by momentum or decay.
        """
        for group in self.adam.param_groups:
            group["lr"] = rate
        self.adam.zero_grad()
        self.scaler.scale(loss).backward()
        if not self.scaler.is_enabled():
            # The fused step skips itself if this is set, so the host need not wait for the GPU to learn the answer.
            self.adam.found_inf = (~has_anchors).float()  # type: ignore[attr-defined]
        elif not has_anchors:  # the scaler sets `found_inf` itself, so here the host must wait
            return
        if self.settings.clip_value:
            self.scaler.unscale_(self.adam)
            torch.nn.utils.clip_grad_value_(self.parameters, self.settings.clip_value)
        self.scaler.step(self.adam)
        self.scaler.update()

    def tensors(self) -> Tensors:
        """Return Adam's moments, for a checkpoint."""
        state = self.adam.state_dict()["state"]
        return {f"{number}/{name}": value for number, moments in state.items() for name, value in moments.items()}

    def restore(self, tensors: Tensors, scaler: dict[str, float]) -> None:
        """Go on from what `tensors()` and `scaler.state_dict()` returned."""
        state: dict[int, Tensors] = {}
        for key, value in tensors.items():
            number, name = key.split("/")
            state.setdefault(int(number), {})[name] = value
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state})
        if scaler:
            self.scaler.load_state_dict(scaler)
