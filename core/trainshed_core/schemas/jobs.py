"""Jobs, and what is kept with them."""

from enum import StrEnum
from typing import Any, Literal

from pydantic import Field

from trainshed_core.at import At, Operation
from trainshed_core.schemas.base import Paged, Schema, Time, Value


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ACTIVE = frozenset({State.STARTING, State.RUNNING})
"""The states in which a job holds devices."""
ENDED = frozenset({State.SUCCEEDED, State.FAILED, State.CANCELLED})


class Failure(Schema):
    message: str
    rank: int | None = None
    at: At | None = None
    traceback: str | None = None


class Result(Schema):
    """The validation of a job's model, or what an evaluation job found."""

    iteration: int
    """The last update that the model holds."""
    metrics: dict[str, Value]


class Job(Schema):
    id: str
    name: str
    owner: str
    """The user who submitted it, or its sweep."""
    labels: dict[str, str]
    sweep: str | None
    """The id of the sweep that it is a trial of."""
    state: State
    reason: str
    """Why the job is in that state."""
    error: Failure | None
    """Why it failed, while its state is `failed`."""
    attempt: int
    """From 0. Every new start raises it."""
    restarts: int
    """How much of `max_restarts` failures have spent."""
    pausable: bool = True
    """False for a script until it asks for checkpoints: it cannot pause, and is not preempted."""
    priority: int
    learning_rate_scale: float
    devices: int
    """How many devices it holds now."""
    at: At | None
    """Where it has got to."""
    latest: dict[Operation, dict[str, Value]]
    """The whole job's newest value of each series."""
    result: Result | None
    """Its model's scores; while it runs, so far. Null where that model was not validated."""
    progress: float | None
    """From 0 to 1; null while its length is unknown."""
    total_iterations: int | None
    eta_seconds: float | None
    run_seconds: float
    """How long it has held devices. Time spent queued or paused does not count."""
    created_at: Time
    started_at: Time | None
    ended_at: Time | None
    config: dict[str, Any]
    """As submitted, with the defaults filled in."""


class JobPage(Paged):
    jobs: list[Job]
    best: dict[str, str]
    """The id of the best job on any page, for each metric here whose direction is known."""
    modes: dict[str, Literal["min", "max"]] = Field(default_factory=dict)
    """The direction of each of those metrics."""


class Upload(Schema):
    ref: str
    """`upload:<sha256>`: what a config names the file by."""
    size: int


class Checkpoint(Schema):
    iteration: int
    """The last update that it holds."""
    epoch: int
    attempt: int
    best: bool
    size: int
    metrics: dict[str, Value]
    time: Time


class Checkpoints(Schema):
    checkpoints: list[Checkpoint]
    """Oldest first."""


class CheckpointFile(Schema):
    name: str
    """Its path inside the checkpoint."""
    size: int


class CheckpointFiles(Schema):
    iteration: int
    """Ask for the files by this, since a running job's `latest` and `best` move on."""
    files: list[CheckpointFile]


class Artifact(Schema):
    name: str
    """Its path below `run.artifact_dir`."""
    size: int


class Artifacts(Schema):
    artifacts: list[Artifact]


TimelineKind = Literal["state", "failure", "checkpoint", "restore", "change", "request", "webhook"]


class TimelineEntry(Schema):
    time: Time
    kind: TimelineKind
    attempt: int
    state: State | None
    """The state that the job entered, for the kind `state`."""
    at: At | None
    reason: str
    by: str | None = None
    """The user whose request it was."""
    rank: int | None = None
    """The rank that failed, for the kind `failure`."""
    traceback: str | None = None
    """Of that failure. For a job that hung, the Python stack of every rank."""


class Timeline(Schema):
    timeline: list[TimelineEntry]
    """Oldest first."""
    cursor: str
    """Pass it as `after` for what follows."""
    more: bool
