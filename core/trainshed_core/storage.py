"""The service's files, in a folder or behind any fsspec URL."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

CHUNK_BYTES = 8 * 2**20
"""How much of a file is in memory at once while it is copied."""
INCOMING = "incoming"
"""The folder of files that are still being written."""


class Storage:
    """Paths are relative to the root. A file appears whole or not at all, and never changes."""

    def __init__(self, url: str) -> None:
        self._fs, self._root = url_to_fs(url, use_listings_cache=False)
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self.url: str = self._fs.unstrip_protocol(self._root)

    def local_path(self, path: str) -> Path | None:
        """Where `path` lies on this machine, if the storage is a folder."""
        return Path(self._full(path)) if self._is_local else None

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self._fs.open(self._full(path), "rb"))

    def read(self, path: str, start: int, end: int) -> bytes:
        return cast(bytes, self._fs.cat_file(self._full(path), start=start, end=end))

    def names_in(self, folder: str) -> list[str]:
        try:
            paths = self._fs.ls(self._full(folder), detail=False)
        except FileNotFoundError:
            return []
        return [path.rpartition("/")[2] for path in paths]

    @contextmanager
    def draft(self) -> Iterator[tuple[BinaryIO, str]]:
        """An open file and its path. Close it and `publish` it, or it is removed on the way out."""
        path = f"{INCOMING}/{secrets.token_hex(16)}"
        self._make_parent(path)
        try:
            with self._fs.open(self._full(path), "wb", block_size=CHUNK_BYTES) as file:
                yield file, path
        finally:
            with suppress(FileNotFoundError):
                self._fs.rm_file(self._full(path))

    def publish(self, draft: str, path: str) -> None:
        self._make_parent(path)
        if not self._is_local:
            self._fs.mv(self._full(draft), self._full(path))
            return
        # Read-only, since jobs on this machine are handed the stored file itself.
        source = Path(self._full(draft))
        source.chmod(0o400)
        _sync(source)
        _sync(source.replace(self._full(path)).parent)

    def take(self, source: Path, path: str) -> None:
        """Store a local file that nothing writes to any more."""
        if not self._is_local:
            self._fs.put_file(str(source), self._full(path))
            return
        draft = f"{INCOMING}/{secrets.token_hex(16)}"
        self._make_parent(draft)
        try:
            link_or_copy(source, Path(self._full(draft)))
            self.publish(draft, path)
        finally:
            self.remove(draft)

    def copy(self, source: str, path: str) -> None:
        if local := self.local_path(source):
            self.take(local, path)
        else:
            self._fs.cp_file(self._full(source), self._full(path))

    def remove(self, path: str) -> None:
        """Remove a file or a folder, if it is there."""
        with suppress(FileNotFoundError):
            self._fs.rm(self._full(path), recursive=True)

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _make_parent(self, path: str) -> None:
        if local := self.local_path(path):
            local.parent.mkdir(parents=True, exist_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
