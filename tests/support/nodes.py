"""Real device actors without Ray or ranks, for tests of how files travel. The test is the rank."""

import asyncio
import hashlib
from collections import defaultdict
from types import SimpleNamespace

import pytest

from tests.support.api import serve_api
from trainshed.device.actor import DeviceActor
from trainshed.device.artifacts import ArtifactFolder
from trainshed.device.mount import Mount
from trainshed_core.at import At, Operation
from trainshed_core.protocol import MODEL_FILE, CheckpointPart, FileInfo
from trainshed_core.schemas.jobs import State
from trainshed_service.scheduler.context import SchedulerContext
from trainshed_service.scheduler.entry import JobEntry
from trainshed_service.scheduler.inputs import prepare
from trainshed_service.scheduler.outputs import Collector
from trainshed_service.store.attempts import Ending

PROBE = "probes/of-the-test"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def api(tmp_path):
    with serve_api(tmp_path) as served:
        yield served


class FilesActor(DeviceActor):
    def __init__(self, node, mount):
        self._node, self._mount, self._turn = node, mount, asyncio.Lock()
        self._workspace = None
        self.cut = []
        self.may_store = asyncio.Event()
        self.may_store.set()

    async def store(self, moves):
        await self.may_store.wait()
        return await super().store(moves)

    async def unfinished_artifacts(self):
        return self.cut


class Node:
    """One device. It sees the storage through the link `mount_point`, until `unmount`."""

    def __init__(self, folder, storage):
        self.id = self.node = folder.name
        folder.mkdir()
        self.mount_point = folder / "mount"
        self.mount_point.symlink_to(storage.local_path(""))
        self.mount = Mount(str(self.mount_point), PROBE)
        self.real = FilesActor(folder, self.mount)
        self.calls = []
        self.actor = SimpleNamespace(**{name: self._remote(name) for name in vars(DeviceActor)})

    def _remote(self, name):
        def remote(*arguments):
            self.calls.append(asyncio.ensure_future(getattr(self.real, name)(*arguments)))
            return self.calls[-1]

        return SimpleNamespace(remote=remote)

    @property
    def workspace(self):
        return self.real._workspace

    @property
    def artifacts(self):
        return self.workspace.root / "artifacts"

    def unmount(self):
        self.mount_point.unlink()
        self.mount_point.mkdir()

    def part(self, number, iteration, best, with_model):
        work = self.workspace.root / "work"
        folder, files = work / f"checkpoint-{number}", []
        folder.mkdir()
        if with_model:
            content = f"weights of {iteration}".encode()
            (folder / MODEL_FILE).write_bytes(content)
            files.append(FileInfo(MODEL_FILE, len(content), hashlib.sha256(content).hexdigest()))
        taker = ArtifactFolder(self.artifacts, work)
        at = At(0, iteration, operation=Operation.TRAINING)
        snapshot = taker.describe(taker.copy())
        return CheckpointPart(number, at, 0, str(folder), files, best, {}, artifacts=snapshot)


class Gang:
    """The next attempt of a queued job, with one rank on each of `count` new nodes."""

    def __init__(self, api, job_id, count=1):
        if not (probe := api.storage.local_path(PROBE)).exists():
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.write_text("probe")
        self.api, self.id = api, job_id
        self.claim = api.store.attempts.begin(job_id, count, "starting", "cpu")
        entries = defaultdict(lambda: JobEntry(None, None, may_grow=False))
        self.context = SchedulerContext(api.store, api.storage, lambda _: None, entries)
        folders = (api.home / f"{job_id}-{self.claim.attempt}-{index}" for index in range(count))
        self.nodes = [Node(folder, api.storage) for folder in folders]
        self.collector = Collector(self.context, self.claim, self.nodes, self.nodes)
        self._number = 0

    async def enter(self):
        for node in self.nodes:
            await node.mount.connect()
            assert await node.mount.in_sight()
            await node.real.enter(self.id, self.claim.attempt)
        return self

    async def start(self):
        if not self.nodes[0].workspace:
            await self.enter()
        self.started = await prepare(self.context, self.claim, self.nodes)
        await self.collector.begin(self.started.verified)
        for node in self.nodes:
            node.workspace.index_restored()
        self.collecting = asyncio.create_task(self.collector.run())
        return self

    def checkpoint(self, iteration, best=False):
        for rank, node in enumerate(self.nodes):
            self.collector.add(rank, node.part(self._number, iteration, best, rank == 0))
        self._number += 1

    async def settle(self):
        """Until all that was sent is stored or skipped, and released."""
        async with asyncio.timeout(60):
            while self.collector.unstored_iteration is not None and not self.collecting.done():
                await asyncio.sleep(0.002)
        await asyncio.gather(
            *(c for node in self.nodes for c in node.calls), return_exceptions=True
        )

    async def finish(self):
        self.collector.close()
        await self.collecting
        await self.settle()

    def requeue(self):
        self.api.store.attempts.end(self.id, self.claim.attempt, Ending(State.QUEUED, "again"))

    def kept(self):
        return [checkpoint.iteration for checkpoint in self.api.store.checkpoints.of(self.id)]

    def shown(self):
        """The job's artifacts, as its users download them."""
        path = f"/v1/jobs/{self.id}/artifacts"
        names = [item["name"] for item in self.api.http.get(path).json()["artifacts"]]
        return {name: self.api.http.get(f"{path}/{name}").text for name in names}

    def stored_artifacts(self):
        folder = self.api.storage.local_path(f"jobs/{self.id}/artifacts")
        return sorted(file.read_text() for file in folder.glob("*"))

    def timeline(self):
        entries = self.api.http.get(f"/v1/jobs/{self.id}/timeline").json()["timeline"]
        return [entry["reason"] for entry in entries]
