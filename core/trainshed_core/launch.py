"""What the scheduler and a device's actor tell each other."""

import os
from pathlib import Path

from msgspec import Struct

from trainshed_core.protocol import AttemptSpec, Command, FileInfo

REAL_HOME = "TRAINSHED_REAL_HOME"
"""Holds the user's HOME while Ray runs with a private one."""
ACCEPT_GAPS = (
    "To accept that, start the service with --allow-unfenced-members "
    "(TRAINSHED_ALLOW_UNFENCED_MEMBERS=1)"
)


class DeviceInfo(Struct, frozen=True):
    actor_pid: int
    gpu: str | None
    """The GPU's id on its node."""
    node_dir: str
    host_id: str
    """Tells the node's folders from those of others that share `node_dir`."""


class Input(Struct, frozen=True):
    """A stored file that an attempt needs."""

    file: FileInfo
    """Its name is the place below the attempt's folder."""
    path: str
    """Its place in the storage."""
    verify: bool = False
    """Check its hash even where it is not copied."""
    writable: bool = False


class FencePolicy(Struct, frozen=True):
    """The operator's rules for members' jobs."""

    hidden: list[str] = []
    writable: list[str] = []
    secrets: list[str] = []
    accepts_gaps: bool = False
    """Whether they run on a node that cannot fence them wholly."""


class Fence(Struct, frozen=True):
    """A `FencePolicy`, worked out for one attempt on one node."""

    readable: list[str]
    writable: list[str]
    uploads: str
    """The folder of its uploads, which it cannot change."""
    abstract_sockets: bool
    """Whether it may connect to other processes' Unix sockets that have no path."""
    variables: dict[str, str]
    """Its own HOME, TMPDIR and caches."""
    home_links: list[str]
    """The entries of the real home folder that its HOME links to."""
    gap: str | None
    """What the node cannot fence, for the job's log."""


class Launch(Struct, frozen=True):
    """What a new process reads first."""

    spec: AttemptSpec
    variables: dict[str, str]
    commands: list[Command]
    """Those that were waiting before it started."""
    packages: str | None = None
    """The folder that holds the job's `environment.pip`. The actor fills it in."""
    policy: FencePolicy | None = None
    """Given for an attempt that must be fenced."""
    fence: Fence | None = None
    """The actor fills it in from `policy`."""


class Damaged(Exception):
    """A stored file is missing, or is not what was stored."""

    @classmethod
    def check(cls, file: FileInfo, size: int | None, sha256: str) -> None:
        """Raise unless what was read is `file`. No size means that nothing was there."""
        name = file.name.rpartition("/")[2]
        if size is None:
            raise cls(f"{name} is missing from the storage")
        if size != file.size:
            raise cls(f"{name} has {size:,} of its {file.size:,} bytes")
        if sha256 != file.sha256:
            raise cls(f"{name} has changed since it was stored")


def node_folder() -> Path:
    chosen = os.environ.get("TRAINSHED_NODE_DIR")
    return Path(chosen).absolute() if chosen else Path.home() / ".cache" / "trainshed"


class Folders:
    """The places on a node that belong to one attempt."""

    WORK = "work"
    ARTIFACTS = "artifacts"
    RESUME = "resume"
    INIT = "init"
    UPLOADS = "uploads"
    OUTGOING = "outgoing"
    """The actor's own, for files on their way to the storage. A fenced job cannot write there."""

    def __init__(
        self, node_dir: str, host_id: str, job_id: str, attempt: int, member: str | None = None
    ) -> None:
        """A `member` has a cache of their own, since later jobs run the code that lies in one."""
        self.cache = f"{node_dir}/members/{member}" if member else f"{node_dir}/cache"
        self.root = f"{node_dir}/attempts/{job_id}-{attempt}-{host_id}"

    def __truediv__(self, name: str) -> str:
        return f"{self.root}/{name}"
