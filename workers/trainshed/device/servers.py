"""The actor's side of its fork servers: the warm one, and one for a job that cannot use that."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import msgpack

from trainshed.device.environment import default_variables, search_path
from trainshed.device.fence import process_options
from trainshed.device.packages import Packages
from trainshed.device.startup import Consulted
from trainshed_core.errors import JobError
from trainshed_core.frames import next_frame
from trainshed_core.launch import Fence

START_SECONDS = 600
"""How long importing torch may take. A cold network file system needs minutes."""
SPARE_SECONDS = 600
"""How long a job's own fork server is kept for the next job that needs the same."""
_STACK_SIGNAL = signal.SIGRTMAX - 5
"""Has a rank write its Python stacks. Job code is unlikely to use this one, unlike SIGUSR1."""
_STACK_SECONDS = 1


class ForkServer:
    def __init__(
        self, variables: Mapping[str, str], node: Path, fence: Fence | None = None
    ) -> None:
        self.variables = variables
        self.is_fenced = fence is not None
        self.consulted = Consulted()
        self._control, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._log = open(os.memfd_create("output"), "rb")  # noqa: SIM115, PTH123
        self._stacks = os.memfd_create("stacks")
        self._writer: asyncio.StreamWriter | None = None
        descriptors = (theirs.fileno(), lifeline, self._stacks)
        arguments = [*map(str, descriptors), str(_STACK_SIGNAL), str(node)]
        server = [sys.executable, "-Pum", "trainshed.device.forkserver", *arguments]
        with theirs, process_options(server, variables, descriptors, fence) as (command, options):
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, **options
            )
        os.close(lifeline)

    async def ready(self) -> None:
        """Wait until it has imported torch. Raises JobError with its output if it cannot."""
        self._answers, self._writer = await asyncio.open_connection(sock=self._control.dup())
        what = f"torch did not load on {socket.gethostname()}"
        try:
            answer = await asyncio.wait_for(next_frame(self._answers), START_SECONDS)
        except TimeoutError:
            raise JobError(f"{what} within {START_SECONDS} s; check that node's disks") from None
        if answer is None:
            self._log.seek(0)
            raise JobError(f"{what}:\n{self._log.read().decode(errors='replace')[-4000:]}")
        self.consulted = msgpack.decode(answer, type=Consulted)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def ended(self) -> None:
        await asyncio.to_thread(self._process.wait)

    def fork(self, descriptors: list[int]) -> None:
        socket.send_fds(self._control, [b"."], descriptors)

    async def child_pid(self) -> int | None:
        """Of the child just forked. A fenced server runs a member's code, and may name any."""
        pid = await self.answer()
        if pid is None or not self.is_fenced:
            return pid
        with suppress(psutil.Error, ValueError, OverflowError):
            return pid if psutil.Process(pid).ppid() == self.pid else None
        return None

    async def answer(self) -> int | None:
        """Its next number, or None if it has died."""
        body = await next_frame(self._answers)
        return None if body is None else msgpack.decode(body, type=int)

    async def stack_of(self, pid: int) -> str:
        """The main thread's Python stack in the child `pid`, the innermost call first."""
        os.ftruncate(self._stacks, 0)
        os.lseek(self._stacks, 0, os.SEEK_SET)
        os.kill(pid, _STACK_SIGNAL)
        text = b""
        for _ in range(20):
            await asyncio.sleep(_STACK_SECONDS / 20)
            before, text = text, os.pread(self._stacks, 2**20, 0)
            if text and text == before:
                break
        # The threads come newest first, each under a line of its own.
        return text.decode().rpartition("first):\n")[2].rstrip()

    def close(self) -> None:
        """End it. Call it only while it has no child."""
        self._process.kill()
        self._process.wait()
        if self._writer:
            self._writer.close()
        self._control.close()
        self._log.close()
        os.close(self._lifeline)
        os.close(self._stacks)


class ForkServers:
    """Chooses the fork server for a job. A device runs one job at a time, so it needs two."""

    def __init__(self, cpus: int, node: Path) -> None:
        self._node = node
        self.warm = ForkServer(default_variables(cpus), node)
        self._spare: ForkServer | None = None
        self._expiry: asyncio.TimerHandle | None = None

    async def choose(
        self, variables: Mapping[str, str], packages: Packages | None, fence: Fence | None
    ) -> ForkServer:
        """A server whose imports have seen as much of these as can matter to them.

        Either can make a new server run the job's code. So it starts inside the job's fence, and
        serves no other attempt.
        """
        wanted = self._needed(variables, packages)
        if wanted == self.warm.variables:
            return self.warm
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None
        if fence:
            wanted |= {name: v for name, v in fence.variables.items() if name not in variables}
        elif self._spare and self._spare.alive and self._spare.variables == wanted:
            return self._spare
        self.close_spare()
        spare = self._spare = ForkServer(wanted, self._node, fence)
        try:
            await spare.ready()
        except BaseException as error:
            self.close_spare()
            if isinstance(error, JobError):
                raise JobError(f"environment: with the job's vars and pip, {error}") from None
            raise
        return spare

    def release(self) -> None:
        """The job is over."""
        if self._spare and self._spare.is_fenced:
            self.close_spare()
        elif self._spare and not self._expiry:
            self._expiry = asyncio.get_running_loop().call_later(SPARE_SECONDS, self.close_spare)

    def kill_orphans(self) -> None:
        """End what the actor has adopted from a fork server that was killed."""
        servers = {server.pid for server in (self.warm, self._spare) if server}
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.pid not in servers:
                    for process in (*child.children(recursive=True), child):
                        with suppress(psutil.Error):
                            process.kill()

    def close_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare:
            spare.close()
            if spare.is_fenced:
                self.kill_orphans()

    def _needed(self, variables: Mapping[str, str], packages: Packages | None) -> dict[str, str]:
        consulted, default = self.warm.consulted, self.warm.variables
        needed = {**default, **consulted.variables_among(variables)}
        site = str(packages.site) if packages and consulted.any_package_of(packages.names) else None
        # Relative entries lie in the job's code, which the rank puts on the path itself.
        own = [path for path in variables.get("PYTHONPATH", "").split(":") if path.startswith("/")]
        if site or own:
            # The node's stays on the path, since Trainshed itself may be found there.
            needed["PYTHONPATH"] = search_path(*own, site, default.get("PYTHONPATH"))
        return needed
