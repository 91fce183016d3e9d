"""Checkpoints: safetensors with a JSON header, so that loading one runs no code."""

import json
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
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
ARRAYS = ("neighbours", "memory")  # the parts of a state that are stored as tensors
LONGEST_HEADER = 100_000_000  # safetensors' own limit

Tensors = dict[str, Tensor]


class Damaged(InputError):
    """A file that is cut short, or whose bytes have changed."""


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
    memory: np.ndarray | None = None  # and so for these embeddings


def save(run: Run, state: State, model: nn.Module, optimizer: Tensors) -> None:
    """Write an epoch's checkpoint, and then delete what no kept checkpoint needs."""
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    tensors |= {f"optimizer/{name}": value for name, value in optimizer.items()}
    tensors |= {name: torch.tensor(array) for name in ARRAYS if (array := getattr(state, name)) is not None}
    try:
        if state.best_epoch == state.epoch:
            run.storage.write(_path("best", state.epoch), _encode(model.state_dict(), {"epoch": state.epoch}))
        run.storage.write(_path("epoch", state.epoch), _encode(tensors, vars(state) | dict.fromkeys(ARRAYS)))
    except InputError as error:
        start = f"the checkpoint of epoch {state.epoch - 1}, which is whole" if state.epoch > 1 else "the start"
        raise InputError(
            f"{error} Once that is mended, the same command with --out {run} goes on from {start}."
        ) from error

    needed = {record["best_epoch"] for record in state.history[-KEPT:]}
    stale = [_path("epoch", epoch) for epoch in _epochs(run, "epoch")[:-KEPT]]
    for path in stale + [_path("best", epoch) for epoch in _epochs(run, "best") if epoch not in needed]:
        run.storage.delete(path)


def latest(run: Run, say: Callable[[str], None] = lambda _: None) -> tuple[State, Tensors, Tensors] | None:
    """The newest whole state, weights and optimiser, if there are any."""
    for epoch in reversed(_epochs(run, "epoch")):
        try:
            tensors, header = _read(run, _path("epoch", epoch))
            if header["best_epoch"] == epoch:
                _read(run, _path("best", epoch))
            break
        except Damaged as error:
            if epoch > 1 and epoch - 1 not in _epochs(run, "epoch"):
                raise InputError(
                    f"{error} No older checkpoint is left, so restore it, or choose another --out."
                ) from None
            say(f"{error} Falling back to {f'the checkpoint of epoch {epoch - 1}' if epoch > 1 else 'the start'}.")
    else:
        return None
    header |= {name: tensors[name].numpy() for name in ARRAYS if name in tensors}
    model, optimizer = (
        {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        for prefix in ("model/", "optimizer/")
    )
    return State(**header), model, optimizer


def state_of(run: Run, say: Callable[[str], None] = lambda _: None) -> State | None:
    """The state that a resume starts from."""
    return found[0] if (found := latest(run, say)) else None


def final_state(run: Run) -> State:
    """Of a run that has just ended, without its arrays. It reads no tensor."""
    path = _path("epoch", _epochs(run, "epoch")[-1])
    size = int.from_bytes(run.storage.read(path, 8), "little")
    return State(**_header(run, path, run.storage.read(path, 8 + min(size, LONGEST_HEADER)))[0])


def publish_best(run: Run, epoch: int) -> None:
    _read(run, _path("best", epoch))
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
    return safetensors.torch.save(copies, {"hardneg": json.dumps(header | {"format": FORMAT, "crc32": _crc(copies)})})


def _crc(tensors: Tensors) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def _read(run: Run, path: str) -> tuple[Tensors, dict[str, Any]]:
    header, crc = _header(run, path, data := run.storage.read(path))
    with suppress(SafetensorError):
        tensors = safetensors.torch.load(data)
        if crc in (None, _crc(tensors)):
            return tensors, header
    raise Damaged(f"{run}/{path} is damaged.")


def _header(run: Run, path: str, data: bytes) -> tuple[dict[str, Any], int | None]:
    """The header's content, and the tensors' checksum, which is optional."""
    try:
        header = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["hardneg"])
        found = header.pop("format")
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{run}/{path} is damaged.") from error
    refuse_newer(found, FORMAT, f"{run}/{path}")
    return header, header.pop("crc32", None)
