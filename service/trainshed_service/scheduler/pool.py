"""The devices that we have leased from Ray, each with a warm actor."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trainshed.device.actor import DeviceActor
from trainshed_core.launch import DeviceInfo
from trainshed_service.scheduler.nodes import Machine
from trainshed_service.scheduler.policy import Placement, Room, Shape

LEASE_TIMEOUT_SECONDS = 10
"""How long Ray may take to grant what looked free, before we assume that somebody else got it."""
ANSWER_SECONDS = 20
"""How long an actor may be silent before its device counts as lost."""
_NODE_LABEL = "ray.io/node-id"
_Actor = ray.remote(DeviceActor)


class NotGranted(Exception):
    """Ray did not grant a lease."""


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
        return task.result() if task.done() and not (task.cancelled() or task.exception()) else None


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
    def __init__(self, shared: bool, setup: ActorSetup, wake: Callable[[], None]) -> None:
        self.leases: list[Lease] = []
        self._shared = shared
        self._setup = setup
        self._wake = wake
        self._numbers = itertools.count()
        self._requests: dict[tuple[Shape, int], asyncio.Task[None]] = {}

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

    def claim(
        self, job_id: str, shape: Shape, placement: Placement, machines: dict[str, Machine]
    ) -> list[Device]:
        """The job's devices in rank order, node by node. New ones are still warming up."""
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
        missing = placement - Counter(device.node for device in claimed)
        if missing:
            self.request([])
            for node, count in missing.items():
                self._make_room(machines[node], shape, count)
            claimed += self.lease(shape, missing)
        claimed.sort(key=lambda device: list(placement).index(device.node))
        for rank, device in enumerate(claimed):
            device.job_id, device.rank = job_id, rank
        return claimed

    def release(self, devices: list[Device]) -> None:
        for device in devices:
            device.job_id = device.rank = device.pid = None
        for lease in self.leases:
            if any(device in devices for device in lease.devices):
                lease.idle_since = time.monotonic()

    def lease(self, shape: Shape, placement: Placement) -> list[Device]:
        """On a shared cluster, all of them or none. On our own, each can go back by itself."""
        nodes = list(placement.elements())
        devices = []
        for gang in [nodes] if self._shared else [[node] for node in nodes]:
            selectors = [{_NODE_LABEL: node} for node in gang]
            devices += self._fill(_group(shape, selectors), shape, gang)
        return devices

    def give_back(self, lease: Lease) -> None:
        self.leases.remove(lease)
        for device in lease.devices:
            device.watching.cancel()
            device.warming.cancel()
        ray.util.remove_placement_group(lease.group)

    def request(self, wanted: list[tuple[Shape, int]], avoid: tuple[str, ...] = ()) -> None:
        """Keep a lease pending for each gang, which is what Ray's autoscaler adds nodes for."""
        for gang, task in list(self._requests.items()):
            if gang not in wanted or task.done():
                self._requests.pop(gang).cancel()
        for gang in wanted:
            if gang not in self._requests:
                self._requests[gang] = asyncio.create_task(self._wait_for(*gang, avoid))

    async def _wait_for(self, shape: Shape, count: int, avoid: tuple[str, ...]) -> None:
        await asyncio.sleep(1)  # Most waits end by then, when one of our own jobs does.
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

    def _make_room(self, machine: Machine, shape: Shape, count: int) -> None:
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
                runtime_env={"pip": list(shape.pip)} if shape.pip else None,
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
            await asyncio.wait_for(group.ready(), LEASE_TIMEOUT_SECONDS if self._shared else None)
        except TimeoutError:
            raise NotGranted from None
        setup = self._setup
        info: DeviceInfo = await device.actor.warm_up.remote(setup.storage_url, setup.storage_probe)
        return info

    async def _watch(self, device: Device) -> None:
        with suppress(Exception):  # Whoever waits for the device to warm up reports the cause.
            await device.warming
            self._wake()
            while await asyncio.wait_for(device.actor.heartbeat.remote(), ANSWER_SECONDS):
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
