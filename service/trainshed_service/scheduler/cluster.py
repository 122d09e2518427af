"""A Ray cluster as the scheduler uses it: its nodes, and the devices that we lease on them.

`EmbeddedCluster` is the service's own Ray, and `SharedCluster` one that it has joined.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trainshed.device.actor import probe_gpus
from trainshed_core.schemas import cluster as schemas
from trainshed_service.errors import RayLost
from trainshed_service.scheduler.awake import within
from trainshed_service.scheduler.policy import Placement, Shape
from trainshed_service.scheduler.pool import ActorSetup, Device, Lease, Machine, NotStarted, Pool

HEAD_TIMEOUT_SECONDS = 20
TASK_SECONDS = 180
"""How long a check may take on a node."""
RECHECK_SECONDS = 5
UNCHECKED = "the node is being checked"
T = TypeVar("T")


class RayCluster(ABC):
    may_grow: bool
    """Whether nodes can join, so that a job too large for today's cluster waits for them."""
    refresh_seconds: float
    grant_seconds: float
    """How long Ray may take to grant devices that looked free."""

    def __init__(self, setup: ActorSetup, idle_seconds: float, wake: Callable[[], None]) -> None:
        self.pool = Pool(setup, self.grant_seconds, wake)
        self.machines: dict[str, Machine] = {}
        self._idle_seconds = idle_seconds
        self._wake = wake
        # Its own, since a database that hangs can take up all the shared ones.
        self._thread = ThreadPoolExecutor(1, "ray-head")
        self._checks: dict[str, asyncio.Task[None]] = {}

    @property
    def usable(self) -> list[Machine]:
        return [machine for machine in self.machines.values() if machine.problem is None]

    @property
    def has_gpus(self) -> bool:
        """Nodes that are still being checked count, or the order of their answers would decide."""
        return any(m.gpus and m.problem in (None, UNCHECKED) for m in self.machines.values())

    @property
    def problems(self) -> list[str]:
        """What keeps nodes or their GPUs from jobs."""
        return [why for m in self.machines.values() if (why := m.problem or m.gpu_problem)]

    @property
    def hold(self) -> str | None:
        """Why no job at all can start or be refused for now."""
        return None

    async def refresh(self) -> None:
        """Ask Ray's head which nodes are alive. Raises `RayLost` if ours is not."""
        self._update({n["NodeID"]: n for n in await self._ask(ray.nodes) if n["Alive"]})

    def _update(self, alive: dict[str, dict[str, Any]]) -> None:
        if ray.get_runtime_context().get_node_id() not in alive:
            raise RayLost("Ray's node on this machine has ended")
        for node_id in self.machines.keys() - alive.keys():
            del self.machines[node_id]
            self._checks.pop(node_id).cancel()
            self._wake()
        for node_id, node in alive.items():
            cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
            if cpus and node_id not in self.machines:
                names = node["NodeManagerAddress"], node["NodeManagerHostname"]
                machine = self.machines[node_id] = Machine(node_id, *names, cpus, gpus)
                self._set_aside(machine, UNCHECKED, self._admit(machine))

    async def diagnose(self, devices: list[Device]) -> str | None:
        """After a job has failed on these devices: the fault of one of their nodes, if any."""
        return None

    async def is_tight(self, devices: list[Device]) -> bool:
        """Whether a node of these devices has a nearly full disk that `Disks` does not watch."""
        return False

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
        """Give back each idle lease that has lost an actor, or whose node is gone or going."""
        for device in self.pool.devices():
            device.broken |= device.node not in self.machines
        for lease in list(self.pool.leases):
            if lease.idle and any(
                d.broken or self.machines[d.node].draining for d in lease.devices
            ):
                self.pool.give_back(lease)
                for device in lease.devices:
                    self._learn_from(device)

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

    def _learn_from(self, device: Device) -> None:
        """Rest a node on which a device did not start."""
        machine = self.machines.get(device.node)
        if isinstance(device.error, NotStarted) and machine and not machine.problem:
            self._set_aside(
                machine, f"on {machine.hostname}, {device.error}", self._recover(machine)
            )

    def _set_aside(self, machine: Machine, problem: str, check: Coroutine[Any, Any, None]) -> None:
        """Start no job on the node, until `check` clears its problem."""
        if earlier := self._checks.get(machine.id):
            earlier.cancel()
        machine.problem = problem
        self._checks[machine.id] = asyncio.create_task(check)
        self._checks[machine.id].add_done_callback(lambda _: self._wake())
        self._wake()

    async def _admit(self, machine: Machine) -> None:
        while True:
            try:
                machine.problem = await self._vet(machine)
                return
            except (ray.exceptions.RayError, TimeoutError) as error:
                why = str(error) or f"no answer in {TASK_SECONDS} s; restart Ray there"
                machine.problem = f"{machine.hostname} cannot run a Ray task: {why}"
                self._wake()
                await asyncio.sleep(RECHECK_SECONDS)

    async def _vet(self, machine: Machine) -> str | None:
        """Why no job can ever run on a new node. GPUs that torch cannot use are not offered."""
        if machine.gpus and (why := await self._run_on(machine, probe_gpus)):
            machine.gpus, machine.gpu_problem = 0, why
        return None

    async def _recover(self, machine: Machine) -> None:
        while machine.problem:
            await asyncio.sleep(RECHECK_SECONDS)
            machine.problem = await self._disk_problem(machine)

    async def _disk_problem(self, machine: Machine) -> str | None:
        """Of a node whose folder `Disks` does not watch."""
        return None

    async def _run_on(self, machine: Machine, function: Callable[[], T]) -> T:
        place = NodeAffinitySchedulingStrategy(machine.id, soft=False)
        task = ray.remote(function).options(num_cpus=0, scheduling_strategy=place)
        return await within(TASK_SECONDS, task.remote())

    def _expired(self, lease: Lease) -> bool:
        return lease.idle and time.monotonic() - lease.idle_since >= self._idle_seconds

    def _not_ready(self) -> str | None:
        if self.usable:
            return None
        problems = self.problems[:3] or ["add one that has a whole core, with `trainshed node`"]
        return "; ".join(["no node of the cluster can run jobs yet", *problems])

    async def _ask(self, call: Callable[[], T]) -> T:
        """Make a blocking call to Ray's head."""
        try:
            return await within(
                HEAD_TIMEOUT_SECONDS, asyncio.wrap_future(self._thread.submit(call))
            )
        except Exception as error:
            raise RayLost(f"Ray's head does not answer ({type(error).__name__})") from None

    def _describe(self, machine: Machine) -> schemas.Node:
        busy = [device.shape for device in self.pool.devices(machine.id) if device.job_id]
        return schemas.Node(
            **vars(machine),
            free_cpus=max(0, machine.cpus - machine.others_cpus - sum(s.cpus for s in busy)),
            free_gpus=max(0, machine.gpus - machine.others_gpus - sum(s.gpus for s in busy)),
        )
