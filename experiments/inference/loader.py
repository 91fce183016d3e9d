"""Turns batches of rows into encoder inputs on the device."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from hardneg.experiments.config.recipe import HardwareSettings

MOST_THREADS = 8  # by default


def load_batches(
    load: Callable[[int], Any], steps: int, hardware: HardwareSettings, device: torch.device
) -> Iterator[Any]:
    """Yield `load(step)` for each step, with its tensors on `device`.

    For a GPU, threads load ahead into pinned memory. They share the data with no copy, need no file descriptors,
    and run side by side while Pillow and numpy work.
    """
    on_gpu = device.type == "cuda"
    threads = hardware.loader_workers
    if threads is None:
        threads = min(MOST_THREADS, (hardware.cpus_per_worker or os.cpu_count() or 1) - 1) if on_gpu else 0

    def prepared(step: int) -> Any:
        batch = load(step)
        if not on_gpu:
            return batch
        with torch.cuda.device(device):  # a new thread would otherwise open the first GPU
            return _each_tensor(batch, Tensor.pin_memory)

    with ThreadPoolExecutor(max(1, threads)) as pool:
        batches = pool.map(prepared, range(steps), buffersize=2 * threads) if threads else map(prepared, range(steps))
        for batch in batches:
            yield _each_tensor(batch, lambda tensor: tensor.to(device, non_blocking=True))


def _each_tensor(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _each_tensor(item, change) for key, item in value.items()}
    if not isinstance(value, list | tuple) or all(isinstance(item, str) for item in value):
        return value
    items = [_each_tensor(item, change) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
