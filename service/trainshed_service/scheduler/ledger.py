"""The scheduler's copy of the open jobs' rows. A pass reads only those that may have changed."""

import asyncio
import time
from collections.abc import Callable
from itertools import islice

from trainshed_core.schemas.jobs import State
from trainshed_service.scheduler.context import SchedulerContext
from trainshed_service.scheduler.entry import JobEntry
from trainshed_service.scheduler.queue import JobQueue
from trainshed_service.store.attempts import OpenJob

REREAD_SECONDS = 30
"""How often all rows are read anyway, in case one changed and nobody said so."""
_MAX_IDS = 500
"""The most job ids in one query."""


class Ledger:
    def __init__(
        self, context: SchedulerContext, on_fault: Callable[[str, Exception], None]
    ) -> None:
        """`on_fault` is told of a job whose stored config cannot be read."""
        self.jobs = context.jobs
        self.queue = JobQueue()
        self._store = context.store.attempts
        self._on_fault = on_fault
        self._stale: set[str] = set()
        self._reread_at = 0.0

    def invalidate(self, job_id: str | None) -> None:
        """Have the next `read` fetch this job's row, or with None every row."""
        if job_id is None:
            self._reread_at = 0
        else:
            self._stale.add(job_id)

    async def read(self) -> list[JobEntry]:
        """Bring the entries up to date. Gives those that are new or have changed."""
        stale, self._stale = self._stale, set()
        whole = time.monotonic() >= self._reread_at or len(stale) > _MAX_IDS
        if whole:
            self._reread_at = time.monotonic() + REREAD_SECONDS
        elif not stale:
            return []
        try:
            rows, new = await asyncio.to_thread(self._fetch, None if whole else stale)
        except BaseException:
            self.invalidate(None)
            raise
        changed = []
        for job_id in list(self.jobs) if whole else stale & self.jobs.keys():
            entry, row = self.jobs[job_id], rows.get(job_id)
            if row != entry.row:
                self._replace(entry, row)
                changed.append(entry)
        for job_id, loaded in new.items():
            if isinstance(loaded, Exception):
                self._on_fault(job_id, loaded)
            else:
                self._insert(loaded)
                changed.append(loaded)
        return [entry for entry in changed if entry.row.id in self.jobs]

    def forget(self, job_id: str) -> None:
        """Leave the job out until all rows are next read."""
        self._stale.discard(job_id)
        if entry := self.jobs.get(job_id):
            self._replace(entry, None)

    def _fetch(
        self, job_ids: set[str] | None
    ) -> tuple[dict[str, OpenJob], dict[str, JobEntry | Exception]]:
        """The rows, and entries for those of them that have none yet."""
        rows = {row.id: row for row in self._store.open_jobs(job_ids)}
        loaded: dict[str, JobEntry | Exception] = {}
        unknown = (job_id for job_id in rows if job_id not in self.jobs)
        while some := list(islice(unknown, _MAX_IDS)):
            for job_id, config in self._store.configs(some).items():
                try:
                    loaded[job_id] = JobEntry.of(rows[job_id], config)
                except Exception as error:
                    loaded[job_id] = error
        return rows, loaded

    def _insert(self, entry: JobEntry) -> None:
        self.jobs[entry.row.id] = entry
        if entry.row.state == State.QUEUED:
            self.queue.add(entry)

    def _replace(self, entry: JobEntry, row: OpenJob | None) -> None:
        """Without a row the job has ended or paused. Its entry stays while its attempt does."""
        if entry.row.state == State.QUEUED:
            self.queue.remove(entry)
        if row or entry.attempt:
            entry.row = row or entry.row._replace(state=State.CANCELLED)
            self._insert(entry)
        else:
            del self.jobs[entry.row.id]
