"""The service's files, in a folder or behind any fsspec URL."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import BinaryIO, cast

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from trainshed_core.s3 import S3, part_bytes

CHUNK_BYTES = 8 * 2**20
"""How much of a file is in memory at once while it is copied."""
INCOMING = "incoming"
"""The folder of files that are still being written."""
_MAX_DRAFT_BYTES = 256 * 2**30


class Storage:
    """Paths are relative to the root. A file appears whole or not at all, and never changes."""

    def __init__(self, url: str, probe: str | None = None) -> None:
        """While the file `probe` is missing from a folder, every call raises `OSError`.

        So a mount that has gone is not taken for an empty storage, and is not written past.
        """
        self._probe = probe
        self._fs, self._root = url_to_fs(url, use_listings_cache=False)
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self._s3 = S3(self._fs) if "s3" in self._fs.protocol else None
        self.url: str = self._fs.unstrip_protocol(self._root)

    def local_path(self, path: str) -> Path | None:
        """Where `path` lies on this machine, if the storage is a folder."""
        return Path(self._full(path)) if self._is_local else None

    def exists(self, path: str) -> bool:
        return bool(self._fs.exists(self._full(path)))

    def open(self, path: str) -> BinaryIO:
        """In a folder or on S3, the file can be read to its end even if it is removed meanwhile."""
        if self._s3:
            return self._s3.open(self._full(path))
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
    def draft(self, max_bytes: int = _MAX_DRAFT_BYTES) -> Iterator[tuple[BinaryIO, str]]:
        """An open file and its path. Close it and `publish` it, or it is removed on the way out."""
        path = f"{INCOMING}/{secrets.token_hex(16)}"
        self._make_parent(path)
        file = self._fs.open(self._full(path), "wb", block_size=part_bytes(max_bytes, CHUNK_BYTES))
        try:
            yield file, path
        finally:
            try:
                if self._s3:  # Closing would finish the upload, and a failed one keeps its parts.
                    file.closed = True
                    with suppress(FileNotFoundError):
                        file.discard()
                file.close()
            finally:
                with suppress(FileNotFoundError):
                    self._fs.rm_file(self._full(path))

    def publish(self, draft: str, path: str) -> None:
        self._make_parent(path)
        if self._s3:
            self.copy(draft, path)
            return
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
        elif self._s3:
            self._s3.copy(self._full(source), self._full(path))
        else:
            self._fs.cp_file(self._full(source), self._full(path))

    def remove(self, path: str) -> None:
        """Remove a file or a folder, if it is there. Raises `OSError` if any of it stays."""
        if self._is_local and not self.exists(path):  # A read-only disk would refuse even that.
            return
        with suppress(FileNotFoundError):
            self._fs.rm(self._full(path), recursive=True)
        if self._s3 and self._fs.find(self._full(path)):  # s3fs ignores a refusal for single keys.
            raise PermissionError(errno.EACCES, f"S3 refused to delete {path}")

    def check_removable(self, folder: str) -> None:
        """Raise `OSError` if the storage forbids removing `folder`. It needs no free space."""
        local = self.local_path(folder)
        if self._s3:
            self._fs.rm_file(self._full(f"{folder}/no-such-file"))
        elif local and local.exists():
            if os.statvfs(local).f_flag & os.ST_RDONLY:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            if not (os.access(local, os.W_OK) and os.access(local.parent, os.W_OK)):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def remove_unfinished(self, folders: Iterable[str], older_than: timedelta | None) -> None:
        """Remove what killed writers left: drafts, and on S3 the parts of files in `folders`.

        Give an age unless nothing can be writing.
        """
        before = datetime.now(UTC) - older_than if older_than else None
        # A draft that is a hard link has its source's time of modification.
        last_written = self._fs.created if self._is_local else self._fs.modified
        for name in self.names_in(INCOMING):
            with suppress(FileNotFoundError):
                if before is None or last_written(self._full(f"{INCOMING}/{name}")) < before:
                    self.remove(f"{INCOMING}/{name}")
        if self._s3:
            for folder in (INCOMING, *folders):
                self._s3.abort_uploads(self._full(f"{folder}/"), before)

    def _full(self, path: str) -> str:
        if self._is_local and self._probe and not Path(self._root, self._probe).exists():
            raise OSError(errno.ENODEV, "the storage is gone; mount or restore it")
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
