"""The ranks of one attempt: how they meet, and how they pass values to each other."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from trainshed.training.packing import from_bytes, to_bytes
from trainshed_core.protocol import AttemptSpec

_BROADCAST_BYTES = 64 << 20


class PeerLostError(ConnectionError):
    """Another rank has gone."""


@dataclass(frozen=True, slots=True)
class Group:
    """All ranks must call the same methods in the same order. One rank needs no process group."""

    rank: int
    size: int
    device: torch.device
    one_host: bool

    def sum(self, values: Sequence[float]) -> list[float]:
        """Each value summed over the ranks, on the host and in double precision."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def sum_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            dist.all_reduce(total)
        return total

    def gather(self, value: Any, where: str = "a shared value") -> list[Any]:
        """Every rank's value, in rank order. A value is whatever `packing` can store."""
        if self.size == 1:
            return [value]
        data = to_bytes(value, where)
        sizes = [int(size) for size in self.sum(self.one_hot(len(data)))]
        mine = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in sizes]
        dist.all_gather(parts, mine)
        return [from_bytes(p[:n].numpy().tobytes()) for p, n in zip(parts, sizes, strict=True)]

    def one_hot(self, value: float) -> list[float]:
        """`value` in this rank's place, so that the sum over ranks lists every rank's value."""
        return [value if rank == self.rank else 0.0 for rank in range(self.size)]

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite the tensors with rank 0's, many in one message."""
        if self.size > 1 and tensors:
            detached = [tensor.detach() for tensor in tensors]
            dist._broadcast_coalesced(dist.group.WORLD, detached, _BROADCAST_BYTES, 0)  # type: ignore[attr-defined,arg-type]


def join(spec: AttemptSpec, stall_timeout_seconds: float) -> Group:
    """Wait for the other ranks."""
    device = torch.device(spec.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    group = Group(spec.rank, spec.world_size, device, one_host=spec.rendezvous is None)
    if group.size == 1:
        return group
    # The service's watchdog ends a frozen gang, and says more about it than a timeout here would.
    timeout = timedelta(seconds=min(stall_timeout_seconds + 600, 2_000_000))
    store: Store
    if spec.rendezvous is None:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        store = FileStore(str(Path(spec.work_dir, "rendezvous")), group.size)
    else:
        store = TCPStore(
            spec.rendezvous.host,
            spec.rendezvous.port,
            group.size,
            is_master=group.rank == 0,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=spec.rendezvous.listen_fd,
        )
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    # Beside NCCL, gloo carries what the host knows already, so that reading it waits for no GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=group.rank, world_size=group.size, timeout=timeout
    )
    return group
