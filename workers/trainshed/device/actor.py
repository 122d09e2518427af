"""The Ray actor that holds one device and runs one rank at a time on it."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import ray
from msgspec import structs

from trainshed.device import reaping
from trainshed.device.environment import interface_variables, read_secrets
from trainshed.device.fence import fence_problem, plan_fence
from trainshed.device.gpus import probe_gpus
from trainshed.device.job_files import open_below
from trainshed.device.mount import Mount
from trainshed.device.node import host_id, tidy
from trainshed.device.output import Output
from trainshed.device.packages import Packages, install
from trainshed.device.process import RankProcess
from trainshed.device.servers import ForkServer, ForkServers
from trainshed.device.versions import package_versions
from trainshed.device.workspace import Workspace
from trainshed_core.errors import JobError
from trainshed_core.launch import REAL_HOME, DeviceInfo, Input, Launch, node_folder
from trainshed_core.protocol import ArtifactSnapshot, Command, Message, Rendezvous
from trainshed_core.storage import CHUNK_BYTES

__all__ = ["DeviceActor", "fence_problem", "probe_gpus"]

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
        self._servers = ForkServers(cpus, self._node)
        self._workspace: Workspace | None = None
        self._listener: socket.socket | None = None
        self._preparing: asyncio.Task[tuple[ForkServer, Launch]] | None = None
        self._process: RankProcess | None = None
        self._had_fenced_installer = False
        """What that leaves running in a session of its own becomes a child of this process."""
        # The scheduler may give up on a call, which still runs here. `leave` must wait for it.
        self._turn = asyncio.Lock()

    async def warm_up(self, storage_url: str, probe: str) -> DeviceInfo:
        """`probe` names a stored file, to tell the service's storage from a path of its name."""
        reaping.adopt_orphans()  # Those of a fork server that is killed.
        self._mount = Mount(storage_url, probe)
        await self._mount.connect()
        await asyncio.to_thread(tidy, self._node)
        await self._servers.warm.ready()
        self._server_ended = asyncio.create_task(self._servers.warm.ended())
        gpu = next(map(str, ray.get_gpu_ids()), None)
        return DeviceInfo(os.getpid(), gpu, str(self._node), host_id())

    async def heartbeat(self) -> bool:
        """Whether the device is still of use. It answers at once when it no longer is."""
        if self._workspace:
            self._workspace.hold.renew()
        await asyncio.wait([self._server_ended], timeout=HEARTBEAT_SECONDS)
        if self._server_ended.done():
            self._servers.kill_orphans()
        return not self._server_ended.done()

    async def enter(self, job_id: str, attempt: int) -> None:
        async with self._turn:
            self._workspace = await asyncio.to_thread(Workspace, self._node, job_id, attempt)

    async def gather(self, inputs: list[Input]) -> list[Input]:
        """Put the attempt's files in place. Gives those that must be sent with `receive`."""
        return await self._in_workspace(Workspace.gather, inputs, await self._mount.in_sight())

    async def receive(self, wanted: Input, chunk: bytes) -> None:
        await self._in_workspace(Workspace.receive, wanted, chunk)

    async def discard(self, paths: list[str]) -> None:
        """Remove files or folders of the attempt, if it is still here."""
        async with self._turn:
            if self._workspace:
                await asyncio.to_thread(self._workspace.discard, paths)

    async def listen(self) -> Rendezvous:
        """Bind the port where a gang across nodes meets, on this node's address alone."""
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=4096)
        return Rendezvous(host, self._listener.getsockname()[1])

    async def start(self, launch: Launch, secret_names: list[str]) -> int | None:
        """Start the rank's process and give its pid. Packages to install may take minutes."""
        if launch.policy:
            fence = await asyncio.to_thread(plan_fence, launch, self._node, secret_names)
            launch = structs.replace(launch, fence=fence)
        secrets = read_secrets(secret_names)
        spans_nodes = launch.spec.rendezvous is not None
        interfaces = interface_variables(ray.util.get_node_ip_address()) if spans_nodes else {}
        launch = structs.replace(launch, variables=interfaces | launch.variables | secrets)
        output = Output(secrets.values())
        async with self._turn:
            assert self._workspace is not None
            self._preparing = asyncio.create_task(self._prepare(launch))
            try:
                server, launch = await self._preparing
            except JobError as error:
                raise JobError(output.mask(str(error))) from None
            self._workspace.index_restored()
            listener, self._listener = self._listener, None
            site = Packages(Path(launch.packages)).site if launch.packages else None
            process = RankProcess(server, output, partial(package_versions, site))
            await process.start(launch, listener.detach() if listener else None)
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

    async def stack(self) -> str:
        """The rank's Python stack, the innermost call first. Empty if it gives none within 1 s."""
        return await self._process.stack() if self._process else ""

    async def kill(self) -> None:
        """End the rank's process. What it had sent can still be polled."""
        if process := self._process:
            process.kill()
            await process.ended()

    async def unfinished_artifacts(self) -> list[str] | None:
        """End the rank, and name the artifacts that its end may have cut. None if it never ran."""
        await self.kill()
        if not (self._process and self._workspace):
            return None
        if not (cut := self._process.interruption):
            return []
        artifacts = self._workspace.artifacts
        return await asyncio.to_thread(artifacts.being_written, cut.open_files, cut.since)

    async def snapshot_artifacts(self, available: set[str]) -> ArtifactSnapshot:
        """The node's artifacts once its ranks have ended. It copies those not in `available`."""
        return await self._in_workspace(Workspace.snapshot, available)

    async def store(self, moves: dict[str, str]) -> bool:
        """Store local files at these paths. False where the service must use `read` instead."""
        if not await self._mount.in_sight():
            return False
        secured = await self._in_workspace(Workspace.secure, moves)
        try:
            return await self._mount.store(secured)
        finally:
            await self.discard(list(secured))

    async def read(self, source: str, start: int) -> bytes:
        """A chunk of a local file. A short one is the last."""

        assert self._workspace is not None
        root = self._workspace.root

        def read() -> bytes:
            with open_below(root, source) as file:
                file.seek(start)
                return file.read(CHUNK_BYTES)

        return await asyncio.to_thread(read)

    async def leave(self) -> None:
        """End whatever is left of the attempt, so that the device is as new."""
        if self._preparing:
            self._preparing.cancel()
        async with self._turn:
            await self.kill()
            if self._had_fenced_installer or (self._process and self._process.lost_server):
                self._servers.kill_orphans()
            self._servers.release()
            self._had_fenced_installer = False
            if self._listener:
                self._listener.close()
            workspace = self._workspace
            self._process = self._workspace = self._listener = self._preparing = None
            if workspace:
                with suppress(OSError):  # A full or read-only disk is tidied later.
                    await asyncio.to_thread(workspace.leave)

    async def _prepare(self, launch: Launch) -> tuple[ForkServer, Launch]:
        """Install the job's packages, and find or start a fork server that suits it."""
        packages = None
        if pip := launch.spec.config["environment"]["pip"]:
            self._had_fenced_installer = launch.fence is not None
            places = launch.fence.variables if launch.fence else {}
            variables = {**self._servers.warm.variables, **places, **launch.variables}
            packages = await install(pip, Path(launch.spec.cache_dir), variables, launch.fence)
            launch = structs.replace(launch, packages=str(packages.folder))
        return await self._servers.choose(launch.variables, packages, launch.fence), launch

    async def _in_workspace(self, method: Callable[..., T], *args: object) -> T:
        async with self._turn:
            return await asyncio.to_thread(method, self._workspace, *args)
