"""Loads batches ahead of the encoder, and moves them to its device."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from hardneg.experiments.config.recipe import HardwareSettings

MAX_DEFAULT_THREADS = 8
BATCHES_AHEAD_PER_THREAD = 2


def load_batches(
    load: Callable[[int], Any], steps: int, hardware: HardwareSettings, device: torch.device
) -> Iterator[Any]:
    """Yield `load(step)` for each step in order, with its tensors on `device`.

    For a GPU, threads load ahead into pinned memory. Unlike processes, they share the data with no copy and need no
    file descriptors. They run side by side while Pillow and numpy work.

    Args:
        load: Returns the batch of a step. Its tensors may be nested in dicts, lists and tuples. Several threads may
            call it at once.
        steps: How many batches there are.
        hardware: Its `loader_workers` is the number of threads.
        device: Where the encoder is.
    """
    on_gpu = device.type == "cuda"
    threads = _thread_count(hardware, on_gpu)

    def load_and_pin(step: int) -> Any:
        batch = load(step)
        if not on_gpu:
            return batch
        with torch.cuda.device(device):  # a new thread would otherwise open the first GPU
            return _map_tensors(batch, Tensor.pin_memory)

    with ThreadPoolExecutor(max(1, threads)) as pool:
        if threads:
            batches = pool.map(load_and_pin, range(steps), buffersize=BATCHES_AHEAD_PER_THREAD * threads)
        else:
            batches = map(load_and_pin, range(steps))
        for batch in batches:
            yield _map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=True))


def _thread_count(hardware: HardwareSettings, on_gpu: bool) -> int:
    if hardware.loader_workers is not None:
        return hardware.loader_workers
    if not on_gpu:  # the encoder itself needs the cores
        return 0
    cpus = hardware.cpus_per_worker or os.cpu_count() or 1
    return min(MAX_DEFAULT_THREADS, cpus - 1)  # one core is left to drive the GPU


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return `value` with `function` applied to each tensor in it, however deeply that is nested."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_tensors(item, function) for key, item in value.items()}
    if not isinstance(value, list | tuple) or all(isinstance(item, str) for item in value):
        return value
    items = [_map_tensors(item, function) for item in value]
    if hasattr(value, "_fields"):  # a named tuple takes its items one by one
        return type(value)(*items)
    return type(value)(items)
