"""The memory that checkpoints are copied into."""

import mmap
from collections import defaultdict
from contextlib import suppress

_HUGE_PAGE_BYTES = 2 << 20

Buffer = bytearray | mmap.mmap


class Buffers:
    """Page faults are most of a large copy's time, so each checkpoint reuses the last one's memory.

    Between checkpoints the kernel may take it back, should anything else need it.
    """

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def take(self, size: int) -> Buffer:
        """Memory of exactly this size, which may hold anything."""
        if size < _HUGE_PAGE_BYTES:
            return bytearray(size)
        if idle := self._idle.get(size):
            return idle.pop()
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(OSError):  # Not every kernel has huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def give_back(self, memory: Buffer) -> None:
        """Any thread may call it, once nothing reads the memory any more."""
        if isinstance(memory, mmap.mmap):
            with suppress(OSError):
                memory.madvise(mmap.MADV_FREE)
            self._idle[len(memory)].append(memory)

    def drop_unused(self) -> None:
        """Call after a checkpoint's copying: what it has not taken is of a size that has gone."""
        self._idle.clear()
