"""The scheduler's life: a pass whenever something has changed, until it is told to stop."""

import asyncio
import logging
import secrets
import socket
from contextlib import suppress

from msgspec import msgpack

from trainshed_core.frames import frame, next_frame
from trainshed_core.storage import Storage
from trainshed_service import layout
from trainshed_service.errors import DiskFull, Unavailable
from trainshed_service.scheduler.context import SchedulerContext
from trainshed_service.scheduler.embedded_cluster import EmbeddedCluster
from trainshed_service.scheduler.messages import Changed, Seen, Stop, ToScheduler, Watch
from trainshed_service.scheduler.pool import ActorSetup, Pool
from trainshed_service.scheduler.scheduler import Scheduler
from trainshed_service.scheduler.shared_cluster import SharedCluster
from trainshed_service.settings import Settings
from trainshed_service.store.database import Database
from trainshed_service.store.store import Store

logger = logging.getLogger(__name__)

IDLE_PASS_SECONDS = 2
"""The time between passes when nothing wakes the loop."""
STOPPED = "the service was stopped"


async def run_scheduler(settings: Settings, link: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=link)
    await SchedulerLoop(settings, reader, writer).run()


class SchedulerLoop:
    def __init__(
        self, settings: Settings, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._settings = settings
        self._reader, self._writer = reader, writer
        self._woken = asyncio.Event()
        self._seen = ""
        wake = self._woken.set
        storage = Storage(settings.storage)
        context = SchedulerContext(
            Store(Database(settings.database)),
            storage,
            lambda job_id: writer.write(frame(Changed(job_id))),
        )
        # On a shared cluster each node chooses its own folder.
        node_dir = None if settings.ray_address else str(settings.home / "node")
        pool = Pool(ActorSetup(node_dir, storage.url, _probe(storage)), wake)
        kind = SharedCluster if settings.ray_address else EmbeddedCluster
        self._cluster = kind(pool, settings.idle_seconds, wake)
        self._scheduler = Scheduler(context, self._cluster, wake)

    async def run(self) -> None:
        await self._cluster.refresh()
        tasks = [asyncio.create_task(c) for c in (self._listen(), self._watch(), self._schedule())]
        done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
        done.pop().result()
        await self._stop()

    async def _listen(self) -> None:
        """Until we are told to stop."""
        while body := await next_frame(self._reader):
            match msgpack.decode(body, type=ToScheduler):
                case Stop():
                    return
                case Watch(job_id):
                    self._scheduler.watch(job_id)
                case _:
                    self._woken.set()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._cluster.refresh_seconds)
            await self._cluster.refresh()

    async def _schedule(self) -> None:
        away = False
        while True:
            self._woken.clear()
            self._scheduler.reap()
            self._cluster.drop_broken()
            self._publish()
            try:
                backoff_seconds = await self._scheduler.schedule()
                away = False
            except (Unavailable, DiskFull) as error:
                if not away:
                    logger.warning("%s; no job starts until that changes", error)
                away, backoff_seconds = True, 0.5
            self._cluster.keep_warm()
            self._publish()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(backoff_seconds or 1e9, IDLE_PASS_SECONDS)):
                    await self._woken.wait()

    def _publish(self) -> None:
        seen = self._cluster.describe().model_dump_json()
        if seen != self._seen:
            self._seen = seen
            self._writer.write(frame(Seen(seen)))

    async def _stop(self) -> None:
        attempts = [attempt for _, attempt in self._scheduler.running]
        for attempt in attempts:
            attempt.suspend(STOPPED)
        if tasks := [attempt.task for attempt in attempts]:
            await asyncio.wait(tasks, timeout=self._settings.stop_timeout_seconds)
        if late := [attempt for attempt in attempts if not attempt.task.done()]:
            for attempt in late:
                logger.warning(
                    "job %s stored no checkpoint within the stop timeout, and loses its work "
                    "since the last one; raise TRAINSHED_STOP_TIMEOUT_SECONDS",
                    attempt.claim.job_id,
                )
                attempt.abort(STOPPED)
            await asyncio.wait([attempt.task for attempt in late], timeout=3)
        self._cluster.close()


def _probe(storage: Storage) -> str:
    if names := storage.names_in(layout.PROBES):
        return f"{layout.PROBES}/{names[0]}"
    path = f"{layout.PROBES}/{secrets.token_hex(16)}"
    with storage.draft() as (file, draft):
        file.write(b"probe")
        file.close()
        storage.publish(draft, path)
    return path
