"""The workers of one run. This is the only file that touches `torch.distributed`."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# What NCCL and Gloo say once another worker is gone. Their other errors would only come again after a restart.
LOST_WORKER_MESSAGE = re.compile(
    r"gloo/transport|ncclRemoteError|remote process|timed? ?out|was aborted|broken pipe"
    r"|connection (reset|closed|refused|abort)",
    re.IGNORECASE,
)
PLAIN_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class WorkerGroup:
    """The processes that work on one run together, as one of them sees it.

    Every worker must call the methods that communicate, in the same order. In a group of one, nothing is sent, so the
    same code runs without a process group.

    Attributes:
        device: Where this worker computes.
        rank: This worker's number, from 0. Worker 0 is the leader.
        size: How many workers there are.
    """

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def single(cls, use_gpu: bool = True) -> WorkerGroup:
        """Return a group of this process alone. It computes on a GPU if `use_gpu` is set and there is one."""
        on_gpu = use_gpu and torch.cuda.is_available()
        return cls(torch.device("cuda" if on_gpu else "cpu"))

    @classmethod
    def current(cls) -> WorkerGroup:
        """Return torch's default process group or, if there is none, a group of this process alone on the CPU."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls(torch.device("cpu"))
        # A group that was made without naming a backend calls itself "undefined", but its config has the names.
        on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        return cls(device, dist.get_rank(), dist.get_world_size())

    @property
    def is_leader(self) -> bool:
        """Whether this is worker 0, which does whatever only one worker should."""
        return self.rank == 0

    @contextmanager
    def meeting_at(self, url: str | None, backend: str, timeout: timedelta | None = None) -> Iterator[None]:
        """Form torch's default process group for the length of a `with` block.

        After an error the group stays up, so that the other workers do not fail with errors of their own.

        Args:
            url: Where the workers find each other, which torch calls `init_method`. None if the launcher has already
                formed the group.
            backend: `gloo` or `nccl`.
            timeout: How long a worker waits for the others. By default, as long as torch does.
        """
        forms_group = bool(url) and self.size > 1
        if forms_group:
            dist.init_process_group(backend, url, timeout, rank=self.rank, world_size=self.size)
        yield
        if forms_group:
            dist.destroy_process_group()

    def share(self, total: int) -> slice:
        """Return this worker's part of `total` items. The parts differ by one at most, and none exceeds the first."""
        start = _divide_rounding_up(total * self.rank, self.size)
        stop = _divide_rounding_up(total * (self.rank + 1), self.size)
        return slice(start, stop)

    def gather(self, share: Tensor, total: int) -> Tensor:
        """Join every worker's rows, in the order of the ranks, with gradients.

        Every worker must go on to compute the same loss from the result.

        Args:
            share: This worker's rows: as many as `self.share(total)` covers.
            total: How many rows the workers have together.

        Returns:
            [total, ...] rows, on every worker.
        """
        if self.size == 1:
            return share
        return _Gather.apply(share, self, total)

    def barrier(self) -> None:
        """Wait until every worker has got here."""
        if self.size > 1:
            dist.barrier()

    def broadcast(self, value: Any) -> Any:
        """Return the leader's `value`, on every worker."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def gather_objects(self, value: Any) -> list[Any]:
        """Return each worker's `value`, in the order of the ranks, on every worker."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def synchronised(self, module: nn.Module) -> nn.Module:
        """Return `module`, wrapped so that its gradients are averaged over the workers.

        On GPUs, its batch norms take their statistics over all the workers too.
        """
        if self.size == 1:
            return module
        if self.device.type == "cuda":
            module = with_shared_batch_norm(module)
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    def align_buffers(self, module: nn.Module) -> None:
        """Give every worker's `module` the leader's batch-norm statistics, so that their embeddings agree."""
        if self.size == 1:
            return
        for buffer in module.buffers():
            if buffer.is_floating_point() and buffer.is_contiguous():
                dist.broadcast(buffer, 0)


def with_shared_batch_norm(module: nn.Module) -> nn.Module:
    """Return `module` with batch norms that span the workers, and that compute what they did before.

    torch's converter replaces any subclass with a plain norm, and so drops the activation that timm's layers hold.
    Those go through timm's converter, and any other subclass stays as it is.
    """
    timm_layers = sys.modules.get("timm.layers")  # if timm is not loaded, the module has none of its layers
    if type(module) in PLAIN_BATCH_NORMS:
        return nn.SyncBatchNorm.convert_sync_batchnorm(module)
    if timm_layers and type(module) is timm_layers.BatchNormAct2d:
        return timm_layers.convert_sync_batchnorm(module)
    for name, child in list(module._modules.items()):
        if child is not None:
            setattr(module, name, with_shared_batch_norm(child))
    return module


def is_lost_worker_error(error: Exception) -> bool:
    """Return whether `error` is what a collective operation raises once another worker is gone."""
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)  # its errors have no class of their own
    from_a_collective = from_gloo or isinstance(error, dist.DistError)
    return from_a_collective and bool(LOST_WORKER_MESSAGE.search(str(error)))


def gather(share: Tensor) -> Tensor:
    """Join the parts of a batch that the ranks of torch's default process group hold.

    A loss on the result gives DDP the gradients that one process would get from the whole batch.

    Args:
        share: This rank's [B, ...] rows. Every rank must have the same number.

    Returns:
        [ranks × B, ...] rows, in the order of the ranks. Without a process group, `share` itself.
    """
    workers = WorkerGroup.current()
    return workers.gather(share, len(share) * workers.size)


class _Gather(torch.autograd.Function):
    """An all-gather with gradients, whose backward pass sends nothing."""

    @staticmethod
    def forward(context: Any, share: Tensor, workers: WorkerGroup, total: int) -> Tensor:
        context.workers = workers
        largest_share = _divide_rounding_up(total, workers.size)
        padded = share.new_zeros(largest_share, *share.shape[1:])  # gloo needs equal shapes
        padded[: len(share)] = share
        padded_shares = [torch.empty_like(padded) for _ in range(workers.size)]
        dist.all_gather(padded_shares, padded)
        shares = []
        for rank, padded_share in enumerate(padded_shares):
            rows = WorkerGroup(workers.device, rank, workers.size).share(total)
            shares.append(padded_share[: rows.stop - rows.start])
        return torch.cat(shares)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Every worker computed the same loss, so the sum of their gradients is `size` times this worker's own.
        workers = context.workers
        return gradient[workers.share(len(gradient))] * workers.size, None, None


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
