"""Locks on files and folders. The system frees them when their holder dies."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def lock(path: Path, *, shared: bool = False, timeout: float | None = None) -> int:
    """Lock `path`, and give the descriptor whose closing unlocks it.

    An exclusive lock makes a missing file. Raises `BlockingIOError` after `timeout` seconds.
    """
    try:
        import fcntl  # Not at the top, since the client imports this module on Windows too.
    except ImportError:
        raise OSError(errno.ENOSYS, "this system has no file locks", str(path)) from None
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if timeout is None else fcntl.LOCK_NB)
    flags = os.O_RDONLY if shared or path.is_dir() else os.O_RDWR | os.O_CREAT
    descriptor = os.open(path, flags, 0o600)
    deadline = time.monotonic() + (timeout or 0)
    try:
        while True:
            try:
                fcntl.flock(descriptor, mode)
                return descriptor
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.01)
    except BaseException:
        os.close(descriptor)
        raise


@contextmanager
def locked(path: Path, *, shared: bool = False, timeout: float | None = None) -> Iterator[None]:
    descriptor = lock(path, shared=shared, timeout=timeout)
    try:
        yield
    finally:
        os.close(descriptor)
