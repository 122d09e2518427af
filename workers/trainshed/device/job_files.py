"""How the actor takes files from a job. The actor is not fenced, so it trusts no path of the job's.

A link or a name with `..` in it would have it read, write or remove any file of the node.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainshed_core.errors import JobError
from trainshed_core.protocol import CheckpointPart, FileInfo

_SHA256 = re.compile("[0-9a-f]{64}")


def check_part(part: CheckpointPart, work_dir: str) -> None:
    """Raises JobError unless all that the part names lies inside the attempt's folders."""
    check_files([*part.files, *(part.artifacts.files if part.artifacts else ())])
    copies = part.artifacts.copies if part.artifacts else {}
    for path in (part.folder, *copies.values()):
        _steps(Path(work_dir), path)
    check_files(FileInfo("copy", 0, sha256) for sha256 in copies)


def check_files(files: Iterable[FileInfo]) -> None:
    """Both the name and the hash become parts of paths, on the node and in the storage."""
    for file in files:
        if {"", ".", ".."}.intersection(file.name.split("/")) or not _SHA256.fullmatch(file.sha256):
            raise JobError(f"the job sent a file with a false name or hash: {file.name[:200]!r}")


def open_below(root: Path, path: str | Path) -> BinaryIO:
    """Open a plain file below `root`, through no link."""
    with _parent_of(root, path) as (folder, name):
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # Or a named pipe would hang us.
        descriptor = os.open(name, flags, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise JobError(f"{path} is not a plain file")
    return os.fdopen(descriptor, "rb")


def copy_from_below(root: Path, path: str | Path, target: Path) -> Path:
    with open_below(root, path) as file:
        return shutil.copyfile(f"/proc/self/fd/{file.fileno()}", target)


def link_from_below(root: Path, path: str, target: Path) -> None:
    """Give the file a second name, or copy it where the file system has no hard links."""
    with open_below(root, path) as file:
        opened = f"/proc/self/fd/{file.fileno()}"
        try:
            # Only with a descriptor does Python make the call that follows such a path.
            os.link(opened, target, src_dir_fd=file.fileno())
        except OSError:
            shutil.copyfile(opened, target)


def remove_below(root: Path, path: str) -> None:
    """Remove a file or folder, if it lies below `root` through no link."""
    with suppress(JobError, OSError, RecursionError), _parent_of(root, path) as (folder, name):
        if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            shutil.rmtree(name, ignore_errors=True, dir_fd=folder)
        else:
            os.unlink(name, dir_fd=folder)


@contextmanager
def _parent_of(root: Path, path: str | Path) -> Iterator[tuple[int, str]]:
    """The open folder that holds `path`, and its name there."""
    *folders, name = _steps(root, path)
    descriptor = os.open(root, os.O_PATH)
    try:
        for folder in folders:
            inner = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        yield descriptor, name
    finally:
        os.close(descriptor)


def _steps(root: Path, path: str | Path) -> tuple[str, ...]:
    whole = root / path
    if root not in whole.parents or ".." in (steps := whole.relative_to(root).parts):
        raise JobError(f"{str(path)[:200]!r} lies outside the job's folder")
    return steps
