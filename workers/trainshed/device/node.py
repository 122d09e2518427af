"""A node's folder: a bounded cache, and a folder for each running attempt.

All the node's devices share it, and so may other machines, as with home folders on NFS. Locks may
not reach those, so an attempt's folder says whose it is, and shows that it is still in use.
"""

import hashlib
import os
import secrets
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from trainshed_core.locks import locked

DEFAULT_CACHE_BYTES = 20 * 2**30
ABANDONED_SECONDS = 3600
"""How long another host's folder must lie untouched before it is removed."""
_HOLDS = "holds"
_BEGAN = "began"


@cache
def host_id() -> str:
    """The same for processes that see each other's pids: one machine, boot and container."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot}{Path('/proc/self/ns/pid').readlink()}".encode()).hexdigest()[:8]


class Hold:
    """One device's claim on an attempt's folder, whose name ends with the `host_id`."""

    def __init__(self, node: Path, folder: Path) -> None:
        self._folder = folder
        self._file = folder / _HOLDS / f"{_identity(os.getpid())}-{secrets.token_hex(4)}"
        node.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(node / "lock"):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.touch()
            if not (folder / _BEGAN).exists():
                (folder / _BEGAN).touch()

    def renew(self) -> None:
        with suppress(OSError):
            os.utime(self._folder)

    def release(self) -> None:
        self._file.unlink(missing_ok=True)


def tidy(node: Path) -> None:
    """Remove the attempts' folders that no device holds, and the cache's oldest past its size."""
    if not node.exists():
        return
    limit = int(os.environ.get("TRAINSHED_CACHE_BYTES") or DEFAULT_CACHE_BYTES)
    with locked(node / "lock"):
        in_use_since = time.time()
        for folder in node.glob("attempts/*"):
            with suppress(FileNotFoundError):
                if _is_held(folder):
                    in_use_since = min(in_use_since, (folder / _BEGAN).stat().st_mtime)
                else:
                    remove(folder)
        entries = []
        for entry in (*node.glob("cache/*"), *node.glob("members/*/*")):
            with suppress(OSError, RecursionError):  # A member's may hold anything.
                status = entry.lstat()
                used = status.st_mtime if _is_folder(entry) else status.st_atime
                entries.append((used, _size(entry), entry))
        excess = sum(size for _, size, _ in entries) - limit
        for used, size, entry in sorted(entries):
            # Attempts hold hard links to files, but read folders where they lie.
            if excess > 0 and (used < in_use_since or not _is_folder(entry)):
                if _is_folder(entry):  # Or a job that starts now would find half of it.
                    with suppress(OSError):
                        entry = entry.rename(entry.with_name(f"evicted-{secrets.token_hex(8)}"))
                remove(entry)
                excess -= size


def remove(path: Path) -> None:
    if _is_folder(path):
        with suppress(RecursionError):
            shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _is_held(folder: Path) -> bool:
    if not folder.name.endswith(f"-{host_id()}"):
        return time.time() - folder.stat().st_mtime < ABANDONED_SECONDS
    holders = (hold.name.rpartition("-")[0] for hold in folder.glob(f"{_HOLDS}/*"))
    return any(holder == _identity(int(holder.partition("-")[0])) for holder in holders)


def _identity(pid: int) -> str | None:
    """A live process's pid and start, which no later process with that pid shares."""
    with suppress(FileNotFoundError, ProcessLookupError):
        # The start is in ticks since boot. psutil gives a date, which moves when the clock is set.
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        if state != b"Z":
            return f"{pid}-{int(fields[18])}"
    return None


_folder_sizes: dict[tuple[Path, int], int] = {}


def _size(entry: Path) -> int:
    status = entry.lstat()
    if not _is_folder(entry):
        return status.st_size
    # A finished entry never changes, and may hold a million images: walk it once.
    key = (entry, status.st_ino)
    if key not in _folder_sizes:
        _folder_sizes[key] = sum(path.lstat().st_size for path in entry.rglob("*"))
    return _folder_sizes[key]
