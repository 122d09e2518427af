"""The actor's side of a rank's process."""

import asyncio
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil
from msgspec import msgpack, structs

from trainshed.device.exits import describe_exit
from trainshed.device.job_files import check_part
from trainshed.device.outbox import Outbox
from trainshed.device.output import Output
from trainshed.device.servers import ForkServer
from trainshed_core.at import At
from trainshed_core.errors import JobError
from trainshed_core.events import LogBatch, Media
from trainshed_core.frames import frame, next_frame
from trainshed_core.launch import Launch
from trainshed_core.protocol import (
    CheckpointPart,
    Command,
    Failed,
    Message,
    Outcome,
    PackageVersions,
    Progress,
)

STOPPED_SECONDS = 3
"""How long a process may lie stopped by a signal before it counts as frozen."""
EXIT_SECONDS = 10
"""How long a process may take to exit once its work is done."""
LAST_WRITES_SECONDS = 1
"""A file that was modified this shortly before a process was killed may be half written."""
VERSIONS_SECONDS = 1
"""The packages' versions are sent this long after the start, or with a short job's outcome."""
_READ_BYTES = 2**16
_MESSAGE = msgpack.Decoder(Message)


@dataclass(frozen=True)
class Interruption:
    """What is known of the files that a process was writing when it was killed."""

    open_files: frozenset[str] = frozenset()
    since: float = math.inf
    """Where its open files are unknown: any file that was modified after this time."""


