"""What the scheduler knows of one job, for as long as it is queued or holds devices."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainshed_core.config.job import Devices
from trainshed_service.store.attempts import OpenJob

if TYPE_CHECKING:
    from trainshed_service.scheduler.attempt import Attempt


@dataclass(eq=False, slots=True)
class JobEntry:
    row: OpenJob
    """As last read. Once the job has ended, the last that was read before."""
    devices: Devices
    pip: list[str]
    attempt: "Attempt | None" = None
    failure_streak: int = 0
    """How often it has failed since its last checkpoint."""
    watched_until: float = 0
    """Until when, by the monotonic clock, somebody is reading its events or logs."""

    @property
    def watched(self) -> bool:
        return self.watched_until > time.monotonic()
