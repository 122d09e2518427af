"""Keeps the scheduler's process alive, from the API's process.

Ray's calls block while its head is away, and Ray may end its driver. So the driver is a process
of its own, and whatever goes wrong with it has one remedy: start it again.
"""

import asyncio
import fcntl
import logging
import os
import shutil
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import msgpack

from trainshed_core.frames import frame, next_frame
from trainshed_core.schemas.cluster import Cluster
from trainshed_service.backend import Changes
from trainshed_service.scheduler.awake import within
from trainshed_service.scheduler.messages import (
    WATCH_SECONDS,
    Alive,
    Changed,
    Configure,
    Ended,
    FromScheduler,
    Seen,
    Stop,
    ToScheduler,
    Wake,
    Watch,
    WorkLost,
)
from trainshed_service.settings import Settings

logger = logging.getLogger(__name__)
_MESSAGE = msgpack.Decoder(FromScheduler)
_RAY_DIR_PREFIX = "trainshed-ray-"
START_SECONDS = 300
"""How long a new scheduler may take to start or join Ray."""
SILENT_SECONDS = 60
"""How long a running scheduler may send nothing."""
MAX_FAILED_STARTS = 3
"""After so many in a row of its own Ray, the service calls itself unhealthy. It keeps trying."""


class Supervisor:
    """The `SchedulerLink` of a real service. Make it on the event loop."""

    def __init__(
        self, settings: Settings, token: str, storage_probe: str, changes: Changes
    ) -> None:
        self._storage_probe = storage_probe
        self._settings = settings
        self._secrets = [s for s in (token, settings.read_token, settings.database_url) if s]
        self._changes = changes
        self._loop = asyncio.get_running_loop()
        self._writer: asyncio.StreamWriter | None = None
        self._stopping = asyncio.Event()
        self._wanted = asyncio.Event()
        self._has_devices = False
        self._watched: set[str] = set()
        self._watch_again = 0.0
        self._failed_starts = 0
        self.launched = asyncio.Event()
        self.lost_work: list[str] = []
        """After `stop`, the jobs that it cost their work since their last checkpoint."""
        self.cluster = self._not_ready("Ray is starting")
        self._task = asyncio.create_task(self._keep_alive())

    def start(self) -> None:
        self._wanted.set()

    @property
    def fault(self) -> str | None:
        own_ray_fails = self._failed_starts > MAX_FAILED_STARTS and not self._settings.ray_address
        return self.cluster.reason if own_ray_fails else None

    def wake(self, job_id: str | None = None) -> None:
        self._loop.call_soon_threadsafe(self._send, Wake(job_id))

    def watch(self, job_id: str) -> None:
        if time.monotonic() >= self._watch_again:
            self._watched, self._watch_again = set(), time.monotonic() + WATCH_SECONDS / 2
        if job_id not in self._watched:
            self._watched.add(job_id)
            self._loop.call_soon_threadsafe(self._send, Watch(job_id))

    async def stop(self) -> None:
        self._stopping.set()
        self._send(Stop())
        patience = self._settings.stop_timeout_seconds + 5 if self._has_devices else 0
        await asyncio.wait([self._task], timeout=patience)
        self._task.cancel()
        await asyncio.wait([self._task])

    def _send(self, message: ToScheduler) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))

    def _not_ready(self, reason: str) -> Cluster:
        return Cluster(ready=False, reason=reason, may_grow=bool(self._settings.ray_address))

    async def _keep_alive(self) -> None:
        if self._settings.lazy_scheduler:
            starting, self.cluster = self.cluster, self._not_ready("Ray starts with the next job")
            self.launched.set()
            await self._wanted.wait()
            self.cluster = starting
        delay = 0.0
        while True:
            began = time.monotonic()
            self._failed_starts += 1  # Until it shows that it is alive.
            try:
                reason = await self._run_once()
            except Exception as error:
                reason = f"cannot start the scheduler: {error}"
                self.launched.set()
            if self._stopping.is_set():
                return
            logger.warning("%s; starting the scheduler again", reason)
            self.cluster = self._not_ready(reason)
            delay = 0 if time.monotonic() - began > 30 else min(2 * delay + 0.5, 10)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)
                return

    async def _run_once(self) -> str:
        """Run one scheduler to its end, and give the reason for that."""
        ray_dir = self._new_ray_dir()
        ours, theirs = socket.socketpair()
        their_lifeline, lifeline = os.pipe()
        descriptors = (theirs.fileno(), their_lifeline)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-Pm", "trainshed_service.scheduler", *map(str, descriptors)),
            pass_fds=descriptors,
            stdin=asyncio.subprocess.DEVNULL,
            start_new_session=True,
            env=self._environment(),
        )
        theirs.close()
        # systemd's cleaner of temporary files passes over a folder that is locked.
        in_use = os.open(ray_dir.parent, os.O_RDONLY)
        try:
            fcntl.flock(in_use, fcntl.LOCK_SH)
            reader, self._writer = await asyncio.open_connection(sock=ours)
            self._send(
                Configure(self._settings.model_dump_json(), str(ray_dir), self._storage_probe)
            )
            self.launched.set()
            return await self._listen(reader)
        finally:
            self._has_devices = False
            if self._writer:
                self._writer.close()
            doomed = _family(process.pid)
            # We hold its end too, or the lifeline would die with the scheduler and end nobody.
            os.close(lifeline)
            os.close(their_lifeline)
            os.close(in_use)
            await asyncio.to_thread(_kill, doomed)
            await process.wait()
            if self._stopping.is_set():
                self._remove_ray_dir()

    async def _listen(self, reader: asyncio.StreamReader) -> str:
        """Until the scheduler ends or falls silent. Gives the reason."""
        patience = START_SECONDS
        while True:
            try:
                body = await within(patience, next_frame(reader))
            except TimeoutError:
                return f"the scheduler was silent for {patience} s"
            if not body:
                return "the scheduler's process ended"
            match _MESSAGE.decode(body):
                case Changed(job_id):
                    self._changes.notify(job_id)
                case Seen(cluster):
                    self.cluster = Cluster.model_validate_json(cluster)
                    self._has_devices = bool(self.cluster.devices)
                case Alive():
                    patience, self._failed_starts = SILENT_SECONDS, 0
                case WorkLost(job_ids):
                    self.lost_work = job_ids if self._stopping.is_set() else []
                case Ended(reason):
                    return reason

    def _environment(self) -> dict[str, str]:
        """Our own Ray inherits this, so it holds nothing that opens the API or the database."""
        variables = Settings.other_variables().items()
        return {name: value for name, value in variables if value not in self._secrets}

    def _new_ray_dir(self) -> Path:
        """A folder for Ray's sockets and logs, which `ray` in the home folder links to.

        A socket's path holds only about a hundred bytes, most of which Ray needs for itself.
        """
        self._remove_ray_dir()
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 12 else "/tmp"
        folder = Path(tempfile.mkdtemp(prefix=_RAY_DIR_PREFIX, dir=parent)) / "ray"
        folder.mkdir()
        (self._settings.home / "ray").symlink_to(folder)
        return folder

    def _remove_ray_dir(self) -> None:
        link = self._settings.home / "ray"
        if link.is_symlink():
            for folder in (link.readlink(), link.readlink().parent):
                if folder.name.startswith(_RAY_DIR_PREFIX):
                    shutil.rmtree(folder, ignore_errors=True)
            link.unlink()


def _family(pid: int) -> list[psutil.Process]:
    try:
        return [*(parent := psutil.Process(pid)).children(recursive=True), parent]
    except psutil.Error:
        return []


def _kill(processes: list[psutil.Process]) -> None:
    """Their lifelines end them too, but we want them gone before we go on."""
    deadline = time.monotonic() + 5
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
