"""The Ray actor that holds one device and runs one rank at a time on it."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import ray
from msgspec import structs

from trainshed.device.environment import interface_variables, read_secrets
from trainshed.device.process import ForkServer, RankProcess
from trainshed.device.workspace import Workspace, tidy
from trainshed_core.launch import REAL_HOME, DeviceInfo, Input, Launch, node_folder
from trainshed_core.protocol import Command, FileInfo, Message, Rendezvous
from trainshed_core.storage import CHUNK_BYTES, Storage

T = TypeVar("T")
HEARTBEAT_SECONDS = 4
POLL_SECONDS = 1
"""The longest that `poll` waits with nothing to give."""


class DeviceActor:
    """For each attempt the scheduler calls `enter`, `start`, `poll` until the end, and `leave`."""

    def __init__(self, cpus: int, node_dir: str | None) -> None:
        if home := os.environ.get(REAL_HOME):
            os.environ["HOME"] = home
        self._node = Path(node_dir) if node_dir else node_folder()
        self._node.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._server = ForkServer(cpus, self._node / f"start-{secrets.token_hex(8)}.log")
        self._storage: Storage | None = None
        self._workspace: Workspace | None = None
        self._listener: socket.socket | None = None
        self._process: RankProcess | None = None
        # The scheduler may give up on a call, which still runs here. `leave` must wait for it.
        self._turn = asyncio.Lock()

    async def warm_up(self, storage_url: str, probe: str) -> DeviceInfo:
        """`probe` names a stored file, to tell the service's storage from a path of its name."""
        self._storage = await asyncio.to_thread(_reach, storage_url, probe)
        await asyncio.to_thread(tidy, self._node)
        await self._server.ready()
        self._server_ended = asyncio.create_task(self._server.ended())
        gpu = next(map(str, ray.get_gpu_ids()), None)
        return DeviceInfo(os.getpid(), gpu, str(self._node), self._storage is not None)

    async def heartbeat(self) -> bool:
        """Whether the device is still of use. It answers at once when it no longer is."""
        await asyncio.wait([self._server_ended], timeout=HEARTBEAT_SECONDS)
        return not self._server_ended.done()

    async def enter(self, job_id: str, attempt: int) -> None:
        async with self._turn:
            self._workspace = await asyncio.to_thread(Workspace, self._node, job_id, attempt)

    async def gather(self, inputs: list[Input]) -> list[Input]:
        """Put the attempt's files in place. Gives those that must be sent with `receive`."""
        return await self._in_workspace(Workspace.gather, inputs, self._storage)

    async def receive(self, wanted: Input, chunk: bytes) -> None:
        await self._in_workspace(Workspace.receive, wanted, chunk)

    async def discard(self, folder: str) -> None:
        await self._in_workspace(Workspace.discard, folder)

    async def listen(self) -> Rendezvous:
        """Bind the port where a gang across nodes meets, on this node's address alone."""
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=4096)
        return Rendezvous(host, self._listener.getsockname()[1])

    async def start(self, launch: Launch, secret_names: list[str]) -> int | None:
        """Start the rank's process and give its pid."""
        values = read_secrets(secret_names)
        spans_nodes = launch.spec.rendezvous is not None
        interfaces = interface_variables(ray.util.get_node_ip_address()) if spans_nodes else {}
        launch = structs.replace(launch, variables=interfaces | launch.variables | values)
        listener, self._listener = self._listener, None
        process = RankProcess(values.values())
        async with self._turn:
            await process.start(self._server, launch, listener.detach() if listener else None)
            self._process = process
        return process.pid

    async def poll(self, acknowledged: int, pace_seconds: float) -> list[Message]:
        """The rank's messages after the first `acknowledged`, which are stored and may go."""
        assert self._process is not None
        self._process.check_frozen()
        return await self._process.outbox.deliver(acknowledged, pace_seconds, POLL_SECONDS)

    async def hurry(self) -> None:
        if self._process:
            self._process.outbox.hurry()

    async def command(self, command: Command) -> None:
        if self._process:
            self._process.command(command)

    async def kill(self) -> None:
        """End the rank's process. What it had sent can still be polled."""
        if process := self._process:
            process.kill()
            await process.ended()

    async def changed_artifacts(self) -> list[tuple[FileInfo, str]]:
        return await self._in_workspace(Workspace.changed_artifacts)

    async def store(self, moves: dict[str, str]) -> None:
        """Move local files straight to these paths of the storage."""
        assert self._storage is not None
        for source, path in moves.items():
            await asyncio.to_thread(self._storage.take, Path(source), path)
            Path(source).unlink()

    async def hand_over(self, source: str, start: int) -> bytes:
        """A chunk of a local file. A short one is the last, and the file is then removed."""

        def read() -> bytes:
            with Path(source).open("rb") as file:
                file.seek(start)
                chunk = file.read(CHUNK_BYTES)
            if len(chunk) < CHUNK_BYTES:
                Path(source).unlink()
            return chunk

        return await asyncio.to_thread(read)

    async def leave(self) -> None:
        """End whatever is left of the attempt, so that the device is as new."""
        async with self._turn:
            await self.kill()
            if self._listener:
                self._listener.close()
            workspace = self._workspace
            self._process = self._workspace = self._listener = None
            if workspace:
                await asyncio.to_thread(workspace.leave)

    async def _in_workspace(self, method: Callable[..., T], *args: object) -> T:
        async with self._turn:
            return await asyncio.to_thread(method, self._workspace, *args)


def _reach(url: str, probe: str) -> Storage | None:
    try:
        storage = Storage(url)
        storage.read(probe, 0, 1)
        with storage.draft():
            return storage
    except Exception:  # Each file system has errors of its own, and Ray is the way round them all.
        return None
