"""The devices that we have leased from Ray, each with a warm actor."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trainshed.device.actor import DeviceActor
from trainshed_core.launch import DeviceInfo
from trainshed_core.schemas import cluster as schemas
from trainshed_service.scheduler.awake import within
from trainshed_service.scheduler.policy import Placement, Room, Shape

WARM_UP_SECONDS = 300
"""How long an actor may take to start and to import torch."""
ANSWER_SECONDS = 20
"""How long an actor may be silent before its device counts as lost."""
_NODE_LABEL = "ray.io/node-id"
_Actor = ray.remote(DeviceActor)


class NotGranted(Exception):
    """Ray did not grant a lease."""


class NotStarted(Exception):
    """A device did not warm up. That is a fault of its node, and of no job."""


@dataclass
class Machine:
    id: str
    address: str
    hostname: str
    cpus: int
    gpus: int
    others_cpus: int = 0
    """What other users of the Ray cluster hold."""
    others_gpus: int = 0
    problem: str | None = None
    """Why no job starts here."""
    gpu_problem: str | None = None
    """Why `gpus` is 0, although Ray counts some."""
    fence_problem: str | None = None
    draining: bool = False


@dataclass(eq=False)
class Device:
    id: str
    shape: Shape
    node: str
    actor: Any
    warming: "asyncio.Task[DeviceInfo]" = field(init=False)
    watching: "asyncio.Task[None]" = field(init=False)
    broken: bool = False
    job_id: str | None = None
    rank: int | None = None
    pid: int | None = None

    @property
    def info(self) -> DeviceInfo | None:
        """None until it is warm."""
        task = self.warming
        return task.result() if task.done() and not (task.cancelled() or self.error) else None

    @property
    def error(self) -> BaseException | None:
        """Why it did not warm up, if so."""
        task = self.warming
        return task.exception() if task.done() and not task.cancelled() else None

    def describe(self) -> schemas.Device:
        return schemas.Device(
            **vars(self),
            kind=self.shape.kind,
            cpus=self.shape.cpus,
            state="busy" if self.job_id else "idle" if self.info else "warming",
            job=self.job_id,
            actor_pid=self.info.actor_pid if self.info else None,
        )


@dataclass(eq=False)
class Lease:
    """One placement group. Ray grants it, and takes it back, whole."""

    group: PlacementGroup
    devices: list[Device] = field(default_factory=list)
    idle_since: float = field(default_factory=time.monotonic)

    @property
    def idle(self) -> bool:
        return all(device.job_id is None for device in self.devices)


@dataclass(frozen=True)
class ActorSetup:
    node_dir: str | None
    """None leaves it to each node."""
    storage_url: str
    storage_probe: str


class Pool:
    def __init__(self, setup: ActorSetup, grant_seconds: float, wake: Callable[[], None]) -> None:
        self.leases: list[Lease] = []
        self._setup = setup
        self._grant_seconds = grant_seconds
        self._wake = wake
        self._numbers = itertools.count()

    def devices(self, node: str | None = None) -> Iterator[Device]:
        everywhere = (device for lease in self.leases for device in lease.devices)
        return (device for device in everywhere if node in (None, device.node))

    def leased(self, node: str) -> tuple[int, int]:
        shapes = [device.shape for device in self.devices(node)]
        return sum(shape.cpus for shape in shapes), sum(shape.gpus for shape in shapes)

    def unleased(self, machine: Machine) -> tuple[int, int]:
        cpus, gpus = self.leased(machine.id)
        return machine.cpus - machine.others_cpus - cpus, machine.gpus - machine.others_gpus - gpus

    def room(self, machine: Machine) -> Room:
        room = Room(machine.cpus, machine.gpus, *self.unleased(machine))
        for lease in self.leases:
            idle = lease.idle
            for device in lease.devices:
                if device.node == machine.id and device.job_id is None:
                    room.warm[device.shape] += not device.broken
                    if idle:
                        room.take(device.shape, -1)
                    else:
                        room.tied[device.shape] += not device.broken
        return room

    def claim_idle(self, job_id: str, shape: Shape, placement: Placement) -> list[Device]:
        """Give the job as many of its devices as we already lease."""
        claimed: list[Device] = []
        for node, count in placement.items():
            free = [
                (lease.idle, device.info is None, device)
                for lease in self.leases
                for device in lease.devices
                if (device.node, device.shape) == (node, shape)
                and not (device.job_id or device.broken)
            ]
            free.sort(key=lambda entry: entry[:2])  # Those tied to a busy lease, then warm ones.
            claimed += [device for *_, device in free[:count]]
        for device in claimed:
            device.job_id = job_id
        return claimed

    def release(self, job_id: str) -> None:
        for lease in self.leases:
            for device in lease.devices:
                if device.job_id == job_id:
                    device.job_id = device.rank = device.pid = None
                    lease.idle_since = time.monotonic()

    def lease(self, shape: Shape, nodes: list[str]) -> list[Device]:
        """Ask Ray for a device on each of `nodes`, all or none. They are still warming up."""
        return self._fill(_group(shape, [{_NODE_LABEL: node} for node in nodes]), shape, nodes)

    def give_back(self, lease: Lease) -> None:
        self.leases.remove(lease)
        for device in lease.devices:
            device.watching.cancel()
            device.warming.cancel()
        ray.util.remove_placement_group(lease.group)

    async def lease_anywhere(self, shape: Shape, count: int, avoid: list[str]) -> None:
        """Wait until Ray grants the devices, on any nodes but those to `avoid`."""
        selector = {_NODE_LABEL: f"!in({','.join(avoid)})"} if avoid else {}
        group = _group(shape, [selector] * count)
        try:
            await group.ready()
        except BaseException:
            ray.util.remove_placement_group(group)
            raise
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        self._fill(group, shape, [nodes[index] for index in range(count)])
        self._wake()

    def make_room(self, machine: Machine, shape: Shape, count: int) -> None:
        """Give back idle leases of the node until `count` devices fit: those in the way first."""

        def in_the_way(lease: Lease) -> tuple[bool, float]:
            return lease.devices[0].shape.kind != shape.kind, lease.idle_since

        for lease in sorted(self.leases, key=in_the_way):
            if shape.fits(*self.unleased(machine)) >= count:
                return
            if lease.idle and any(device.node == machine.id for device in lease.devices):
                self.give_back(lease)

    def _fill(self, group: PlacementGroup, shape: Shape, nodes: list[str]) -> list[Device]:
        lease = Lease(group)
        for index, node in enumerate(nodes):
            actor = _Actor.options(
                num_cpus=shape.cpus,
                num_gpus=shape.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            ).remote(shape.cpus, self._setup.node_dir)
            device = Device(f"{shape.kind}-{next(self._numbers)}", shape, node, actor)
            device.warming = asyncio.create_task(self._warm_up(device, group))
            device.watching = asyncio.create_task(self._watch(device))
            lease.devices.append(device)
        self.leases.append(lease)
        return lease.devices

    async def _warm_up(self, device: Device, group: PlacementGroup) -> DeviceInfo:
        try:
            await within(self._grant_seconds, group.ready())
        except (TimeoutError, ray.exceptions.RayError):
            raise NotGranted from None
        try:
            call = device.actor.warm_up.remote(self._setup.storage_url, self._setup.storage_probe)
            info: DeviceInfo = await within(WARM_UP_SECONDS, call)
        except TimeoutError as error:
            remedy = "see Ray's logs on its node, and restart Ray there"
            raise NotStarted(f"a device did not start in {WARM_UP_SECONDS} s; {remedy}") from error
        except ray.exceptions.RayError as error:
            raise NotStarted(
                f"a device did not start: {getattr(error, 'cause', None) or error}"
            ) from error
        return info

    async def _watch(self, device: Device) -> None:
        with suppress(Exception):  # Whoever waits for the device to warm up reports the cause.
            await device.warming
            self._wake()
            while await within(ANSWER_SECONDS, device.actor.heartbeat.remote()):
                pass
        device.broken = True
        if device.info:
            ray.kill(device.actor)  # Which fails every call that still waits for it.
        self._wake()


def _group(shape: Shape, selectors: list[dict[str, str]]) -> PlacementGroup:
    bundle: dict[str, float] = {"CPU": shape.cpus} | ({"GPU": shape.gpus} if shape.gpus else {})
    group: PlacementGroup = ray.util.placement_group(
        [bundle] * len(selectors), "PACK", bundle_label_selector=selectors
    )
    return group


def hosts_of(devices: list[Device]) -> list[Device]:
    """The first device on each node. Its actor moves the files of all the node's ranks."""
    return list({device.node: device for device in reversed(devices)}.values())[::-1]
