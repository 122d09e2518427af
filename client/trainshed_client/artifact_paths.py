"""Where an artifact is saved. A job's own code chose its name, so the name is not trusted."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import TypeVar

from trainshed_client.errors import TrainshedError

AnyPath = TypeVar("AnyPath", bound=PurePath)

_NOT_ON_WINDOWS = re.compile(
    r'[<>:"\\|?*\x00-\x1f]|[. ]\Z|\A(?=(CON|PRN|AUX|NUL|COM\d|LPT\d) *(\.|\Z)).', re.IGNORECASE
)
"""A forbidden character, a last one that Windows would drop, or the first of a device's name."""


def local_path(folder: AnyPath, name: str) -> AnyPath:
    """`folder / name`. On Windows, what no name may hold there is percent-encoded."""
    if not isinstance(folder, PureWindowsPath):
        return folder / name
    parts = name.split("/")
    return folder.joinpath(*(_NOT_ON_WINDOWS.sub(_encoded, part) for part in parts))


def _encoded(found: re.Match[str]) -> str:
    return f"%{ord(found[0]):02X}"


def paths_inside(folder: Path, names: Iterable[str]) -> dict[Path, str]:
    """The artifact for each path. Raises if one would leave `folder` or replace another."""
    files: dict[Path, str] = {}
    for name in names:
        file = local_path(folder, name)
        if ".." in PurePosixPath(name).parts or folder.resolve() not in file.resolve().parents:
            raise TrainshedError(
                f"the artifact {name!r} would lie outside {folder}; nothing was saved"
            )
        if files.setdefault(file, name) != name:
            raise TrainshedError(
                f"the artifacts {files[file]!r} and {name!r} would be one file on this system; "
                "nothing was saved. Download them one by one"
            )
    return files
