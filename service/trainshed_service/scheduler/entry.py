"""What the scheduler knows of one job, for as long as it is queued or holds devices."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainshed_core.config.job import Devices
from trainshed_service.store.attempts import OpenJob

if TYPE_CHECKING:
    from trainshed_service.scheduler.attempt import Attempt


@dataclass(eq=False, slots=True)
class JobEntry:
    row: OpenJob
    """As last read. A job that has left the queue and still has its attempt shows as cancelled."""
    devices: Devices
    may_grow: bool
    """Only training keeps its work when it restarts, so nothing else is worth growing."""
    attempt: "Attempt | None" = None
    failure_streak: int = 0
    """How often it has failed since its last checkpoint."""
    no_room_streak: int = 0
    """How many of those failures were for lack of room on a disk."""
    stored_iteration: int = -1
    watched_until: float = 0
    """Until when, by the monotonic clock, somebody is reading its events or logs."""
    watched_pace_seconds: float = 0
    """The time between deliveries of its events until then."""

    @classmethod
    def of(cls, row: OpenJob, config: dict[str, Any]) -> "JobEntry":
        return cls(
            row, Devices.model_validate(config["devices"]), config["operation"] == "training"
        )

    def note_checkpoint(self, iteration: int) -> None:
        """One that is no further than the last is no progress."""
        if iteration > self.stored_iteration:
            self.stored_iteration, self.failure_streak, self.no_room_streak = iteration, 0, 0

    @property
    def watched(self) -> bool:
        return self.watched_until > time.monotonic()
