"""The real scheduler and store in this process, on a stand-in for Ray whose ranks the test plays.

rig = start_scheduler(cpus=2)
job_id = rig.submit()
rig.ranks(job_id)[0].send(Finished("done"))
rig.wait(job_id, "succeeded")
"""

import asyncio
import socket
import threading
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest
import ray
from msgspec import msgpack

from tests.support.api import CONFIG, until
from trainshed_core.at import At, Operation
from trainshed_core.config import JobConfig
from trainshed_core.frames import frame, read_frame
from trainshed_core.launch import DeviceInfo
from trainshed_core.protocol import Failed, Progress, Suspend, Suspended
from trainshed_core.schemas.cluster import Cluster
from trainshed_core.storage import Storage
from trainshed_service.housekeeping import storage_probe
from trainshed_service.scheduler import awake, cluster, disks, pool, ray_private, watchdog
from trainshed_service.scheduler.embedded_cluster import EmbeddedCluster
from trainshed_service.scheduler.loop import run_scheduler
from trainshed_service.scheduler.messages import FromScheduler, Seen, Stop, Wake, Watch, WorkLost
from trainshed_service.scheduler.shared_cluster import SharedCluster
from trainshed_service.settings import Settings
from trainshed_service.store.database import Database
from trainshed_service.store.jobs import new_job_id
from trainshed_service.store.migrate import upgrade
from trainshed_service.store.store import Store

TICK_SECONDS = 0.01


class FakeDevice:
    """A device's actor. Its rank makes one update, and then does what the test says."""

    def __init__(self, fake_ray, group, node):
        self.pace_seconds = None
        self.ray, self.group, self.node = fake_ray, group, node
        self.spec = None
        self.dead = False
        self.obeys = True
        self.stack_text = ""
        self._messages = []

    def send(self, message):
        self._messages.append(message)

    def progress(self, iteration):
        self.send(Progress(At(0, iteration, operation=Operation.TRAINING), None, None))

    async def warm_up(self, *_):
        await self.ray.warm_up()
        return DeviceInfo(1, None, "/node", "host")

    async def heartbeat(self):
        await asyncio.sleep(TICK_SECONDS)
        return True

    async def start(self, launch, *_, **__):
        self._messages, self.obeys = [], True
        self.progress(0)
        self.spec = launch.spec

    async def poll(self, acknowledged, pace_seconds):
        self.pace_seconds = pace_seconds
        await asyncio.sleep(TICK_SECONDS)
        return self._messages[acknowledged:]

    async def command(self, command):
        if isinstance(command, Suspend) and self.obeys:
            for device in self.ray.devices_of(self.spec.job_id):
                device.send(Suspended())

    async def stack(self):
        return self.stack_text

    async def kill(self):
        self.send(Failed("killed", retry=True))

    async def leave(self):
        self.spec = None


class Handle:
    """Calls a `FakeDevice` as Ray would. A method that it lacks does nothing."""

    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        async def call(*arguments, **options):
            if self.device.dead:
                raise ray.exceptions.ActorDiedError
            method = getattr(self.device, name, None)
            return method and await method(*arguments, **options)

        return SimpleNamespace(remote=lambda *a, **o: asyncio.ensure_future(call(*a, **o)))


class FakeRay:
    def __init__(self, folder, patch):
        self.nodes, self.groups, self.devices = {}, [], []
        self.draining = []
        self.grants = True
        self.answers = {"probe_gpus": None}
        """What a task gives, by its function's name. Any other runs here."""
        self.token_file, self.socket_file = folder / "ray-token", folder / "raylet"
        self.token_file.touch()
        self.socket_file.touch()
        context = SimpleNamespace(get_node_id=lambda: next(iter(self.nodes)))
        patch.setenv("RAY_AUTH_TOKEN_PATH", str(self.token_file))
        patch.setattr(ray, "nodes", lambda: list(self.nodes.values()))
        patch.setattr(ray, "get_runtime_context", lambda: context)
        patch.setattr(ray, "remote", self._task)
        patch.setattr(ray, "kill", lambda handle: setattr(handle.device, "dead", True))
        patch.setattr(ray.util, "placement_group", self._group)
        patch.setattr(ray.util, "remove_placement_group", self.groups.remove)
        patch.setattr(ray_private, "free_resources", dict)
        patch.setattr(ray_private, "draining_nodes", lambda: self.draining)
        patch.setattr(pool, "_Actor", SimpleNamespace(options=self._actor))

    async def warm_up(self):
        """Replace it to make devices slow to start, or fail to."""

    def add_node(self, hostname, cpus, gpus=0):
        node_id = ray.NodeID.from_random().hex()
        self.nodes[node_id] = {
            "NodeID": node_id,
            "Alive": True,
            "Resources": {"CPU": cpus, "GPU": gpus},
            "NodeManagerAddress": "127.0.0.1",
            "NodeManagerHostname": hostname,
            "RayletSocketName": str(self.socket_file),
            "ObjectStoreSocketName": str(self.socket_file),
        }
        return node_id

    def devices_of(self, job_id):
        running = [d for d in self.devices if d.spec and d.spec.job_id == job_id and not d.dead]
        return sorted(running, key=lambda device: device.spec.rank)

    def _group(self, bundles, _strategy, bundle_label_selector):
        nodes = [selector.get("ray.io/node-id") for selector in bundle_label_selector]

        async def ready():
            if not (self.grants and set(nodes) <= self.nodes.keys()):
                await asyncio.Future()

        self.groups.append(SimpleNamespace(nodes=nodes, ready=ready))
        return self.groups[-1]

    def _actor(self, scheduling_strategy, **_):
        group = scheduling_strategy.placement_group
        node = group.nodes[scheduling_strategy.placement_group_bundle_index]
        self.devices.append(device := FakeDevice(self, group, node))
        return SimpleNamespace(remote=lambda *_: Handle(device))

    def _task(self, function):
        async def run():
            return (
                self.answers.get(function.__name__)
                if function.__name__ in self.answers
                else function()
            )

        return SimpleNamespace(options=lambda **_: SimpleNamespace(remote=run))


