"""The cluster as the scheduler last saw it."""

from typing import Literal

from pydantic import Field

from trainshed_core.schemas.base import Schema

DeviceKind = Literal["cpu", "cuda"]


class Node(Schema):
    id: str
    address: str
    hostname: str
    cpus: int
    gpus: int
    free_cpus: int
    """Cores that neither a job nor another user of the Ray cluster holds."""
    free_gpus: int
    problem: str | None = None
    """Why no job runs here, such as another version of torch."""
    gpu_problem: str | None = None
    """Why torch cannot use the node's GPUs. They are then not counted in `gpus`."""
    fence_problem: str | None = None
    """Why a node of a cluster cannot wholly fence members' jobs."""


class Device(Schema):
    """A device that the service has leased from Ray."""

    id: str
    node: str
    kind: DeviceKind
    cpus: int
    state: Literal["warming", "idle", "busy"]
    job: str | None = None
    rank: int | None = None
    pid: int | None = None
    """The process of the rank, on its node."""
    actor_pid: int | None = None


class Cluster(Schema):
    ready: bool
    """Whether a job can start without delay."""
    reason: str | None = None
    """Why not."""
    may_grow: bool
    """Whether nodes can join, so that a job too large for today's cluster waits for them."""
    nodes: list[Node] = Field(default=[])
    devices: list[Device] = Field(default=[])
