"""Keeps the `reason` of each queued job true, writing only those that change."""

import asyncio
import re
from collections.abc import Callable, Iterable
from itertools import islice

from trainshed_core.schemas.jobs import State
from trainshed_service.scheduler.context import SchedulerContext
from trainshed_service.scheduler.entry import JobEntry

MAX_WRITES = 500
"""The most reasons beyond the queue's front that one pass writes."""
HELD = "the queue is held"
_WAIT = re.compile(rf"(^|; )(waiting for |{HELD}).*", re.DOTALL)


class Reasons:
    def __init__(self, context: SchedulerContext, wake: Callable[[], None]) -> None:
        self._context = context
        self._wake = wake
        self._unexplained: set[JobEntry] = set()

    def outdate(self, entries: Iterable[JobEntry]) -> None:
        self._unexplained.update(entries)

    async def write(
        self, front: dict[JobEntry, str], behind: Callable[[JobEntry], str | None]
    ) -> None:
        """Give the jobs in `front` these reasons, and other outdated ones that of `behind`."""
        others = list(islice(self._unexplained.difference(front), MAX_WRITES))
        waits = {e: why for e in others if self._is_queued(e) and (why := behind(e))} | front
        reasons = {entry: _after_cause(entry.row.reason, why) for entry, why in waits.items()}
        if changed := {e: reason for e, reason in reasons.items() if reason != e.row.reason}:
            by_id = {entry.row.id: reason for entry, reason in changed.items()}
            await asyncio.to_thread(self._context.store.attempts.explain, by_id)
            for entry, reason in changed.items():
                entry.row = entry.row._replace(reason=reason)
        self._unexplained.difference_update(others)
        self._unexplained.update(front)  # Others may push them out of the front.
        if len(others) == MAX_WRITES:
            self._wake()

    def _is_queued(self, entry: JobEntry) -> bool:
        is_open = self._context.jobs.get(entry.row.id) is entry
        return is_open and entry.row.state == State.QUEUED and not entry.attempt


def _after_cause(reason: str, wait: str) -> str:
    """Keep why the job came back to the queue, before what it now waits for."""
    cause = _WAIT.sub("", reason)
    return f"{cause}; {wait}" if cause else wait
