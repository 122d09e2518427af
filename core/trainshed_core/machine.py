"""What this machine lets us use: cores and memory within their limits, and room on its disks."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
MIN_FREE_BYTES = 16 * 2**20
"""A disk with less counts as full. A disk under 64 MiB needs a quarter of its size."""
AMPLE_BYTES = 2**30
"""A disk with less is nearly full. A disk under 4 GiB needs a quarter of its size."""
IS_FULL = "is full; free some space"
"""How the problem of a full disk ends."""
_CGROUPS = Path("/sys/fs/cgroup")
_OUR_CGROUPS = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """The cores that this process's affinity and CPU quota allow. Part of one counts as one."""
    limits = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No such file, or "max" for no limit.
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    limits.append(quota // period)
    return max(1, min(limits))


def usable_memory_bytes() -> int:
    """The machine's memory, or less if a container or a batch system limits this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def disk_problem(folder: Path, *, write: bool = True) -> str | None:
    """Why files cannot be stored in `folder`, with the remedy, or None if they can.

    Without `write` it leaves the disk at rest, and misses a spent quota. The folder need not exist.
    """
    full = f"the disk of {folder} {IS_FULL}"
    try:
        folder = _nearest(folder)
        total, _, free = shutil.disk_usage(folder)
        if write or not os.access(folder, os.W_OK):
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"probe")
                os.fsync(file.fileno())
    except OSError as error:
        if error.errno in NO_ROOM:
            return full
        return f"{folder} cannot be written to ({error.strerror}); mount it or make it writable"
    return full if free < min(MIN_FREE_BYTES, total // 4) else None


def is_nearly_full(folder: Path) -> bool:
    total, _, free = shutil.disk_usage(_nearest(folder))
    return free < min(AMPLE_BYTES, total // 4)


def _nearest(folder: Path) -> Path:
    """The folder itself, or the nearest above it that exists."""
    return next(path for path in (folder, *folder.parents) if path.exists())


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in version 1 or 2."""
    with suppress(OSError):
        for line in _OUR_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / part for part in (group, *group.parents))
