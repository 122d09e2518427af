"""A local file or folder as a stream of bytes that can be read more than once."""

import hashlib
import os
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainshed_client.address import local_home
from trainshed_client.errors import TrainshedError
from trainshed_core.folders import folder_mark, is_litter

CHUNK_BYTES = 2**20

_TOOL_FOLDER_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
"""A folder that holds one of these is a virtual environment or a cache, whatever its name."""


@dataclass(frozen=True, slots=True)
class _Member:
    name: str
    path: str
    size: int
    is_executable: bool = False

    def header(self) -> bytes:
        # TarInfo's time and owner are constants, so equal folders give equal bytes.
        info = tarfile.TarInfo(self.name)
        info.size, info.mode = self.size, 0o755 if self.is_executable else 0o644
        return info.tobuf(tarfile.PAX_FORMAT)

    def chunks(self) -> Iterator[bytes]:
        left = self.size
        with Path(self.path).open("rb") as file:
            while left and (chunk := file.read(min(left, CHUNK_BYTES))):
                left -= len(chunk)
                yield chunk
        if left:
            raise TrainshedError(f"{self.path} changed while it was being sent; try again")


class Parcel:
    """A file as it is, or a folder as a tar that is made while it is read and never stored."""

    def __init__(self, path: Path, *, keeps_empty_folders: bool = False) -> None:
        self.path = path
        self.is_folder = path.is_dir()
        self.name = path.name
        self.option = ""
        """What stands before it in a script's argument, such as `--data=`."""
        if self.is_folder:
            folder = path.resolve()
            # A package keeps its name, by which its own modules import each other.
            prefix = f"{folder.name}/" if (folder / "__init__.py").exists() else ""
            self._mark = folder_mark(wrapped=bool(prefix))
            self.name = f"{folder.name or 'folder'}.tar"
            # The home folder holds the token, and may lie inside a project.
            barred = frozenset({local_home().path.resolve()})
            self.members = list(_walk(folder, prefix, barred, keeps_empty_folders))
        else:
            self.members = [_Member(path.name, str(path), path.stat().st_size)]
        self.size = sum(member.size for member in self.members)
        """The bytes of the files, without a tar's headers."""

    def chunks(self) -> Iterator[bytes]:
        if not self.is_folder:
            yield from self.members[0].chunks()
            return
        pending = bytearray(self._mark)  # Many small files go out as one write.
        for member in self.members:
            pending += member.header()
            for chunk in member.chunks():
                pending += chunk
                if len(pending) >= CHUNK_BYTES:
                    yield bytes(pending)
                    pending.clear()
            pending += bytes(-member.size % tarfile.BLOCKSIZE)
        yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


def _walk(
    folder: Path, prefix: str, barred: frozenset[Path], keeps_empty: bool
) -> Iterator[_Member]:
    """Follows links. `barred` holds the folders above, so that a link back up ends there."""
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if is_litter(entry.name) or entry.name.endswith((".pyc", ".egg-info")):
            continue
        if entry.is_file():
            status = entry.stat()
            is_executable = bool(status.st_mode & stat.S_IXUSR)
            yield _Member(prefix + entry.name, entry.path, status.st_size, is_executable)
        elif entry.is_dir():
            inner = Path(entry.path).resolve()
            if inner != folder and inner not in barred and not _is_a_tools(inner):
                name = f"{prefix}{entry.name}/"
                members = list(_walk(inner, name, barred | {folder}, keeps_empty))
                yield from members
                if keeps_empty and not members:  # Only files travel, so it needs a hidden one.
                    yield _Member(f"{name}.keep", os.devnull, 0)


def _is_a_tools(folder: Path) -> bool:
    marked = any((folder / mark).exists() for mark in _TOOL_FOLDER_MARKS)
    return marked or folder.name == "node_modules"
