"""Work that a node does once and keeps: downloads, unpacked archives, decoded data."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from trainshed.device.node import host_id
from trainshed_core.locks import locked

_FORMAT = 7
"""Raise it when what an entry holds changes, so that old entries are not read."""
_UPLOAD_FOLDER = re.compile(r"/uploads/[0-9a-f]{64}$")


def is_upload(file: Path) -> bool:
    return _UPLOAD_FOLDER.search(str(file.parent)) is not None


def fingerprint(file: Path) -> tuple[str | int, ...]:
    """Changes when the file does, and costs no read of it."""
    status = file.stat()
    # An upload has another path in each attempt, but its folder is named for its content.
    if is_upload(file):
        return file.parent.name, file.suffix, status.st_size
    return str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns


def cached(cache_dir: Path, kind: str, key: object, fill: Callable[[Path], object]) -> Path:
    """The folder that `fill` has filled for this key, now or earlier.

    Of the ranks that ask at once, one fills it and the others wait. Each entry is one top-level
    folder of `cache_dir`, which appears whole and is touched when it is used, so that the device
    can evict the oldest.
    """
    digest = hashlib.sha256(ascii((_FORMAT, key)).encode()).hexdigest()[:32]
    entry = cache_dir / f"{kind}-{digest}"
    if not entry.exists():
        workshop = entry.with_suffix(".making")
        workshop.mkdir(parents=True, exist_ok=True)
        os.utime(workshop)
        with locked(workshop):
            if not entry.exists():
                _make(workshop, fill, entry)
    os.utime(entry)
    return entry


def _make(workshop: Path, fill: Callable[[Path], object], entry: Path) -> None:
    """The lock does not reach other machines that share the cache, so each makes its own."""
    partial = workshop / f"partial-{host_id()}"
    shutil.rmtree(partial, ignore_errors=True)  # Left by a process that was killed.
    partial.mkdir()
    try:
        fill(partial)
        partial.rename(entry)
    except OSError:
        if not entry.exists():
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
