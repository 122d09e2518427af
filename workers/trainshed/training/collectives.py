"""The ranks of one attempt: how they meet, and how they pass values to each other."""

import os
import zlib
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from trainshed.training.kernels import fast_paths_allowed
from trainshed.training.packing import from_bytes, to_bytes
from trainshed.training.segment import PeerLostError, Segment, open_segment
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec

FAILING = "run.fail"
"""The place of a rank that is about to fail the job."""

_MESSAGE_BYTES = 64 << 20
_SHARED_NUMBERS = 1024
_SHARED_BYTES = 256 << 10


class Stopwatch:
    """Adds up the time spent inside it. It may be entered again from within."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._entered = perf_counter()

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.seconds += perf_counter() - self._entered


class Collectives:
    """All ranks must call the same methods in the same order. One rank needs no process group.

    CPU ranks on one host pass small messages through shared memory, and the rest through gloo.
    """

    def __init__(self, rank: int, size: int, device: torch.device, *, one_host: bool) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.waiting = Stopwatch()
        """The time that this rank has spent on the others."""
        self._segment: Segment | None = None
        self._may_share = size > 1 and one_host and device.type == "cpu" and fast_paths_allowed()
        table_bytes = 8 * size * _SHARED_NUMBERS
        if segment := self.open_segment(2 * (table_bytes + _SHARED_BYTES)):
            # Two halves take turns, so a quick rank does not overwrite what a slow one still reads.
            tables, self._staging = segment.bytes.view(2, -1).split([table_bytes, _SHARED_BYTES], 1)
            self._tables = tables.view(torch.float64).view(2, size, -1).numpy()
            self._segment, self._turn = segment, 0

    def alone(self) -> "Collectives":
        """For this rank by itself, as if the job had one device."""
        return Collectives(0, 1, self.device, one_host=True)

    def open_segment(self, size: int) -> Segment | None:
        """Memory that all ranks share; None, on all of them, where there can be none."""
        return open_segment(self.rank, self.size, self.gather, size) if self._may_share else None

    def sum(self, values: Sequence[float]) -> list[float]:
        """Each value summed over the ranks, on the host and in double precision."""
        if self.size == 1:
            return list(values)
        with self.waiting:
            if self._segment and len(values) <= _SHARED_NUMBERS:
                self._turn ^= 1
                table = self._tables[self._turn, :, : len(values)]
                table[self.rank] = values
                self._segment.barrier()
                return [sum(column) for column in table.T.tolist()]
            tensor = torch.tensor(values, dtype=torch.float64)
            dist.all_reduce(tensor)
            return tensor.tolist()

    def gather_number(self, value: float) -> list[float]:
        """Every rank's number, in rank order."""
        return self.sum([value if rank == self.rank else 0.0 for rank in range(self.size)])

    def sum_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            with self.waiting:
                dist.all_reduce(total)
        return total

    def gather(self, value: Any, where: str = "a shared value") -> list[Any]:
        """Every rank's value, in rank order. A value is whatever `packing` can store."""
        if self.size == 1:
            return [value]
        data = to_bytes(value, where)
        sizes = [int(size) for size in self.gather_number(len(data))]
        mine = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in sizes]
        with self.waiting:
            dist.all_gather(parts, mine)
        return [from_bytes(p[:n].numpy().tobytes()) for p, n in zip(parts, sizes, strict=True)]

    def differs(self, text: str, flag: bool = False) -> tuple[bool, bool]:
        """Whether the ranks have different texts, and whether any has raised its flag."""
        # Numbers are all the same only if their squares' mean is the square of their mean.
        code = zlib.crc32(text.encode()) >> 12
        flags, codes, squares = self.sum([flag, code, code**2])
        return (codes, squares) != (self.size * code, self.size * code**2), flags > 0

    def check_in(self, place: str, flag: bool = False) -> bool:
        """Wait for the other ranks, and return whether any has raised its flag.

        Job code may lead ranks to different places. As all check-ins are of one size, they then
        meet all the same, and raise an error that says where each one is.
        """
        if self.size == 1:
            return flag
        apart, flagged = self.differs(place, flag)
        if not apart:
            return flagged
        places = self.gather(place)
        if place == FAILING:
            return flagged
        if FAILING in places:
            raise PeerLostError("another rank has failed the job")
        other = next(rank for rank, theirs in enumerate(places) if theirs != places[0])
        raise JobError(
            f"the ranks took different branches: rank 0 is at {places[0]}, and rank {other} is at "
            f"{places[other]}. Decide by a value that all ranks share, such as the iteration, "
            "run.loss or the result of run.sum_over_ranks"
        )

    @torch.no_grad()
    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite the tensors with rank 0's, many in one message."""
        if self.size == 1:
            return
        with self.waiting:
            for device in dict.fromkeys(tensor.device for tensor in tensors):
                message: list[torch.Tensor] = []
                size = 0
                for tensor in tensors:
                    if tensor.device == device and tensor.numel():
                        message.append(tensor.data)
                        size += tensor.nbytes
                    if size >= _MESSAGE_BYTES:
                        self._broadcast_message(message)
                        message, size = [], 0
                if message:
                    self._broadcast_message(message)

    def _broadcast_message(self, tensors: list[torch.Tensor]) -> None:
        sizes = [-(-tensor.nbytes // 16) * 16 for tensor in tensors]  # So that any type is aligned.
        segment = self._segment if sum(sizes) <= _SHARED_BYTES else None
        if segment:
            self._turn ^= 1
            message = self._staging[self._turn, : sum(sizes)]
        else:
            message = tensors[0].new_empty(sum(sizes), dtype=torch.uint8)
        places = [
            part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for part, tensor in zip(message.split(sizes), tensors, strict=True)
        ]
        if self.rank == 0:
            for place, tensor in zip(places, tensors, strict=True):
                place.copy_(tensor)
        if segment:
            segment.barrier()
        else:
            dist.broadcast(message, 0)
        if self.rank != 0:
            for place, tensor in zip(places, tensors, strict=True):
                # An expanded tensor has one place in memory for a whole axis.
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor[once].copy_(place[once])

    def finish(self) -> None:
        """Call before the process exits, which would cut off what its GPU still owes others."""
        if self.size > 1 and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            self.check_in("the end of the attempt")


def join(spec: AttemptSpec, config: JobConfig) -> Collectives:
    """Wait for the other ranks."""
    device = torch.device(spec.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if spec.world_size > 1:
        # The service's watchdog ends a frozen gang, and says more about it than a timeout would.
        timeout = timedelta(seconds=min((config.stall_timeout_seconds or 2e6) + 600, 2e6))
        if spec.rendezvous is None:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ[name] = config.environment.vars.get(name, "lo")
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        # Beside NCCL, gloo carries what the host knows already, so reading that waits for no GPU.
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=_store(spec, timeout),
            rank=spec.rank,
            world_size=spec.world_size,
            timeout=timeout,
        )
    return Collectives(spec.rank, spec.world_size, device, one_host=spec.rendezvous is None)


def _store(spec: AttemptSpec, timeout: timedelta) -> Store:
    if spec.rendezvous is None:
        return FileStore(str(Path(spec.work_dir, "rendezvous")), spec.world_size)
    return TCPStore(
        spec.rendezvous.host,
        spec.rendezvous.port,
        spec.world_size,
        is_master=spec.rank == 0,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=spec.rendezvous.listen_fd,
    )
