"""The memory that checkpoints are copied into."""

import ctypes
import mmap
import threading
from collections import defaultdict

_HUGE_PAGE_BYTES = 2 << 20
_MIN_RESERVE_BYTES = 32 << 20
_MADV_FREE, _MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 8, 14, 23

Buffer = bytearray | memoryview


class Buffers:
    """Page faults are most of a large copy's time, so each checkpoint reuses the last one's memory.

    Between checkpoints the kernel may take it back, should anything else need it.
    """

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._reserve = memoryview(b"")
        self._faulting: threading.Thread | None = None
        self._is_needed = False

    def reserve(self, size: int) -> None:
        """Have a thread fault in about this much for the first checkpoint, until that begins."""
        if size >= _MIN_RESERVE_BYTES and not self._is_needed:
            self._reserve = _map(size + _HUGE_PAGE_BYTES)  # Files have headers, too.
            self._faulting = threading.Thread(target=self._fault_in, name="reserve", daemon=True)
            self._faulting.start()

    def take(self, size: int) -> Buffer:
        """Memory of exactly this size, which may hold anything."""
        if size < _HUGE_PAGE_BYTES:
            return bytearray(size)
        self._stop_faulting()
        if idle := self._idle.get(size):
            return idle.pop()
        if size > len(self._reserve):
            return _map(size)
        whole_pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory, self._reserve = self._reserve[:size], self._reserve[whole_pages:]
        return memory

    def give_back(self, memory: Buffer) -> None:
        """Any thread may call it, once nothing reads the memory any more."""
        if isinstance(memory, memoryview):
            _advise(memory, _MADV_FREE)
            self._idle[len(memory)].append(memory)

    def drop_unused(self) -> None:
        """Call after a checkpoint's copying: what it has not taken is of a size that has gone."""
        self._idle.clear()

    def _fault_in(self) -> None:
        # In small steps, as each keeps the other threads from mapping memory.
        for start in range(0, len(self._reserve), _HUGE_PAGE_BYTES):
            if self._is_needed:
                return
            part = self._reserve[start : start + _HUGE_PAGE_BYTES]
            _advise(part, _MADV_POPULATE_WRITE)
            _advise(part, _MADV_FREE)

    def _stop_faulting(self) -> None:
        """Or it would free what has been written."""
        self._is_needed = True
        if self._faulting:
            self._faulting.join()


def _map(size: int) -> memoryview:
    """It starts where a huge page does, since freeing a part of one splits it."""
    memory = memoryview(mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE))
    _advise(memory, _MADV_HUGEPAGE)
    return memory[-_address(memory) % _HUGE_PAGE_BYTES :][:size]


def _advise(memory: memoryview, advice: int) -> None:
    """Unlike `mmap.madvise`, it lets other threads run. A kernel may well refuse the advice."""
    address, size = ctypes.c_void_p(_address(memory)), ctypes.c_size_t(len(memory))
    ctypes.CDLL(None).madvise(address, size, advice)


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
