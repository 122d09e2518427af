"""What the service's two processes, the API and the scheduler, tell each other."""

from msgspec import Struct

WATCH_SECONDS = 5
"""How long a `Watch` holds."""


class Configure(Struct, tag=True):
    """The first message to the scheduler. Secrets come this way, never in its environment."""

    settings: str
    ray_dir: str
    storage_probe: str


class Wake(Struct, tag=True):
    """A job's row has changed. Without an id, any may have."""

    job_id: str | None


class Watch(Struct, tag=True):
    """Somebody is reading this job."""

    job_id: str


class Stop(Struct, tag=True):
    """Have the running jobs checkpoint and queue again, then exit."""


class Changed(Struct, tag=True):
    job_id: str


class Seen(Struct, tag=True):
    cluster: str
    """A `Cluster` as JSON."""


class Alive(Struct, tag=True):
    """Sent every few seconds once Ray is up. A scheduler that falls silent is replaced."""


class WorkLost(Struct, tag=True):
    """During a stop, these jobs did not store the checkpoint that they were asked for."""

    job_ids: list[str]


class Ended(Struct, tag=True):
    """The scheduler's last message: why it stops."""

    reason: str


ToScheduler = Configure | Wake | Watch | Stop
FromScheduler = Changed | Seen | Alive | WorkLost | Ended
