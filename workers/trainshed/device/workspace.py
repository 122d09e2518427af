"""A node's folder: a bounded cache of stored files, and a folder for each running attempt.

All the node's devices share it, and agree through file locks.
"""

import hashlib
import os
import secrets
import shutil
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO

from trainshed_core.errors import JobError
from trainshed_core.launch import Damaged, Folders, Input
from trainshed_core.locks import lock, locked
from trainshed_core.protocol import FileInfo
from trainshed_core.storage import CHUNK_BYTES, Storage, link_or_copy

DEFAULT_CACHE_BYTES = 20 * 2**30
MAX_ARTIFACTS = 10_000


class Workspace:
    """One device's use of an attempt's folder, which goes when the last device leaves it."""

    def __init__(self, node: Path, job_id: str, attempt: int) -> None:
        folders = Folders(str(node), job_id, attempt)
        self._node = node
        self._root = Path(folders.root)
        self._cache = Path(folders.cache)
        self._artifacts = self._root / Folders.ARTIFACTS
        self._seen: dict[Path, tuple[int, int]] = {}
        self._partial: BinaryIO | None = None
        with _lock_node(node):
            for folder in (self._cache, self._artifacts, self._root / Folders.WORK):
                folder.mkdir(parents=True, exist_ok=True)
            (self._root / "began").touch()
            self._hold = lock(self._root, shared=True)

    def leave(self) -> None:
        if self._partial:
            self._partial.close()
        os.close(self._hold)
        tidy(self._node)

    def gather(self, inputs: list[Input], storage: Storage | None) -> list[Input]:
        """Put in place what is cached or can be read from `storage`. Gives the others."""
        missing = []
        for wanted in inputs:
            if not (self._place_cached(wanted) or (storage and self._fetch(wanted, storage))):
                missing.append(wanted)
        return missing

    def receive(self, wanted: Input, chunk: bytes) -> None:
        """Take the next chunk of a file. An empty one ends it."""
        if self._partial is None:
            self._partial = (self._root / f"partial-{secrets.token_hex(8)}").open("wb")
        self._partial.write(chunk)
        if not chunk:
            partial, self._partial = self._partial, None
            partial.close()
            path = Path(partial.name)
            _verify(path, wanted.file)
            path.chmod(0o400)
            self._place(path, wanted)
            path.replace(self._cache / wanted.file.sha256)

    def discard(self, folder: str) -> None:
        _remove(self._root / folder)

    def changed_artifacts(self) -> list[tuple[FileInfo, str]]:
        """Copies of the artifacts that are new or changed since the last call."""
        files = [p for p in self._artifacts.rglob("*") if p.is_file() and not p.is_symlink()]
        if len(files) > MAX_ARTIFACTS:
            raise JobError(f"a job may keep {MAX_ARTIFACTS:,} artifacts; pack them in an archive")
        changed = []
        for path in files:
            with suppress(FileNotFoundError):
                if self._seen.get(path) != (stamp := _stamp(path)):
                    copy = shutil.copyfile(path, self._root / f"out-{secrets.token_hex(8)}")
                    name = os.fsencode(path.relative_to(self._artifacts)).decode(errors="replace")
                    changed.append((FileInfo(name, copy.stat().st_size, _sha256(copy)), str(copy)))
                    self._seen[path] = stamp
        return changed

    def _place_cached(self, wanted: Input) -> bool:
        cached = self._cache / wanted.file.sha256
        try:
            # Only the access time: readers know a file again by when it was modified.
            os.utime(cached, ns=(time.time_ns(), cached.stat().st_mtime_ns))
            _verify(cached, wanted.file, by_hash=wanted.verify)
            self._place(cached, wanted)
        except (FileNotFoundError, Damaged):
            return False
        return True

    def _fetch(self, wanted: Input, storage: Storage) -> bool:
        try:
            if local := storage.local_path(wanted.path):
                _verify(local, wanted.file, by_hash=wanted.verify)
                self._place(local, wanted)
                return True
            with storage.open(wanted.path) as source:
                while chunk := source.read(CHUNK_BYTES):
                    self.receive(wanted, chunk)
        except FileNotFoundError:
            raise Damaged(f"{Path(wanted.file.name).name} is missing from the storage") from None
        self.receive(wanted, b"")
        return True

    def _place(self, source: Path, wanted: Input) -> None:
        target = self._root / wanted.file.name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if wanted.writable:
            shutil.copyfile(source, target)
            self._seen[target] = _stamp(target)
        else:
            link_or_copy(source, target)  # A hard link outlives the cache's eviction.


def tidy(node: Path) -> None:
    """Remove the attempts' folders that no device holds, and the cache's oldest past its size."""
    limit = int(os.environ.get("TRAINSHED_CACHE_BYTES") or DEFAULT_CACHE_BYTES)
    with _lock_node(node):
        in_use_since = time.time()
        for folder in node.glob("attempts/*"):
            try:
                with locked(folder, timeout=0):
                    _remove(folder)
            except BlockingIOError:
                in_use_since = min(in_use_since, (folder / "began").stat().st_mtime)
        entries = []
        for entry in node.glob("cache/*"):
            with suppress(FileNotFoundError):
                status = entry.stat()
                used = status.st_mtime if entry.is_dir() else status.st_atime
                entries.append((used, _size(entry), entry))
        excess = sum(size for _, size, _ in entries) - limit
        for used, size, entry in sorted(entries):
            # Attempts hold hard links to files, but read folders where they lie.
            if excess > 0 and (used < in_use_since or entry.is_file()):
                _remove(entry)
                excess -= size


def _lock_node(node: Path) -> AbstractContextManager[None]:
    node.mkdir(mode=0o700, parents=True, exist_ok=True)
    return locked(node)


_folder_sizes: dict[tuple[Path, int], int] = {}


def _size(entry: Path) -> int:
    status = entry.stat()
    if not entry.is_dir():
        return status.st_size
    # A finished entry never changes, and may hold a million images: walk it once.
    key = (entry, status.st_ino)
    if key not in _folder_sizes:
        _folder_sizes[key] = sum(path.lstat().st_size for path in entry.rglob("*"))
    return _folder_sizes[key]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _verify(path: Path, file: FileInfo, *, by_hash: bool = True) -> None:
    name = Path(file.name).name
    if (size := path.stat().st_size) != file.size:
        raise Damaged(f"{name} has {size:,} of its {file.size:,} bytes")
    if by_hash and _sha256(path) != file.sha256:
        raise Damaged(f"{name} has changed since it was stored")
