"""One device's use of an attempt's folder: the stored files that it needs, and its artifacts."""

import os
import secrets
import shutil
import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from trainshed.device.artifacts import ArtifactFolder, Index, sha256_of, stamp_of
from trainshed.device.job_files import check_files, link_from_below, remove_below
from trainshed.device.node import Hold, host_id, tidy
from trainshed_core.launch import Damaged, Folders, Input
from trainshed_core.protocol import ArtifactSnapshot, FileInfo
from trainshed_core.storage import CHUNK_BYTES, Storage, link_or_copy


class Workspace:
    """The folder goes when the last of the node's devices leaves it."""

    def __init__(self, node: Path, job_id: str, attempt: int) -> None:
        folders = Folders(str(node), host_id(), job_id, attempt)
        self.root = Path(folders.root)
        self.hold = Hold(node, self.root)
        self._outgoing = self.root / Folders.OUTGOING
        self.artifacts = ArtifactFolder(
            folders / Folders.ARTIFACTS, folders / Folders.WORK, self._outgoing
        )
        self._node = node
        self._cache = Path(folders.cache)
        self._restored: Index = {}
        self._partial: BinaryIO | None = None
        try:
            for folder in (self._cache, self.root / Folders.ARTIFACTS, self.root / Folders.WORK):
                folder.mkdir(exist_ok=True)
        except OSError:
            self.hold.release()
            raise

    def leave(self) -> None:
        self._drop_partial()
        self.hold.release()
        tidy(self._node)

    def gather(self, inputs: list[Input], storage: Storage | None) -> list[Input]:
        """Put in place what is cached or can be read whole from `storage`. Gives the others."""
        missing = []
        for wanted in inputs:
            if not (self._place_cached(wanted) or (storage and self._fetch(wanted, storage))):
                missing.append(wanted)
        return missing

    def receive(self, wanted: Input, chunk: bytes) -> None:
        """Take the next chunk of a file. An empty one ends it, or raises Damaged."""
        if self._partial is None:
            self._partial = (self.root / f"partial-{secrets.token_hex(8)}").open("wb")
        self._partial.write(chunk)
        if not chunk:
            try:
                self._partial.close()
                path = Path(self._partial.name)
                _verify(path, wanted.file)
                path.chmod(0o400)
                self._place(path, wanted)
                path.replace(self._cache / wanted.file.sha256)
            finally:
                self._drop_partial()

    def discard(self, paths: list[str]) -> None:
        """Remove these files or folders of the attempt. Paths outside its folder are ignored."""
        for path in paths:
            remove_below(self.root, path)

    def secure(self, moves: dict[str, str]) -> dict[str, str]:
        """`moves`, with each file under a second name that the job cannot turn into a link."""
        self._outgoing.mkdir(exist_ok=True)
        secured = {}
        for source, path in moves.items():
            link_from_below(self.root, source, target := self._outgoing / secrets.token_hex(8))
            secured[str(target)] = path
        return secured

    def index_restored(self) -> None:
        """Spare the first snapshot a copy of the artifacts that were put back."""
        if self._restored:
            self.artifacts.remember(self._restored)

    def snapshot(self, available: Container[str]) -> ArtifactSnapshot:
        snapshot = self.artifacts.describe(self.artifacts.copy(available))
        check_files(snapshot.files)  # The job may have written the index.
        return snapshot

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
        """A failure here says nothing of the file: it may be this node's mount or credentials."""
        try:
            if local := storage.local_path(wanted.path):
                _verify(local, wanted.file, by_hash=wanted.verify)
                self._place(local, wanted)
                return True
            with storage.open(wanted.path) as source:
                while chunk := source.read(CHUNK_BYTES):
                    self.receive(wanted, chunk)
            self.receive(wanted, b"")
        except Exception:  # Each file system has errors of its own.
            self._drop_partial()
            return False
        return True

    def _drop_partial(self) -> None:
        partial, self._partial = self._partial, None
        if partial:
            with suppress(OSError):
                partial.close()
            Path(partial.name).unlink(missing_ok=True)

    def _place(self, source: Path, wanted: Input) -> None:
        target = self.root / wanted.file.name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if not wanted.writable:
            link_or_copy(source, target)  # A hard link outlives the cache's eviction.
            return
        shutil.copyfile(source, target)
        earlier = time.time() - 5  # So that any write to it changes its stamp, on any clock.
        os.utime(target, (earlier, earlier))
        name = wanted.file.name.removeprefix(f"{Folders.ARTIFACTS}/")
        file = FileInfo(name, wanted.file.size, wanted.file.sha256)
        self._restored[name] = stamp_of(target), file


def _verify(path: Path, file: FileInfo, *, by_hash: bool = True) -> None:
    size = path.stat().st_size
    hashed = by_hash and size == file.size
    Damaged.check(file, size, sha256_of(path) if hashed else file.sha256)
