"""A Ray cluster as the scheduler uses it: its nodes, and the devices that we lease on them.

`EmbeddedCluster` is the service's own Ray, and `SharedCluster` one that it has joined.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import ray

from trainshed_core.schemas import cluster as schemas
from trainshed_service.errors import RayLost
from trainshed_service.scheduler.policy import Placement, Shape
from trainshed_service.scheduler.pool import Device, Lease, Machine, Pool

HEAD_TIMEOUT_SECONDS = 20
UNCHECKED = "its versions are being checked"
T = TypeVar("T")


class RayCluster(ABC):
    may_grow: bool
    """Whether nodes can join, so that a job too large for today's cluster waits for them."""
    refresh_seconds: float

    def __init__(self, pool: Pool, idle_seconds: float, wake: Callable[[], None]) -> None:
        self.pool = pool
        self.machines: dict[str, Machine] = {}
        self._idle_seconds = idle_seconds
        self._wake = wake
        # Its own, since a database that hangs can take up all the shared ones.
        self._thread = ThreadPoolExecutor(1, "ray-head")

    @property
    def usable(self) -> list[Machine]:
        return [machine for machine in self.machines.values() if machine.problem is None]

    @property
    def has_gpus(self) -> bool:
        """Nodes that are still being checked count, or the order of their answers would decide."""
        return any(m.gpus and m.problem in (None, UNCHECKED) for m in self.machines.values())

    async def refresh(self) -> None:
        """Ask Ray's head which nodes are alive. Raises `RayLost` if ours is not."""
        alive = {node["NodeID"]: node for node in await self._ask(ray.nodes) if node["Alive"]}
        if ray.get_runtime_context().get_node_id() not in alive:
            raise RayLost("Ray's node on this machine has ended")
        for node_id in self.machines.keys() - alive.keys():
            del self.machines[node_id]
            self._wake()
        for node_id, node in alive.items():
            cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
            if cpus and node_id not in self.machines:
                names = node["NodeManagerAddress"], node["NodeManagerHostname"]
                self._add(Machine(node_id, *names, cpus, gpus))
                self._wake()

    def claim(
        self, job_id: str, shape: Shape, placement: Placement, machines: dict[str, Machine]
    ) -> list[Device]:
        """The job's devices in rank order, node by node. New ones are still warming up."""
        claimed = self.pool.claim_idle(job_id, shape, placement)
        if missing := placement - Counter(device.node for device in claimed):
            self.request([])
            for node, count in missing.items():
                self.pool.make_room(machines[node], shape, count)
            claimed += self._lease(shape, missing)
        claimed.sort(key=lambda device: list(placement).index(device.node))
        for rank, device in enumerate(claimed):
            device.job_id, device.rank = job_id, rank
        return claimed

    def drop_broken(self) -> None:
        """Give back each idle lease that has lost an actor or a node."""
        for device in self.pool.devices():
            device.broken |= device.node not in self.machines
        for lease in list(self.pool.leases):
            if lease.idle and any(device.broken for device in lease.devices):
                self._drop(lease)

    def keep_warm(self) -> None:
        """Give back the leases that have been idle for `idle_seconds`."""
        for lease in list(self.pool.leases):
            if self._expired(lease):
                self.pool.give_back(lease)

    def describe(self) -> schemas.Cluster:
        reason = self._not_ready()
        return schemas.Cluster(
            ready=reason is None,
            reason=reason,
            may_grow=self.may_grow,
            nodes=[self._describe(machine) for machine in self.machines.values()],
            devices=[device.describe() for device in self.pool.devices() if not device.broken],
        )

    @abstractmethod
    def request(self, wanted: list[tuple[Shape, int]]) -> None:
        """Ask for more nodes, for these gangs that jobs wait for. It replaces the last request."""

    @abstractmethod
    def close(self) -> None:
        """Called once the attempts have ended, before the scheduler's process is killed."""

    @abstractmethod
    def _lease(self, shape: Shape, placement: Placement) -> list[Device]: ...

    def _add(self, machine: Machine) -> None:
        self.machines[machine.id] = machine

    def _drop(self, lease: Lease) -> None:
        self.pool.give_back(lease)

    def _expired(self, lease: Lease) -> bool:
        return lease.idle and time.monotonic() - lease.idle_since >= self._idle_seconds

    def _not_ready(self) -> str | None:
        return None if self.usable else "no node of the cluster can run jobs yet"

    async def _ask(self, call: Callable[[], T]) -> T:
        """Make a blocking call to Ray's head."""
        try:
            async with asyncio.timeout(HEAD_TIMEOUT_SECONDS):
                return await asyncio.wrap_future(self._thread.submit(call))
        except Exception as error:
            raise RayLost(f"Ray's head does not answer ({type(error).__name__})") from None

    def _describe(self, machine: Machine) -> schemas.Node:
        busy = [device.shape for device in self.pool.devices(machine.id) if device.job_id]
        return schemas.Node(
            **vars(machine),
            free_cpus=max(0, machine.cpus - machine.others_cpus - sum(s.cpus for s in busy)),
            free_gpus=max(0, machine.gpus - machine.others_gpus - sum(s.gpus for s in busy)),
        )