class RankProcess:
    """A child of the fork server. Its outbox ends with exactly one outcome, whatever it does."""

    def __init__(
        self, server: ForkServer, output: Output, versions: Callable[[], dict[str, str]]
    ) -> None:
        """`versions` gives those of the job's packages."""
        self.outbox = Outbox()
        self.pid: int | None = None
        self.interruption: Interruption | None = None
        """Set once a signal has ended it."""
        self.lost_server = False
        self._runs_script = False
        self._server = server
        self._output = output
        self._versions: Callable[[], dict[str, str]] | None = versions
        self._work_dir = ""
        self._lifeline: int | None = None
        self._at: At | None = None
        self._outcome: Outcome | None = None
        self._seen_stopped_at: float | None = None
        self._stopped_seconds = 0.0

    async def start(self, launch: Launch, listener: int | None) -> None:
        self._runs_script = bool(launch.spec.config.get("script"))
        self._work_dir = launch.spec.work_dir
        if launch.spec.rank:
            self._versions = None
        lifeline, self._lifeline = os.pipe()
        output, their_output = os.pipe()
        link, their_link = socket.socketpair()
        theirs = [lifeline, their_output, their_link.detach()]
        theirs += [] if listener is None else [listener]
        with suppress(ConnectionError):  # A dead server gives no pid, which is reported below.
            self._server.fork(theirs)
        for descriptor in theirs:
            os.close(descriptor)
        messages, self._commands = await asyncio.open_connection(sock=link)
        self._commands.write(frame(launch))
        printed = asyncio.StreamReader()
        self._pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(printed), os.fdopen(output, "rb")
        )
        self.pid = await self._server.child_pid()
        self._supervisor = asyncio.create_task(self._supervise(messages, printed))

    def command(self, command: Command) -> None:
        if not self._commands.is_closing():
            self._commands.write(frame(command))

    def kill(self) -> None:
        """End the process and all that it started."""
        if self._lifeline is not None and self.pid:
            self.interruption = Interruption(_stop_writing(self.pid))
        self._cut_lifeline()

    def _cut_lifeline(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None
            if self.pid:  # In case the job has closed descriptors that it did not open.
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)

    async def ended(self) -> None:
        await asyncio.shield(self._supervisor)

    async def stack(self) -> str:
        if self._lifeline is None or self.pid is None:
            return ""
        with suppress(ProcessLookupError, psutil.Error):
            # The rank's process only supervises a script, which is its child.
            children = psutil.Process(self.pid).children() if self._runs_script else []
            return await self._server.stack_of(children[0].pid if children else self.pid)
        return ""

    def check_frozen(self) -> None:
        if self._lifeline is None or self.pid is None:
            return
        with suppress(psutil.Error):
            if psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
                self._seen_stopped_at, self._stopped_seconds = None, 0
                return
            now = time.monotonic()
            # A long gap between two looks means that we were frozen along with it.
            self._stopped_seconds += min(now - (self._seen_stopped_at or now), STOPPED_SECONDS)
            self._seen_stopped_at = now
            if self._stopped_seconds > STOPPED_SECONDS:
                frozen = Failed("the process was stopped by a signal", retry=True, at=self._at)
                self._outcome = self._outcome or frozen
                self.kill()

    async def _supervise(
        self, messages: asyncio.StreamReader, printed: asyncio.StreamReader
    ) -> None:
        readers = [
            asyncio.create_task(self._read_messages(messages)),
            asyncio.create_task(self._read_output(printed)),
        ]
        asyncio.get_running_loop().call_later(VERSIONS_SECONDS, self._send_versions)
        code = await self._server.answer()
        self.lost_server = code is None
        if code is None:
            self.kill()
        elif code < 0:
            self._note_sudden_end()
        self._cut_lifeline()
        self.outbox.lift_limit()
        # Only a process that the fork server could not end still holds the other ends.
        for late in (await asyncio.wait(readers, timeout=2))[1]:
            late.cancel()
        self._commands.close()
        self._pipe.close()
        self._send_versions()
        self.outbox.put(self._outcome or Failed(describe_exit(code), retry=True, at=self._at), 0)

    async def _read_messages(self, stream: asyncio.StreamReader) -> None:
        while body := await next_frame(stream):
            message = _MESSAGE.decode(body)
            if isinstance(message, Failed):
                mask = self._output.mask
                traceback = message.traceback and mask(message.traceback)
                message = structs.replace(
                    message, message=mask(message.message), traceback=traceback
                )
            if isinstance(message, Media):
                message = self._masked(message)
            if isinstance(message, CheckpointPart):
                try:
                    check_part(message, self._work_dir)
                except JobError as error:
                    message = Failed(str(error), retry=False, at=self._at)
                    self.kill()
            if isinstance(message, Outcome):
                # Held back until the process has gone, so that it follows the last log line.
                self._outcome = message
                if self._runs_script and isinstance(message, Failed) and message.traceback is None:
                    self._note_sudden_end()  # Of the script, which its supervisor has outlived.
                asyncio.get_running_loop().call_later(EXIT_SECONDS, self.kill)
                return
            if isinstance(message, Progress):
                self._at = message.at
            self.outbox.put(message, len(body))
            await self.outbox.room()

    def _note_sudden_end(self) -> None:
        self.interruption = self.interruption or Interruption(
            since=time.time() - LAST_WRITES_SECONDS
        )

    def _send_versions(self) -> None:
        if versions := self._versions:
            self._versions = None
            self.outbox.put(PackageVersions(versions()), 0)

    def _masked(self, item: Media) -> Media:
        mask = self._output.mask
        data = (
            mask(item.data.decode(errors="replace")).encode() if item.kind == "text" else item.data
        )
        return structs.replace(item, data=data, caption=mask(item.caption))

    async def _read_output(self, stream: asyncio.StreamReader) -> None:
        count = 0
        data = None
        while data != b"":
            try:
                async with asyncio.timeout(self._output.seconds_to_redraw()):
                    data = await stream.read(_READ_BYTES)
                lines = self._output.feed(data)
            except TimeoutError:
                lines = []
            if lines := lines + self._output.redrawn():
                size = sum(len(line) + 64 for line in lines)
                self.outbox.put(LogBatch(count, time.time_ns() // 1_000_000, lines), size)
                count += len(lines)
            if data and len(data) < _READ_BYTES:  # Or each line would be a message and a row.
                await asyncio.sleep(0.005)
            await self.outbox.room()


def _stop_writing(pid: int) -> frozenset[str]:
    """Stop a rank and its descendants, and give the files that they have open for writing."""
    paths: set[str] = set()
    with suppress(psutil.Error, ProcessLookupError):
        os.killpg(pid, signal.SIGSTOP)
        rank = psutil.Process(pid)
        for process in (rank, *rank.children(recursive=True)):
            with suppress(psutil.Error):
                paths.update(file.path for file in process.open_files() if file.mode != "r")
    return frozenset(paths)
