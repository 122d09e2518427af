"""A lock for one process at a time, also where several machines share the file, as on NFS.

There `flock` may reach other machines, or only this one, depending on how each has mounted the
folder. So the holder also names its machine in a second file, which it touches every second.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainshed_core.locks import lock, locked

MOUNTS = Path("/proc/self/mountinfo")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
HEARTBEAT_SECONDS = 1.0
EXPIRY_SECONDS = 10.0
"""Another machine's record that stays untouched for this long is that of a dead process."""

_NETWORK_TYPES = (
    *("9p", "afs", "beegfs", "ceph", "cifs", "fuse.", "gfs2", "gpfs", "lustre", "nfs", "ocfs2"),
    *("panfs", "smb", "vboxsf", "virtiofs", "wekafs"),
)


def is_network_folder(folder: Path) -> bool:
    """Whether an existing folder is on a file system that several machines may have mounted."""
    device = folder.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    # proc_pid_mountinfo(5): the third field is the device, and the type follows a lone hyphen.
    return any(
        mount.split()[2] == number and mount.partition(" - ")[2].startswith(_NETWORK_TYPES)
        for mount in MOUNTS.read_text(errors="replace").splitlines()
    )


class _Holder(NamedTuple):
    boot_id: str
    host: str
    touched: int


class FileLock:
    """The system frees it when the process dies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._record = path.with_name(f"{path.name}.holder")
        self._boot_id = ""
        self._released = threading.Event()
        self.descriptor: int | None = None

    def acquire(self, patience_seconds: float) -> bool:
        """Take the lock, waiting this long for a process of this machine to let go."""
        try:
            self.descriptor = lock(self._path, timeout=patience_seconds)
        except BlockingIOError:
            return False
        if self._write_record():
            return True
        self.release()
        return False

    def release(self) -> None:
        self._released.set()
        with suppress(OSError):
            if self._boot_id and not self.is_lost():
                self._record.unlink()
        descriptor, self.descriptor, self._boot_id = self.descriptor, None, ""
        if descriptor is not None:
            os.close(descriptor)

    def is_lost(self) -> bool:
        """Whether another machine took the lock while this process stood still."""
        holder = self._holder()
        return holder is not None and holder.boot_id != self._boot_id

    def is_held_here(self) -> bool:
        """Whether a process of this machine has the lock. It takes the lock for an instant."""
        try:
            with locked(self._path, shared=True, timeout=0):
                return False
        except BlockingIOError:
            return not self.other_host()
        except OSError:
            return False

    def other_host(self) -> str | None:
        """The name of the machine that took the lock last, if that is another one."""
        holder = self._holder()
        if holder is None or holder.boot_id == BOOT_ID.read_text().strip():
            return None
        return holder.host or "another machine"

    def is_held_elsewhere(self) -> bool:
        """Whether another machine has the lock. After a crash there, it takes `EXPIRY_SECONDS`."""
        if not self.other_host() or not is_network_folder(self._path.parent):
            return False
        first, give_up = self._holder(), time.monotonic() + EXPIRY_SECONDS
        while (holder := self._holder()) == first and time.monotonic() < give_up:
            time.sleep(HEARTBEAT_SECONDS / 10)
        return holder not in (None, first)

    def _write_record(self) -> bool:
        if self._holder():
            if self.is_held_elsewhere():
                return False
            self._record.unlink(missing_ok=True)
        boot_id = BOOT_ID.read_text().strip()
        try:
            with self._record.open("x") as file:  # Of machines that start together, one succeeds.
                file.write(f"{boot_id} {socket.gethostname()}")
        except FileExistsError:
            return False
        self._boot_id, self._released = boot_id, threading.Event()
        if is_network_folder(self._path.parent):
            threading.Thread(target=self._beat, args=[self._released], daemon=True).start()
        return True

    def _beat(self, released: threading.Event) -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                if not self.is_lost():
                    os.utime(self._record)

    def _holder(self) -> _Holder | None:
        try:
            with self._record.open() as file:  # Opening a file makes NFS drop what it has cached.
                boot_id, _, host = file.read().partition(" ")
                return _Holder(boot_id, host, os.fstat(file.fileno()).st_mtime_ns)
        except OSError:
            return None
