"""What the HTTP API works with."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from trainshed_core.schemas.cluster import Cluster
from trainshed_core.storage import Storage
from trainshed_service.settings import Settings
from trainshed_service.store.store import Store


class SchedulerLink(Protocol):
    """The API's side of the scheduler. No member waits on it."""

    @property
    def cluster(self) -> Cluster: ...

    @property
    def fault(self) -> str | None:
        """Why the service cannot run jobs, although it has tried again and again to recover."""

    def start(self) -> None:
        """Start it, if it is lazy and has not started yet. For the event loop only."""

    def wake(self, job_id: str | None = None) -> None:
        """Call it after each change to a job, from any thread. With no id, every row is read."""

    def watch(self, job_id: str) -> None:
        """Somebody reads the job's events or logs, so bring them in without delay. Any thread."""


class Changes:
    """Wakes the long polls of a job when something of it was stored. For the event loop only."""

    def __init__(self) -> None:
        self._watchers: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._subscribers: list[Callable[[str], None]] = []
        self.closed = False
        """Whether the service is stopping, so that no poll should wait any longer."""

    @contextmanager
    def watch(self, job_id: str) -> Iterator[asyncio.Event]:
        """An event that every change sets. Clear it, read the database, then wait on it."""
        changed = asyncio.Event()
        self._watchers[job_id].add(changed)
        try:
            yield changed
        finally:
            self._watchers[job_id].remove(changed)
            if not self._watchers[job_id]:
                del self._watchers[job_id]

    def subscribe(self, on_change: Callable[[str], None]) -> None:
        """Have it called with the id of each job or sweep that changes."""
        self._subscribers.append(on_change)

    def notify(self, job_id: str) -> None:
        for on_change in self._subscribers:
            on_change(job_id)
        for changed in self._watchers.get(job_id, ()):
            changed.set()

    def close(self) -> None:
        self.closed = True
        for job_id in self._watchers:
            self.notify(job_id)


@dataclass(frozen=True)
class Backend:
    settings: Settings
    token: str = field(repr=False)
    store: Store
    storage: Storage
    scheduler: SchedulerLink
    changes: Changes = field(default_factory=Changes)
