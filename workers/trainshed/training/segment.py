"""Memory that the ranks on one host share, and a barrier that orders their use of it.

Both are unnamed files, so /dev/shm sets no limit on their size, and nothing is left of them when
the ranks end, however they end. Ranks hand them to each other over Unix sockets, since fenced ones
cannot look into each other's entries in /proc.
"""

import ctypes
import mmap
import os
import select
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

SPIN_SECONDS = 0.02
"""Ranks mostly arrive within this of each other. One that sleeps comes back to a cold core."""

WRITE_BYTES = 256 << 10
"""Up to the size of a core's own cache, libc copies without first fetching what it overwrites."""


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
        # Each is a rank, the place of the descriptor among those that it gets, and the descriptor.
        parcels = [((rank - d) % ranks, k, pipes[k][1]) for k, d in enumerate(distances)]
        if rank == 0 and (created := _create(size)) is not None:
            lent.callback(os.close, created)
            parcels += [(peer, len(distances), created) for peer in range(ranks)]
        received = _exchange(parcels, gather)
        for k, descriptor in received.items():
            (kept if k < len(distances) else lent).callback(os.close, descriptor)

        memory = None
        if len(received) > len(distances):
            with suppress(OSError):
                memory = mmap.mmap(received[len(distances)], size)
        if any(gather(memory is None)) or memory is None:
            return None
        kept.pop_all()
        return Segment(memory, [(received[k], incoming) for k, (incoming, _) in enumerate(pipes)])


def _exchange(
    parcels: list[tuple[int, int, int]], gather: Callable[[Any], list[Any]]
) -> dict[int, int]:
    """Send each descriptor to its rank. Gives those that have come here, by their places."""
    with ExitStack() as stack:
        box = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        box.setblocking(False)
        folder = ""
        with suppress(OSError):
            folder = str(Path(stack.enter_context(TemporaryDirectory())).resolve())
            box.bind(_socket_in(folder, stack))
        folders = gather(folder)
        for peer, place, descriptor in parcels:
            with suppress(OSError):  # The peer is in another container on this host, say.
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor)
                box.sendmsg([bytes([place])], [rights], 0, _socket_in(folders[peer], stack))
        gather(None)  # All is sent.
        received = {}
        with suppress(BlockingIOError):
            while True:
                data, descriptors, *_ = socket.recv_fds(box, 1, 1)
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                    received[data[0]] = descriptor
        return received


def _socket_in(folder: str, stack: ExitStack) -> str:
    """A path that fits in a socket's 107 bytes, however long the folder's is."""
    descriptor = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    return f"/proc/self/fd/{descriptor}/socket"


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
