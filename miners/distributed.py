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

# What NCCL and Gloo say once another worker is gone. Their other errors would only come again.
PEER_IS_GONE = re.compile(
    r"gloo/transport|ncclRemoteError|remote process|timed? ?out|was aborted|broken pipe"
    r"|connection (reset|closed|refused|abort)",
    re.IGNORECASE,
)
PLAIN_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class WorkerGroup:
    """This worker's place among them all. Alone, each method does nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def single(cls, use_gpu: bool = True) -> WorkerGroup:
        return cls(torch.device("cuda" if use_gpu and torch.cuda.is_available() else "cpu"))

    @classmethod
    def current(cls) -> WorkerGroup:
        """This process in the default process group, if there is one."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls(torch.device("cpu"))
        # A group that was made without naming a backend calls itself "undefined", but its config has the names.
        on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else "cpu"
        return cls(torch.device(device), dist.get_rank(), dist.get_world_size())

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @contextmanager
    def meeting_at(self, url: str | None, backend: str, timeout: timedelta | None = None) -> Iterator[None]:
        """Form the process group through `url`. With None, the launcher has formed it."""
        if url and self.size > 1:
            dist.init_process_group(backend, url, timeout, rank=self.rank, world_size=self.size)
        yield  # after an error the group stays up, so that the others do not fail with errors of their own
        if url and self.size > 1:
            dist.destroy_process_group()

    def share(self, total: int) -> slice:
        """This worker's part of `total` items. The first workers get the spare ones."""
        return slice(-(-total * self.rank // self.size), -(-total * (self.rank + 1) // self.size))

    def gather(self, share: Tensor, total: int) -> Tensor:
        """Every worker's `share`, in order, with gradients."""
        return share if self.size == 1 else _Gather.apply(share, self, total)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()

    def broadcast(self, value: Any) -> Any:
        """The first worker's `value`, on every worker."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def gather_objects(self, value: Any) -> list[Any]:
        """Each worker's `value`, in order, on every worker."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def synchronised(self, module: nn.Module) -> nn.Module:
        """`module`, with its gradients averaged over the workers. On GPUs, batch norm spans them too."""
        if self.size == 1:
            return module
        if self.device.type == "cuda":
            module = with_shared_batch_norm(module)
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    def align_buffers(self, module: nn.Module) -> None:
        """Give every worker the first one's batch-norm statistics, so that their embeddings agree."""
        for buffer in module.buffers() if self.size > 1 else ():
            if buffer.is_floating_point() and buffer.is_contiguous():
                dist.broadcast(buffer, 0)


def with_shared_batch_norm(module: nn.Module) -> nn.Module:
    """Return `module` with batch norms that span the workers, and that compute what they did before.

    torch's converter replaces any subclass with a plain norm, and so drops the activation that timm's layers hold.
    Those go through timm's converter, and any other subclass stays as it is.
    """
    timm_layers = sys.modules.get("timm.layers")
    if type(module) in PLAIN_BATCH_NORMS:
        return nn.SyncBatchNorm.convert_sync_batchnorm(module)
    if timm_layers and type(module) is timm_layers.BatchNormAct2d:
        return timm_layers.convert_sync_batchnorm(module)
    for name, child in list(module._modules.items()):
        if child is not None:
            setattr(module, name, with_shared_batch_norm(child))
    return module


def is_lost_worker_error(error: Exception) -> bool:
    """Whether this is what a collective raises once another worker is gone. Gloo's error has no class of its own."""
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    from_a_collective = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))
    return from_a_collective and bool(PEER_IS_GONE.search(str(error)))


def gather(share: Tensor) -> Tensor:
    """Every rank's equal share of a batch, in order. A loss on the result gives DDP the gradients of one process."""
    workers = WorkerGroup.current()
    return workers.gather(share, len(share) * workers.size)


class _Gather(torch.autograd.Function):
    """Every worker goes on to compute the same loss, so the sum of their gradients is `size` times its own."""

    @staticmethod
    def forward(context: Any, share: Tensor, workers: WorkerGroup, total: int) -> Tensor:
        context.workers = workers
        padded = share.new_zeros(-(-total // workers.size), *share.shape[1:])  # gloo needs equal shapes
        padded[: len(share)] = share
        parts = [torch.empty_like(padded) for _ in range(workers.size)]
        dist.all_gather(parts, padded)
        spans = [WorkerGroup(workers.device, rank, workers.size).share(total) for rank in range(workers.size)]
        return torch.cat([part[: span.stop - span.start] for part, span in zip(parts, spans, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[context.workers.share(len(gradient))] * context.workers.size, None, None
