"""The workers of one run. This is the only file that touches `torch.distributed`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class Peers:
    """This worker's place among them all. Alone, each method does nothing."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    def alone(cls, use_gpu: bool = True) -> Peers:
        return cls(torch.device("cuda" if use_gpu and torch.cuda.is_available() else "cpu"))

    @classmethod
    def current(cls) -> Peers:
        """This process in the default process group, if there is one."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls(torch.device("cpu"))
        device = torch.device("cuda", torch.cuda.current_device()) if "nccl" in dist.get_backend() else "cpu"
        return cls(torch.device(device), dist.get_rank(), dist.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def meeting_at(self, url: str | None, backend: str) -> Iterator[None]:
        """Form the process group through `url`. With None, the launcher has formed it."""
        if url and self.count > 1:
            dist.init_process_group(backend, url, rank=self.rank, world_size=self.count)
        yield  # after an error the group stays up, so that the others do not fail with errors of their own
        if url and self.count > 1:
            dist.destroy_process_group()

    def share(self, total: int) -> slice:
        """This worker's part of `total` items. The first workers get the spare ones."""
        return slice(-(-total * self.rank // self.count), -(-total * (self.rank + 1) // self.count))

    def gather(self, share: Tensor, total: int) -> Tensor:
        """Every worker's `share`, in order, with gradients."""
        return share if self.count == 1 else _Gather.apply(share, self, total)

    def wait(self) -> None:
        if self.count > 1:
            dist.barrier()

    def leaders(self, value: Any) -> Any:
        """The first worker's `value`, on every worker."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def synchronised(self, module: nn.Module) -> nn.Module:
        """`module`, with its gradients averaged over the workers. On GPUs, batch norm spans them too."""
        if self.count == 1:
            return module
        if self.device.type == "cuda":
            module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    def align_buffers(self, module: nn.Module) -> None:
        """Give every worker the first one's batch-norm statistics, so that their embeddings agree."""
        for buffer in module.buffers() if self.count > 1 else ():
            if buffer.is_floating_point() and buffer.is_contiguous():
                dist.broadcast(buffer, 0)


def is_a_peers_fault(error: Exception) -> bool:
    """Whether this is what a collective raises once another worker is gone. Gloo's error has no class of its own."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))


def gather(share: Tensor) -> Tensor:
    """Every rank's equal share of a batch, in order. A loss on the result gives DDP the gradients of one process."""
    peers = Peers.current()
    return peers.gather(share, len(share) * peers.count)


class _Gather(torch.autograd.Function):
    """Every worker goes on to compute the same loss, so the sum of their gradients is `count` times its own."""

    @staticmethod
    def forward(context: Any, share: Tensor, peers: Peers, total: int) -> Tensor:
        context.peers = peers
        padded = share.new_zeros(-(-total // peers.count), *share.shape[1:])  # gloo needs equal shapes
        padded[: len(share)] = share
        parts = [torch.empty_like(padded) for _ in range(peers.count)]
        dist.all_gather(parts, padded)
        spans = [Peers(peers.device, rank, peers.count).share(total) for rank in range(peers.count)]
        return torch.cat([part[: span.stop - span.start] for part, span in zip(parts, spans, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[context.peers.share(len(gradient))] * context.peers.count, None, None