class Rig:
    def __init__(self, settings, store, fake_ray):
        self.settings, self.store, self.ray = settings, store, fake_ray
        self.cluster = Cluster(ready=False, may_grow=False)
        self.lost_work = []
        self.loop = asyncio.new_event_loop()
        self._link, self._theirs = socket.socketpair()

    def __enter__(self):
        self._threads = [threading.Thread(target=t) for t in (self.loop.run_forever, self._listen)]
        for thread in self._threads:
            thread.start()
        probe = storage_probe(Storage(self.settings.storage))
        scheduler = run_scheduler(self.settings, probe, self._theirs)
        self.ended = asyncio.run_coroutine_threadsafe(scheduler, self.loop)
        until(lambda: self.cluster.nodes or (self.ended.done() and self.ended.result()))
        return self

    def __exit__(self, *_):
        async def cancel_all():
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            await self.loop.shutdown_default_executor()

        asyncio.run_coroutine_threadsafe(cancel_all(), self.loop).result(30)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._link.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._link.close()

    def _listen(self):
        with self._link.makefile("rb") as stream, suppress(ConnectionError):
            while body := read_frame(stream):
                if isinstance(message := msgpack.decode(body, type=FromScheduler), Seen):
                    self.cluster = Cluster.model_validate_json(message.cluster)
                elif isinstance(message, WorkLost):
                    self.lost_work = message.job_ids

    def wake(self, job_id=None):
        self._link.sendall(frame(Wake(job_id)))

    def watch(self, job_id):
        self._link.sendall(frame(Watch(job_id)))

    def stop(self):
        self._link.sendall(frame(Stop()))

    def submit(self, count=1, *, stored=None, owner="service", **changes):
        """`stored` replaces keys of the config after it was checked."""
        config = JobConfig.model_validate(CONFIG | {"devices": {"count": count}} | changes)
        job_id = new_job_id()
        self.store.jobs.create(job_id, config.model_dump(mode="json") | (stored or {}), owner=owner)
        self.wake(job_id)
        return job_id

    def job(self, job_id):
        return self.store.jobs.get(job_id)

    def wait(self, job_id, state, reason="", attempt=None):
        """The job, once it is in that state and has that text in its reason."""

        def reached():
            job = self.job(job_id)
            return (
                job.state == state
                and reason in job.reason
                and attempt in (None, job.attempt)
                and job
            )

        try:
            return until(reached)
        except AssertionError:
            pytest.fail(f"{self.job(job_id)}\n{self.cluster}\n{self.ended}")

    def ranks(self, job_id, attempt=0):
        job = self.wait(job_id, "running", attempt=attempt)
        until(lambda: len(self.ray.devices_of(job_id)) == job.devices)
        return self.ray.devices_of(job_id)

    def failures(self, job_id):
        return [e for e in self.store.timeline.page(job_id).timeline if e.kind == "failure"]


@pytest.fixture
def fake_ray(tmp_path, monkeypatch):
    """Also shortens the scheduler's pauses, though none of its limits."""
    monkeypatch.setenv("TRAINSHED_NODE_DIR", str(tmp_path / "node"))
    for owner, name in [
        (awake, "TICK_SECONDS"),
        (watchdog, "TICK_SECONDS"),
        (disks, "CHECK_SECONDS"),
        (cluster, "RECHECK_SECONDS"),
        (SharedCluster, "refresh_seconds"),
        (EmbeddedCluster, "refresh_seconds"),
    ]:
        monkeypatch.setattr(owner, name, 2 * TICK_SECONDS)
    return FakeRay(tmp_path, monkeypatch)


@pytest.fixture
def start_scheduler(tmp_path, fake_ray):
    """`cpus` and `gpus` are those of an embedded Ray. With `nodes`, by name, it is a shared one."""

    def start(cpus=2, gpus=0, nodes=None, **settings):
        for hostname, size in (nodes or {"laptop": cpus}).items():
            fake_ray.add_node(hostname, size, gpus)
        address = "head:6379" if nodes else None
        places = {"database_url": None, "storage_url": None, "ray_address": address}
        settings = Settings(home=tmp_path, **places | settings)
        database = stack.enter_context(closing(Database(settings.database)))
        upgrade(database)
        return stack.enter_context(Rig(settings, Store(database), fake_ray))

    with ExitStack() as stack:
        yield start
