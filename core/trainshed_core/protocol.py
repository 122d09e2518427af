"""What an attempt's process is told and what it answers.

It all travels as MessagePack, so nothing that a job produces is ever unpickled.
"""

from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct

from trainshed_core.at import At
from trainshed_core.events import EventBatch, LogBatch, Media

MODEL_FILE = "model.safetensors"
"""The plain model, with what the data fitted in its metadata. It may be stored in shards."""
SCRIPT_STATE_FOLDER = ".trainshed"
"""The folder of a script's checkpoint that holds what the script did not save itself."""


class Rendezvous(Struct, frozen=True):
    """Where the ranks of a gang that spans nodes meet."""

    host: str
    port: int
    listen_fd: int | None = None
    """On rank 0, a socket that is already bound to that address."""


class ScaleChange(Struct, tag=True, frozen=True):
    """Multiply the configured learning rates by `scale`, in place of any earlier change.

    As a command it has no `at` and goes to rank 0, which answers with the `at` of the first update
    that all ranks make with it. A restart replays the changes that have one.
    """

    number: int
    scale: float
    at: At | None = None


class AttemptSpec(Struct, frozen=True):
    """All that one rank needs to run one attempt."""

    job_id: str
    attempt: int
    config: dict[str, Any]
    """A `JobConfig` as JSON values, with each upload ref replaced by a local path."""
    rank: int
    world_size: int
    device: str
    """`cpu` or `cuda:N`."""
    work_dir: str
    """An empty folder of this attempt, shared by its ranks on this node and removed after it."""
    artifact_dir: str
    cache_dir: str
    """A folder of this node that outlives the attempt, for unpacked archives and the like."""
    rendezvous: Rendezvous | None = None
    """None where all ranks are on one node: they meet in `work_dir`."""
    resume_from: str | None = None
    """A folder with the job's own checkpoint to go on from."""
    init_from: str | None = None
    """A folder with the checkpoint that the config's `init_from` names."""
    scale_changes: list[ScaleChange] = []
    nodes: list[int] = []
    """The index of each rank's node. Empty where all ranks are on one."""
    max_backlog: int | None = None
    """How many checkpoints the rank may have written that are not stored yet."""
    run_spans: list[tuple[float, float]] = []
    """For a script, when each attempt began and ended, in Unix seconds. This one ends at inf."""


class Suspend(Struct, tag=True, frozen=True):
    """Take a checkpoint at the next point that all ranks agree on, then end as `Suspended`."""


class Stop(Struct, tag=True, frozen=True):
    """Finish early, as `run.stop(reason)` would, and end as `Finished` with that reason."""

    reason: str


Command = Suspend | Stop | ScaleChange


class Progress(Struct, tag=True, frozen=True):
    """Sent by a rank whenever it has moved on, at most some ten times a second."""

    at: At
    done: float | None
    """The share of the job that is done, from 0 to 1; None where its length is unknown."""
    total_iterations: int | None
    suspendable: bool = True
    """Whether the rank would answer `Suspend`. A script does once it asks for checkpoints."""


class FileInfo(Struct, frozen=True):
    name: str
    size: int
    sha256: str


class ArtifactSnapshot(Struct, frozen=True):
    """All the artifacts of one node at one moment."""

    files: list[FileInfo]
    copies: dict[str, str]
    """By hash, the paths of copies of those that have changed since the node's last snapshot."""


class CheckpointPart(Struct, tag=True, frozen=True):
    """One rank's share of a checkpoint, wholly written. Every rank sends one.

    The service removes `folder` once it has stored the files, or has skipped them for newer ones.
    """

    number: int
    """Counts this attempt's checkpoints from 0, the same on every rank."""
    at: At
    """The last update that the checkpoint holds."""
    events: int
    """How many events the rank logged before the checkpoint, in this attempt. All are sent."""
    folder: str
    files: list[FileInfo]
    """Their names are unique among the ranks."""
    best: bool
    """Whether it has the best value so far of the config's `checkpoints.best`."""
    metrics: dict[str, float]
    """The last validation's results, where it was of these weights."""
    artifacts: ArtifactSnapshot | None = None
    """One rank of each node sends it."""
    media: int = 0
    """As `events`, for the images and texts that the rank logged."""
    interim: bool = False
    """On rank 0's part: it is kept only until the next checkpoint, and is not on the timeline."""


class PathInput(Struct, frozen=True):
    """An input that the job read from a path on its node, or from a URL."""

    field: Annotated[str, Meta(max_length=1000)]
    size: int
    sha256: Annotated[str, Meta(max_length=64)] | None


class PathsRead(Struct, tag=True, frozen=True):
    """Rank 0 sends it when it has found them, and again when it has hashed them."""

    inputs: list[PathInput]


class PackageVersions(Struct, tag=True, frozen=True):
    """Rank 0's actor sends it, once the job is under way."""

    versions: dict[str, str]


class Finished(Struct, tag=True, frozen=True):
    """The job is complete. Its events and its last checkpoint were sent before this."""

    reason: str


class Suspended(Struct, tag=True, frozen=True):
    """The answer to `Suspend`. A checkpoint was sent before this, unless there was none to take."""


class Failed(Struct, tag=True, frozen=True):
    """The rank raised or died. Its events were sent before this, as far as it could."""

    message: str
    retry: bool
    """Whether another attempt might get further."""
    at: At | None = None
    traceback: str | None = None
    echo: bool = False
    """Whether the rank only lost its peers, so that another rank has the cause."""
    no_room: bool = False
    """Whether a disk was full. The job then waits for room, whatever `retry` says."""


Outcome = Finished | Suspended | Failed
Used = PathsRead | PackageVersions
Message = EventBatch | Media | LogBatch | Progress | CheckpointPart | ScaleChange | Used | Outcome


class Link(Protocol):
    """A rank's line to the service."""

    def send(self, message: Message) -> None:
        """Send in order, from any thread. It waits only while the device's buffer is full."""

    def receive(self) -> Command | None:
        """The next command if one has come. Cheap enough to call on every update."""
