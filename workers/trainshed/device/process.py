"""The actor's side of the fork server and of a rank's process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import msgpack, structs

from trainshed.device.environment import harmless_variables
from trainshed.device.outbox import Outbox
from trainshed.device.output import Output
from trainshed_core.at import At
from trainshed_core.errors import JobError
from trainshed_core.events import LogBatch
from trainshed_core.frames import frame, next_frame
from trainshed_core.launch import Launch
from trainshed_core.protocol import Command, Failed, Message, Outcome, Progress

STOPPED_SECONDS = 3
"""How long a process may lie stopped by a signal before it counts as frozen."""
EXIT_SECONDS = 10
"""How long a process may take to exit once its work is done."""
_READ_BYTES = 2**16
_MESSAGE = msgpack.Decoder(Message)


class ForkServer:
    def __init__(self, cpus: int, log: Path) -> None:
        self._control, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._log = log
        descriptors = (theirs.fileno(), lifeline)
        variables = {"OMP_NUM_THREADS": str(cpus), "PYTHONIOENCODING": "utf-8:backslashreplace"}
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-Pum", "trainshed.device.forkserver", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=harmless_variables() | variables,
            )
        os.close(lifeline)

    async def ready(self) -> None:
        self._answers, self._writer = await asyncio.open_connection(sock=self._control.dup())
        answer = await self.answer()
        said = self._log.read_text(errors="replace")[-4000:]
        self._log.unlink()
        if answer is None:
            raise JobError(f"torch did not load on {socket.gethostname()}:\n{said}")

    async def ended(self) -> None:
        await asyncio.to_thread(self._process.wait)

    def fork(self, descriptors: list[int]) -> None:
        socket.send_fds(self._control, [b"."], descriptors)

    async def answer(self) -> int | None:
        """Its next number, or None if it has died."""
        with suppress(ConnectionError, ValueError):
            return int(await self._answers.readline())
        return None


class RankProcess:
    """A child of the fork server. Its outbox ends with exactly one outcome, whatever it does."""

    def __init__(self, secrets: Collection[str]) -> None:
        self.outbox = Outbox()
        self.pid: int | None = None
        self._output = Output(secrets)
        self._lifeline: int | None = None
        self._at: At | None = None
        self._outcome: Outcome | None = None
        self._stopped_since: float | None = None

    async def start(self, server: ForkServer, launch: Launch, listener: int | None) -> None:
        lifeline, self._lifeline = os.pipe()
        output, their_output = os.pipe()
        link, their_link = socket.socketpair()
        theirs = [lifeline, their_output, their_link.detach()]
        theirs += [] if listener is None else [listener]
        server.fork(theirs)
        for descriptor in theirs:
            os.close(descriptor)
        messages, self._commands = await asyncio.open_connection(sock=link)
        self._commands.write(frame(launch))
        printed = asyncio.StreamReader()
        self._pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(printed), os.fdopen(output, "rb")
        )
        self.pid = await server.answer()
        self._supervisor = asyncio.create_task(self._supervise(server, messages, printed))

    def command(self, command: Command) -> None:
        if not self._commands.is_closing():
            self._commands.write(frame(command))

    def kill(self) -> None:
        """End the process and all that it started."""
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None
            if self.pid:  # In case the job has closed descriptors that it did not open.
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)

    async def ended(self) -> None:
        await asyncio.shield(self._supervisor)

    def check_frozen(self) -> None:
        if self._lifeline is None or self.pid is None:
            return
        with suppress(psutil.Error):
            if psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
                self._stopped_since = None
                return
            self._stopped_since = self._stopped_since or time.monotonic()
            if time.monotonic() - self._stopped_since > STOPPED_SECONDS:
                frozen = Failed("the process was stopped by a signal", retry=True, at=self._at)
                self._outcome = self._outcome or frozen
                self.kill()

    async def _supervise(
        self, server: ForkServer, messages: asyncio.StreamReader, printed: asyncio.StreamReader
    ) -> None:
        readers = [
            asyncio.create_task(self._read_messages(messages)),
            asyncio.create_task(self._read_output(printed)),
        ]
        code = await server.answer()
        self.kill()
        self.outbox.lift_limit()
        # Only a process that left the session could still hold the other ends.
        for late in (await asyncio.wait(readers, timeout=2))[1]:
            late.cancel()
        self._commands.close()
        self._pipe.close()
        self.outbox.put(self._outcome or Failed(_death(code), retry=True, at=self._at), 0)

    async def _read_messages(self, stream: asyncio.StreamReader) -> None:
        while body := await next_frame(stream):
            message = _MESSAGE.decode(body)
            if isinstance(message, Failed):
                mask = self._output.mask
                traceback = message.traceback and mask(message.traceback)
                message = structs.replace(
                    message, message=mask(message.message), traceback=traceback
                )
            if isinstance(message, Outcome):
                # Held back until the process has gone, so that it follows the last log line.
                self._outcome = message
                asyncio.get_running_loop().call_later(EXIT_SECONDS, self.kill)
                return
            if isinstance(message, Progress):
                self._at = message.at
            self.outbox.put(message, len(body))
            await self.outbox.room()

    async def _read_output(self, stream: asyncio.StreamReader) -> None:
        count = 0
        data = b"."
        while data:
            data = await stream.read(_READ_BYTES)
            if lines := self._output.feed(data):
                size = len(data) + 64 * len(lines)
                self.outbox.put(LogBatch(count, time.time_ns() // 1_000_000, lines), size)
                count += len(lines)
            if 0 < len(data) < _READ_BYTES:  # Or each line would be a message and a row of its own.
                await asyncio.sleep(0.005)
            await self.outbox.room()


def _death(code: int | None) -> str:
    if code is None:
        return "the device's fork server died"
    if code >= 0:
        return f"the process exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = ", as happens when a machine runs out of memory" if -code == signal.SIGKILL else ""
    return f"the process was killed by {name}{hint}"
