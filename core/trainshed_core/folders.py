"""How a folder travels as one upload: the client packs it and a node unpacks it."""

import tarfile
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    bytes: int
    files: int


CODE_LIMITS = Limits(bytes=2**30, files=100_000)


def is_litter(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or was added by a tool."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def folder_mark(*, wrapped: bool) -> bytes:
    """The first bytes of a tar that stands for a folder, and is not a user's own tar file.

    It is a comment, which other readers skip. `wrapped` says that the folder itself is in the tar.
    """
    comment = "trainshed: a folder" if wrapped else "trainshed: a folder's files"
    return tarfile.TarInfo.create_pax_global_header({"comment": comment})
