"""The scheduler's life: a pass whenever something has changed, until it is told to stop."""

import asyncio
import logging
import socket
from contextlib import suppress

from msgspec import msgpack

from trainshed_core.frames import frame, next_frame
from trainshed_core.storage import Storage
from trainshed_service.errors import DiskFull, RayDamaged, Unavailable
from trainshed_service.fencing import fence_policy
from trainshed_service.scheduler.context import SchedulerContext
from trainshed_service.scheduler.disks import Disks
from trainshed_service.scheduler.embedded_cluster import EmbeddedCluster
from trainshed_service.scheduler.messages import (
    Alive,
    Changed,
    Seen,
    Stop,
    ToScheduler,
    Wake,
    Watch,
    WorkLost,
)
from trainshed_service.scheduler.pool import ActorSetup
from trainshed_service.scheduler.scheduler import Scheduler
from trainshed_service.scheduler.shared_cluster import SharedCluster
from trainshed_service.settings import Settings
from trainshed_service.store.database import Database
from trainshed_service.store.store import Store

logger = logging.getLogger(__name__)

IDLE_PASS_SECONDS = 2
"""The time between passes when nothing wakes the loop."""
BEAT_SECONDS = 5
STOPPED = "the service was stopped"


async def run_scheduler(settings: Settings, probe: str, link: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=link)
    await SchedulerLoop(settings, probe, reader, writer).run()


class SchedulerLoop:
    def __init__(
        self,
        settings: Settings,
        probe: str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._settings = settings
        self._reader, self._writer = reader, writer
        self._woken = asyncio.Event()
        self._seen = ""
        wake = self._woken.set
        storage = Storage(settings.storage, probe)
        database = Database(settings.database)
        context = SchedulerContext(
            Store(database),
            storage,
            lambda job_id: writer.write(frame(Changed(job_id))),
            fence_policy=fence_policy(settings, database, storage),
        )
        # On a shared cluster each node chooses its own folder.
        node_dir = None if settings.ray_address else settings.home / "node"
        setup = ActorSetup(str(node_dir) if node_dir else None, storage.url, probe)
        kind = SharedCluster if settings.ray_address else EmbeddedCluster
        self._cluster = kind(setup, settings.idle_seconds, wake)
        folders = [database.path.parent] if database.is_sqlite else []
        self._disks = Disks(storage, probe, [*folders, node_dir] if node_dir else folders, wake)
        self._scheduler = Scheduler(context, self._cluster, self._disks, wake)

    async def run(self) -> None:
        beating = asyncio.create_task(self._beat())
        await self._cluster.refresh()
        await self._disks.check(write=False)
        chores = self._listen(), self._watch(), self._disks.watch(), self._schedule()
        tasks = [asyncio.create_task(chore) for chore in chores]
        done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
        try:
            done.pop().result()
        except RayDamaged as error:
            self._publish(f"{error}; Ray is starting again")
            await self._stop(str(error))
            raise
        await self._stop(STOPPED)
        beating.cancel()

    async def _beat(self) -> None:
        while True:
            self._writer.write(frame(Alive()))
            await asyncio.sleep(BEAT_SECONDS)

    async def _listen(self) -> None:
        """Until we are told to stop."""
        while body := await next_frame(self._reader):
            match msgpack.decode(body, type=ToScheduler):
                case Stop():
                    return
                case Watch(job_id):
                    self._scheduler.watch(job_id)
                case Wake(job_id):
                    self._scheduler.ledger.invalidate(job_id)
                    self._woken.set()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._cluster.refresh_seconds)
            await self._cluster.refresh()

    async def _schedule(self) -> None:
        away: str | None = None
        while True:
            self._woken.clear()
            self._scheduler.reap()
            self._cluster.drop_broken()
            self._publish(away)
            try:
                backoff_seconds = await self._scheduler.schedule()
                away = None
            except (Unavailable, DiskFull) as error:
                if not away:
                    logger.warning("%s; no job starts until that changes", error)
                # Without the database's address, since `/readyz` shows this to anybody.
                what = "has no room" if isinstance(error, DiskFull) else "takes no writes"
                away, backoff_seconds = f"the database {what}; see the service's log", 0.5
            self._cluster.keep_warm()
            self._publish(away)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(backoff_seconds or 1e9, IDLE_PASS_SECONDS)):
                    await self._woken.wait()

    def _publish(self, fault: str | None) -> None:
        cluster = self._cluster.describe()
        if reason := self._scheduler.hold or fault:
            cluster = cluster.model_copy(update={"ready": False, "reason": reason})
        seen = cluster.model_dump_json()
        if seen != self._seen:
            self._seen = seen
            self._writer.write(frame(Seen(seen)))

    async def _stop(self, reason: str) -> None:
        attempts = [attempt for _, attempt in self._scheduler.running]
        for attempt in attempts:
            attempt.suspend(reason)
            attempt.set_awaited("to stop")
        if tasks := [attempt.task for attempt in attempts]:
            await asyncio.wait(tasks, timeout=self._settings.stop_timeout_seconds)
        late = [attempt for attempt in attempts if not attempt.task.done()]
        unsaved = [attempt for attempt in attempts if attempt in late or attempt.has_lost_work]
        if lost := [attempt.claim.job_id for attempt in unsaved if attempt.training]:
            self._writer.write(frame(WorkLost(lost)))
        if late:
            for attempt in late:
                logger.warning(
                    "job %s stored no checkpoint within the stop timeout, and loses its work "
                    "since the last one; raise TRAINSHED_STOP_TIMEOUT_SECONDS",
                    attempt.claim.job_id,
                )
                attempt.abort(STOPPED)
            await asyncio.wait([attempt.task for attempt in late], timeout=3)
        self._cluster.close()
