"""Zip and tar files, unpacked once for each node, inside their folder and within limits."""

import errno
import lzma
import os
import posixpath
import shutil
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from trainshed.data.cache import cached, fingerprint
from trainshed.data.files import MAX_DATA_BYTES, LocalFile
from trainshed_core.errors import JobError
from trainshed_core.folders import Limits, folder_mark, is_litter

# zipfile raises RuntimeError for a password or an unknown method of compression.
_DAMAGED = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(EOFError, UnicodeError, RuntimeError, struct.error),
)
# gzip and bz2 give no number. The others come of an offset or a name that cannot be.
_BAD_CONTENT = (None, errno.EINVAL, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)


DATA_LIMITS = Limits(bytes=MAX_DATA_BYTES, files=5_000_000)


@dataclass(frozen=True, slots=True)
class _Member:
    name: str
    size: int = 0
    open: Callable[[], IO[bytes] | None] | None = None
    mode: int = 0
    """Only its executable bits are kept."""
    link: str | None = None
    """For a link, the name in the archive of what it points to."""


def wrapped_folder(folder: Path, counts: Callable[[str], bool]) -> Path | None:
    """The only folder in `folder`, if no file beside it has a name that `counts`."""
    with os.scandir(folder) as entries:
        found = [e for e in entries if not is_litter(e.name) and (e.is_dir() or counts(e.name))]
    alone = len(found) == 1 and found[0].is_dir(follow_symlinks=False)
    return Path(found[0]) if alone else None


def is_archive(path: Path) -> bool:
    # A tar first: one whose last file is a zip passes for a zip too.
    return _is_tar(path) or zipfile.is_zipfile(path)


@contextmanager
def refusing_damage(file: LocalFile, problem: str) -> Iterator[None]:
    """Bytes that were cut short or changed are the job's fault. A full disk is not."""
    try:
        yield
    except (*_DAMAGED, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _BAD_CONTENT:
            raise
        raise file.error(f"{problem} ({error})") from None


def unpack(archive: LocalFile, limits: Limits, cache_dir: Path) -> Path:
    """The folder that holds the archive's files."""

    def fill(folder: Path) -> None:
        with refusing_damage(archive, "cannot unpack it; make the archive again"):
            _extract(archive, limits, folder)

    return cached(cache_dir, "unpacked", (fingerprint(archive.path), limits), fill)


def as_sent(file: LocalFile, cache_dir: Path) -> Path:
    """The folder that a marked tar was made of. Any other file stays as it is."""
    marks = {folder_mark(wrapped=wrapped): wrapped for wrapped in (False, True)}
    with file.path.open("rb") as stream:
        wrapped = marks.get(stream.read(2 * tarfile.BLOCKSIZE))
    if wrapped is None:
        return file.path
    folder = unpack(file, DATA_LIMITS, cache_dir)
    return (wrapped and wrapped_folder(folder, bool)) or folder


def _is_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(path)
    except _DAMAGED:
        return False


def _extract(archive: LocalFile, limits: Limits, folder: Path) -> None:
    """Makes only plain files and folders, so no later name can lead out through a link."""
    members = _tar_members if _is_tar(archive.path) else _zip_members
    links: dict[Path, str] = {}
    room, total = min(limits.bytes, shutil.disk_usage(folder).free), 0
    for count, member in enumerate(members(archive, limits, folder), 1):
        total += member.size
        if total > room:
            archive.expect_room(total, limits.bytes, folder)
        if count > limits.files:
            raise _too_many_files(archive, limits)
        path = _inside(folder, member.name, archive)
        if member.link is not None:
            links[path] = member.link
        elif member.open is not None and (source := member.open()):
            path.parent.mkdir(parents=True, exist_ok=True)
            with source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
            if executable := member.mode & 0o111:
                path.chmod(path.stat().st_mode | executable)
    for path, name in links.items():
        original = _inside(folder, posixpath.normpath(name), archive)
        if not original.is_file():
            raise archive.error(
                f"{path.name} is a link to {name}, which is not a file of the archive. "
                "Pack the files themselves"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(original, path)


def _too_many_files(archive: LocalFile, limits: Limits) -> JobError:
    return archive.error(f"it holds more than the limit of {limits.files:,} files")


def _inside(folder: Path, name: str, archive: LocalFile) -> Path:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise archive.error(
            f"{name!r} would lie outside the archive's folder. "
            "Pack the files themselves, with relative names"
        )
    return folder / path


def _link_target(name: str, target: str) -> str:
    return posixpath.join(posixpath.dirname(name), target)


def _zip_members(archive: LocalFile, limits: Limits, folder: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive.path) as file:
        # A zip lists its sizes, and zipfile reads no more than they say: refuse before writing.
        members = file.infolist()
        if len(members) > limits.files:
            raise _too_many_files(archive, limits)
        archive.expect_room(sum(member.file_size for member in members), limits.bytes, folder)
        for member in members:
            if stat.S_ISLNK(mode := member.external_attr >> 16):
                with file.open(member) as link:
                    target = os.fsdecode(link.read(4096))
                yield _Member(member.filename, link=_link_target(member.filename, target))
            elif not member.filename.endswith(("/", "\\")):
                yield _Member(member.filename, member.file_size, partial(file.open, member), mode)


def _tar_members(archive: LocalFile, limits: Limits, folder: Path) -> Iterator[_Member]:
    with tarfile.open(archive.path) as file:
        for member in file:
            if member.isfile():
                read = partial(file.extractfile, member)
                yield _Member(member.name, member.size, read, member.mode)
            elif member.issym():
                yield _Member(member.name, link=_link_target(member.name, member.linkname))
            else:
                yield _Member(member.name, link=member.linkname if member.islnk() else None)
        # tarfile takes a missing header for the end, and gzip checks its sum only at its own.
        assert file.fileobj is not None
        if file.fileobj.tell() < file.offset + tarfile.BLOCKSIZE:
            raise EOFError("it is cut short")
        file.fileobj.read(2**20)
