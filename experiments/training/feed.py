"""Turns batches of rows into encoder inputs on the device."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from hardneg.experiments.recipe import Hardware


def feed(load: Callable[[int], Any], steps: int, hardware: Hardware, device: torch.device) -> Iterator[Any]:
    """Yield `load(step)` for each step. For a GPU, loader processes work ahead, into pinned memory."""
    on_gpu = device.type == "cuda"
    workers = hardware.loader_workers
    if workers is None:
        workers = min(8, (hardware.cpus_per_worker or os.cpu_count() or 1) - 1) if on_gpu else 0
    batches: Any = map(load, range(steps))
    if workers or on_gpu:
        processes = (
            {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        )  # they share the data
        batches = DataLoader(_Steps(load, steps), None, pin_memory=on_gpu, **processes)  # type: ignore[arg-type]
    return (_moved(batch, device) for batch in batches)


class _Steps(Dataset[Any]):
    def __init__(self, load: Callable[[int], Any], steps: int) -> None:
        self.load, self.steps = load, steps

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Any:
        return self.load(step)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_moved(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
