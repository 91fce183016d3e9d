"""Checkpoints: safetensors with a JSON header, so that loading one runs no code."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from hardneg.experiments.runs import CHECKPOINTS, WEIGHTS, Run, refuse_newer
from hardneg.miners import InputError

FORMAT = 1
KEPT = 2  # the newest checkpoints

Tensors = dict[str, Tensor]


@dataclass
class State:
    """All that a resume needs besides the weights and the optimiser. Seeds follow from the epoch."""

    batch_size: int
    epoch: int = 0
    best_epoch: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    examples: list[dict[str, Any]] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)
    mined_after: dict[str, int] = field(default_factory=dict)  # the epoch and step of the weights behind `neighbours`
    neighbours: np.ndarray | None = None  # older weights found these, so they cannot be found again


def save(run: Run, state: State, model: nn.Module, optimizer: Tensors) -> None:
    """Write an epoch's checkpoint, and then delete what no kept checkpoint needs."""
    if state.best_epoch == state.epoch:
        run.storage.write(_path("best", state.epoch), _encode(model.state_dict(), {"epoch": state.epoch}))
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    tensors |= {f"optimizer/{name}": value for name, value in optimizer.items()}
    if state.neighbours is not None:
        tensors["neighbours"] = torch.tensor(state.neighbours)
    run.storage.write(_path("epoch", state.epoch), _encode(tensors, vars(state) | {"neighbours": None}))

    needed = {record["best_epoch"] for record in state.history[-KEPT:]}
    stale = [_path("epoch", epoch) for epoch in _epochs(run, "epoch")[:-KEPT]]
    for path in stale + [_path("best", epoch) for epoch in _epochs(run, "best") if epoch not in needed]:
        run.storage.delete(path)


def latest(run: Run) -> tuple[State, Tensors, Tensors] | None:
    """The newest state, weights and optimiser, if there are any."""
    if not (epochs := _epochs(run, "epoch")):
        return None
    tensors, header = _read(run, _path("epoch", epochs[-1]))
    state = State(**header)
    state.neighbours = tensors["neighbours"].numpy() if "neighbours" in tensors else None
    model, optimizer = (
        {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        for prefix in ("model/", "optimizer/")
    )
    return state, model, optimizer


def state_of(run: Run) -> State | None:
    return found[0] if (found := latest(run)) else None


def publish_best(run: Run, epoch: int) -> None:
    run.storage.write(WEIGHTS, run.storage.read(_path("best", epoch)))


def best_weights(run: Run) -> Tensors:
    """The weights that did best on validation data: so far, if the run is unfinished."""
    if WEIGHTS in run.storage.names():
        return _read(run, WEIGHTS)[0]
    if (state := state_of(run)) is None:
        raise InputError(f"{run} has not finished an epoch yet.")
    return _read(run, _path("best", state.best_epoch))[0]


def load_weights(model: nn.Module, weights: Tensors, run: Run) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise InputError(f"The weights in {run} do not fit its encoder, whose code has changed: {cause}") from error


def _path(kind: str, epoch: int) -> str:
    return f"{CHECKPOINTS}/{kind}-{epoch:04d}.safetensors"


def _epochs(run: Run, kind: str) -> list[int]:
    found = (re.fullmatch(rf"{kind}-(\d+)\.safetensors", name) for name in run.storage.names(CHECKPOINTS))
    return sorted(int(match[1]) for match in found if match)


def _encode(tensors: Tensors, header: dict[str, Any]) -> bytes:
    copies = {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}
    return safetensors.torch.save(copies, {"hardneg": json.dumps(header | {"format": FORMAT})})


def _read(run: Run, path: str) -> tuple[Tensors, dict[str, Any]]:
    data = run.storage.read(path)
    try:
        tensors = safetensors.torch.load(data)
        header = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["hardneg"])
    except (SafetensorError, KeyError, ValueError) as error:
        hint = " Delete it to resume from the one before." if "epoch-" in path else ""
        raise InputError(f"{run}/{path} is damaged.{hint}") from error
    refuse_newer(header.pop("format"), FORMAT, f"{run}/{path}")
    return tensors, header
