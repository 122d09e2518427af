"""Snapshots of a node's artifact folder, which copy only the files that have changed.

A rank copies while all ranks are at rest, so that the snapshot belongs to one checkpoint. The
hashes can then be worked out while training goes on.
"""

import gc
import hashlib
import io
import os
import secrets
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import msgpack

from trainshed.device.job_files import copy_from_below, open_below
from trainshed_core.errors import JobError
from trainshed_core.protocol import ArtifactSnapshot, FileInfo

MAX_ARTIFACTS = 10_000

Stamp = tuple[int, int, int]
"""A file's inode, size and time of modification."""
Index = dict[str, tuple[Stamp | None, FileInfo]]
"""What each file held when it had that stamp. With no stamp, it must be read again."""


@dataclass
class Copies:
    """A snapshot whose changed files have yet to be hashed."""

    unchanged: Index = field(default_factory=dict)
    changed: dict[str, tuple[Stamp | None, Path]] = field(default_factory=dict)
    has_removals: bool = False


class ArtifactFolder:
    """Its index lies in `work_dir`, so that a rank and its actor can take turns."""

    def __init__(
        self, folder: str | Path, work_dir: str | Path, copies: Path | None = None
    ) -> None:
        """The actor keeps its `copies` where the job cannot write."""
        self._folder = Path(folder)
        self._copies = copies or Path(work_dir, ".artifact-copies")
        self._index = Path(work_dir, ".artifact-index")

    def copy(self, available: Container[str] | None = None) -> Copies:
        """Copy the files that are new or changed, and any whose hash is not in `available`."""
        copies, files = Copies(), dict(self._files())
        if len(files) > MAX_ARTIFACTS:
            raise JobError(f"a job may keep {MAX_ARTIFACTS:,} artifacts; pack them in an archive")
        index = self._read_index()
        copies.has_removals = not index.keys() <= files.keys()
        if not files:
            return copies
        self._copies.mkdir(exist_ok=True)
        os.utime(self._copies)
        now = self._copies.stat().st_mtime_ns  # By the file system's clock, which is coarse.
        for name, path in files.items():
            with suppress(FileNotFoundError):
                stamp = stamp_of(path)
                known, file = index.get(name, (None, None))
                if file and known == stamp and (available is None or file.sha256 in available):
                    copies.unchanged[name] = stamp, file
                    continue
                copy = copy_from_below(self._folder, path.path, self._copies / secrets.token_hex(8))
                # A file that is written again within this tick of that clock keeps its stamp.
                copies.changed[name] = stamp if stamp[2] < now else None, copy
        return copies

    def describe(self, copies: Copies) -> ArtifactSnapshot:
        """Hash the copies. Whoever is sent the snapshot removes them."""
        index, paths = dict(copies.unchanged), dict[str, str]()
        for name, (stamp, copy) in copies.changed.items():
            file = FileInfo(name, copy.stat().st_size, sha256_of(copy))
            index[name] = stamp, file
            if paths.setdefault(file.sha256, str(copy)) != str(copy):
                copy.unlink()
        if copies.changed or copies.has_removals:
            self.remember(index)
        return ArtifactSnapshot([file for _, file in index.values()], paths)

    def remember(self, index: Mapping[str, tuple[Stamp | None, FileInfo]]) -> None:
        """Take these for the files that the service has already."""
        draft = self._index.with_suffix(f".{secrets.token_hex(4)}")
        with draft.open("xb") as file:  # Which follows no link.
            file.write(msgpack.encode(index))
        draft.replace(self._index)

    def flush_open_files(self) -> None:
        """Write out what this process has buffered for files in the folder. Every rank calls it."""
        inside, descriptors = f"{self._folder.resolve()}/", set()
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if str(link.readlink()).startswith(inside):
                    descriptors.add(int(link.name))
        if not descriptors:
            return
        buffered = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
        for file in [item for item in gc.get_objects() if issubclass(type(item), buffered)]:
            with suppress(ValueError, AttributeError):  # Closed, or not on a descriptor.
                if file.fileno() in descriptors:
                    file.flush()

    def being_written(self, open_paths: Iterable[str], since: float) -> list[str]:
        """The names of the files that are among `open_paths`, or were modified after `since`."""
        names, opened = [], set()
        for open_path in open_paths:  # By inode, since a script's artifacts are hard links.
            with suppress(OSError):
                status = Path(open_path).stat()
                opened.add((status.st_dev, status.st_ino))
        for name, path in self._files():
            with suppress(FileNotFoundError):
                status = path.stat()
                if (status.st_dev, status.st_ino) in opened or status.st_mtime > since:
                    names.append(name)
        return names

    def _files(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Never through a link, which could lead to any file of the node."""
        pending = [("", str(self._folder))]
        while pending:
            prefix, folder = pending.pop()
            with suppress(FileNotFoundError), os.scandir(folder) as entries:
                for entry in entries:
                    name = prefix + os.fsencode(entry.name).decode(errors="replace")
                    if entry.is_dir(follow_symlinks=False):
                        pending.append((f"{name}/", entry.path))
                    elif entry.is_file(follow_symlinks=False):
                        yield name, entry

    def _read_index(self) -> Index:
        try:
            with open_below(self._index.parent, self._index.name) as file:
                return msgpack.decode(file.read(), type=Index)
        except FileNotFoundError:
            return {}


def stamp_of(path: Path | os.DirEntry[str]) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
