"""Memory that the ranks on one host share, and a barrier that orders their use of it.

Both are unnamed files, which a rank opens through its owner's entry in /proc. So /dev/shm sets no
limit on their size, and nothing is left of them when the ranks end, however they end.
"""

import ctypes
import mmap
import os
import select
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

SPIN_SECONDS = 0.02
"""Ranks mostly arrive within this of each other. One that sleeps comes back to a cold core."""

WRITE_BYTES = 256 << 10
"""Up to the size of a core's own cache, libc copies without first fetching what it overwrites."""

Address = tuple[int, int, int]
"""A process, one of its descriptors, and that file's inode."""


class PeerLostError(ConnectionError):
    """Another rank has gone."""


class Segment:
    def __init__(self, memory: mmap.mmap, rounds: list[tuple[int, int]]) -> None:
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self._rounds = []
        for outgoing, incoming in rounds:
            readable = select.poll()
            readable.register(incoming, select.POLLIN)
            self._rounds.append((outgoing, incoming, readable))
        os.register_at_fork(after_in_child=self._close_pipes)

    def close(self) -> None:
        self._close_pipes()
        del self.bytes

    def _close_pipes(self) -> None:
        """Also runs after a fork: a data loader must not keep a dead rank's pipes open."""
        for outgoing, incoming, _ in self._rounds:
            os.close(outgoing)
            os.close(incoming)
        self._rounds = []

    def barrier(self) -> None:
        """Wait for all ranks. In round k, each tells the one 2^k places on that it has come.

        Pipes serve as the semaphores because they also tell a waiting rank that its peer has died.
        """
        for outgoing, incoming, readable in self._rounds:
            try:
                os.write(outgoing, b".")
            except BrokenPipeError:
                raise PeerLostError("another rank on this node has ended") from None
            until = perf_counter() + SPIN_SECONDS
            while not readable.poll(0) and perf_counter() < until:
                os.sched_yield()
            if not os.read(incoming, 1):
                raise PeerLostError("another rank on this node has ended")


def publish(shared: torch.Tensor, source: torch.Tensor) -> None:
    """Copy into shared memory. Where a peer has it cached, this is four times as fast as torch."""
    if source.dtype != shared.dtype or source.shape != shared.shape or not source.is_contiguous():
        shared.copy_(source)
        return
    target, origin, size = shared.data_ptr(), source.data_ptr(), shared.nbytes
    for start in range(0, size, WRITE_BYTES):
        ctypes.memmove(target + start, origin + start, min(WRITE_BYTES, size - start))


def open_segment(
    rank: int, ranks: int, gather: Callable[[Any], list[Any]], size: int
) -> Segment | None:
    """Every rank must call it. All get None if any cannot have the memory."""
    distances = [2**k for k in range((ranks - 1).bit_length())]
    with ExitStack() as lent, ExitStack() as kept:
        pipes = [os.pipe() for _ in distances]
        for incoming, outgoing in pipes:
            kept.callback(os.close, incoming)
            lent.callback(os.close, outgoing)
        offer = {"pipes": [_address(outgoing) for _, outgoing in pipes], "memory": None}
        if rank == 0 and (created := _create(size)) is not None:
            lent.callback(os.close, created)
            offer["memory"] = _address(created)  # type: ignore[assignment]
        offers = gather(offer)
        if offers[0]["memory"] is None:
            return None

        rounds, memory = [], None
        try:
            for k, distance in enumerate(distances):
                outgoing = _open(offers[(rank + distance) % ranks]["pipes"][k], os.O_WRONLY)
                kept.callback(os.close, outgoing)
                rounds.append((outgoing, pipes[k][0]))
            descriptor = _open(offers[0]["memory"], os.O_RDWR)
            lent.callback(os.close, descriptor)
            memory = mmap.mmap(descriptor, size)
        except OSError:
            pass  # Another container on this host, say.
        if any(gather(memory is None)) or memory is None:
            return None
        kept.pop_all()
        return Segment(memory, rounds)


def _create(size: int) -> int | None:
    if not hasattr(os, "memfd_create"):
        return None
    descriptor = None
    try:
        descriptor = os.memfd_create("trainshed-sync")
        # Claimed now, a shortage is an error here rather than a bus error in some later update.
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        if descriptor is not None:
            os.close(descriptor)
        return None
    return descriptor


def _address(descriptor: int) -> Address:
    return os.getpid(), descriptor, os.fstat(descriptor).st_ino


def _open(address: Address, flags: int) -> int:
    process, descriptor, inode = address
    path = Path(f"/proc/{process}/fd/{descriptor}")
    if path.stat().st_ino != inode:
        raise FileNotFoundError(path)  # The same process id in another namespace.
    return os.open(path, flags)
