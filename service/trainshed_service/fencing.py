"""The service's side of the fence around members' jobs. Each node puts it up: device/fence.py."""

import ctypes
from pathlib import Path

from trainshed_core import landlock
from trainshed_core.launch import ACCEPT_GAPS, FencePolicy
from trainshed_core.schemas.cluster import Cluster
from trainshed_core.storage import Storage
from trainshed_service.errors import Conflict
from trainshed_service.settings import Settings
from trainshed_service.store.database import Database

_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")


def fence_policy(settings: Settings, database: Database, storage: Storage) -> FencePolicy:
    """Nodes may see the service's folders too, so every node hides them."""
    ray_link = settings.home / "ray"
    hidden = [settings.home, Path(".env").absolute(), *map(Path, settings.member_hidden)]
    if ray_link.is_symlink():
        hidden.append(ray_link.readlink().parent)
    if storage.url.startswith("file://"):
        hidden.append(Path(storage.url.removeprefix("file://")))
    if database.is_sqlite:
        hidden += [Path(f"{database.path.resolve()}{suffix}") for suffix in _SQLITE_SUFFIXES]
    return FencePolicy(
        hidden=[*map(str, hidden)],
        writable=[*settings.member_writable],
        secrets=[*settings.member_secrets],
        accepts_gaps=settings.allow_unfenced_members,
    )


def expect_fence(settings: Settings, cluster: Cluster) -> None:
    """Before somebody becomes a member. A node that joins later refuses their jobs itself."""
    if settings.ray_address:
        gaps = [f"on {n.hostname}, {n.fence_problem}" for n in cluster.nodes if n.fence_problem]
    else:
        gaps = [*filter(None, [landlock.gap()])]
    if gaps and not settings.allow_unfenced_members:
        raise Conflict(f"a member's job could make its owner an admin: {gaps[0]}. {ACCEPT_GAPS}")


def hide_from_command_line(secret: str) -> None:
    """Overwrite it in this process's arguments, which every process of the machine can read."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()
    start, end = int(fields[45]), int(fields[46])
    shown, text = ctypes.string_at(start, end - start), secret.encode(errors="surrogateescape")
    ctypes.memmove(start, shown.replace(text, b"*" * len(text)), len(shown))
