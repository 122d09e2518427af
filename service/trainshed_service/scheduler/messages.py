"""What the service's two processes, the API and the scheduler, tell each other."""

from msgspec import Struct

WATCH_SECONDS = 5
"""How long a `Watch` holds."""


class Configure(Struct, tag=True):
    """The first message to the scheduler. Secrets come this way, never in its environment."""

    settings: str
    ray_dir: str


class Wake(Struct, tag=True):
    """A job has changed."""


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


class Ended(Struct, tag=True):
    """The scheduler's last message: why it stops."""

    reason: str


ToScheduler = Configure | Wake | Watch | Stop
FromScheduler = Changed | Seen | Ended
