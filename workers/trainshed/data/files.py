"""From a file field of the config to a path on this node."""

import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from trainshed.data.cache import cached
from trainshed_core.config.uploads import is_url
from trainshed_core.errors import JobError, did_you_mean

MAX_DATA_BYTES = 256 * 2**30
"""The most that one compressed data file or archive may unpack to."""


@dataclass(frozen=True, slots=True)
class LocalFile:
    """A file or folder on this node, and the config field that named it."""

    path: Path
    field: str

    @property
    def where(self) -> str:
        return f"{self.field} ({self.path.name})"

    def error(self, problem: str) -> JobError:
        return JobError(f"{self.where}: {problem}")

    def expect_file(self, kind: str) -> None:
        if not self.path.is_file():
            raise self.error(f"this is not a file; give {kind}")

    def expect_room(self, size: int, limit: int, folder: Path) -> None:
        """Refuse before `size` bytes are unpacked into `folder`."""
        if size > limit:
            raise self.error(f"it unpacks to more than the limit of {limit / 2**30:g} GiB")
        if size > shutil.disk_usage(folder).free:
            raise self.error(f"it unpacks to {size:,} bytes, more than this node's disk has free")


def locate(file: str, field: str, cache_dir: Path) -> LocalFile:
    """A local path as it is; what a URL names, downloaded once for each version of it."""
    if is_url(file):
        return LocalFile(_download(file, field, cache_dir), field)
    path = Path(file).expanduser().absolute()
    try:
        path.stat()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        near = did_you_mean(path.name, (other.name for other in _siblings(path)))
        raise JobError(
            f"{field}: cannot read {file} on this worker node: {cause}. "
            f"Upload it, or give a path that every node has{near}"
        ) from None
    return LocalFile(path, field)


def _siblings(path: Path) -> list[Path]:
    try:
        return list(path.parent.iterdir())
    except (OSError, ValueError):
        return []


def _download(url: str, field: str, cache_dir: Path) -> Path:
    # Imported here because most jobs have no URL, and a job's start is counted in milliseconds.
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    try:
        system, remote = url_to_fs(url)
        if isinstance(system, LocalFileSystem):
            return locate(remote, field, cache_dir).path
        info = system.info(remote)
        is_folder = info["type"] == "directory"
        version = sorted(system.find(remote, detail=True).items()) if is_folder else info
    except FileNotFoundError:
        raise JobError(f"{field}: there is nothing to read at {url}") from None
    except (ImportError, ValueError, PermissionError) as error:
        raise JobError(f"{field}: cannot open {url}: {error}") from None
    name = PurePosixPath(remote.partition("?")[0]).name.lstrip(".") or "download"

    def fill(folder: Path) -> None:
        if is_folder:
            system.get(remote.rstrip("/") + "/", f"{folder / name}/", recursive=True)
        else:
            system.get_file(remote, str(folder / name))

    return cached(cache_dir, "download", (url, version), fill) / name
