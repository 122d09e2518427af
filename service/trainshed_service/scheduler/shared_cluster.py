"""A Ray cluster that the service has joined. Nodes come and go, and others may use them too."""

import asyncio
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import ray

from trainshed.device.actor import fence_problem
from trainshed_core.launch import REAL_HOME, node_folder
from trainshed_core.machine import disk_problem, is_nearly_full
from trainshed_service.scheduler import ray_private
from trainshed_service.scheduler.cluster import RayCluster
from trainshed_service.scheduler.policy import Placement, Shape
from trainshed_service.scheduler.pool import ActorSetup, Device, Machine, hosts_of

_MUST_MATCH = ("trainshed", "ray", "torch")


class SharedCluster(RayCluster):
    may_grow = True
    refresh_seconds = 0.5
    grant_seconds = 10  # After that, we assume that somebody else got them.

    def __init__(self, setup: ActorSetup, idle_seconds: float, wake: Callable[[], None]) -> None:
        super().__init__(setup, idle_seconds, wake)
        self._requests: dict[tuple[Shape, int], asyncio.Task[None]] = {}

    async def refresh(self) -> None:
        """Also learn what the cluster's other users hold, and which nodes are about to go."""
        await super().refresh()
        for node_id, free in (await self._ask(ray_private.free_resources)).items():
            if machine := self.machines.get(node_id):
                our_cpus, our_gpus = self.pool.leased(node_id)
                cpus = max(0, machine.cpus - int(free.get("CPU", 0)) - our_cpus)
                gpus = max(0, machine.gpus - int(free.get("GPU", 0)) - our_gpus)
                if (cpus, gpus) != (machine.others_cpus, machine.others_gpus):
                    machine.others_cpus, machine.others_gpus = cpus, gpus
                    self._wake()

        for node_id in await self._ask(ray_private.draining_nodes):
            if (machine := self.machines.get(node_id)) and not machine.draining:
                self._checks[node_id].cancel()
                machine.draining, machine.problem = True, f"{machine.hostname} is shutting down"
                self._wake()

    async def diagnose(self, devices: list[Device]) -> str | None:
        nodes = {device.node for device in devices if not device.broken}
        machines = [machine for machine in self.usable if machine.id in nodes]
        problems = await asyncio.gather(*map(self._disk_problem, machines))
        for machine, problem in zip(machines, problems, strict=True):
            if problem and not machine.problem and machine.id in self.machines:
                self._set_aside(machine, problem, self._recover(machine))
        return next(filter(None, problems), None)

    async def is_tight(self, devices: list[Device]) -> bool:
        machines = [self.machines[d.node] for d in hosts_of(devices) if d.node in self.machines]
        asking = (self._run_on(machine, _node_folder_is_nearly_full) for machine in machines)
        # The error of a node that cannot be asked counts as a yes.
        return any(await asyncio.gather(*asking, return_exceptions=True))

    def request(self, wanted: list[tuple[Shape, int]]) -> None:
        """Keep a lease pending for each gang, which is what Ray's autoscaler adds nodes for."""
        for gang, task in list(self._requests.items()):
            if gang not in wanted or task.done():
                self._requests.pop(gang).cancel()
        for gang in set(wanted) - self._requests.keys():
            self._requests[gang] = asyncio.create_task(self._wait_for(*gang))

    def close(self) -> None:
        for lease in list(self.pool.leases):
            self.pool.give_back(lease)
        ray.shutdown()

    def _lease(self, shape: Shape, placement: Placement) -> list[Device]:
        """One lease, so that we get all the devices or none."""
        return self.pool.lease(shape, list(placement.elements()))

    async def _wait_for(self, shape: Shape, count: int) -> None:
        await asyncio.sleep(1)  # Most waits end by then, when one of our own jobs does.
        unfit = [
            m.id for m in self.machines.values() if m.problem or (shape.gpus and m.gpu_problem)
        ]
        await self.pool.lease_anywhere(shape, count, unfit)

    async def _vet(self, machine: Machine) -> str | None:
        names = _MUST_MATCH

        def versions() -> dict[str, str]:
            # Nested, so that it travels by value and runs where Trainshed is not installed.
            from importlib.metadata import distributions

            return {name: d.version for name in names for d in [*distributions(name=name)][:1]}

        theirs = await self._run_on(machine, versions)
        if problem := mismatch(machine.hostname, theirs):
            return problem
        machine.fence_problem = await self._run_on(machine, fence_problem)
        return await super()._vet(machine)

    async def _disk_problem(self, machine: Machine) -> str | None:
        try:
            problem = await self._run_on(machine, _node_folder_problem)
        except (ray.exceptions.RayError, TimeoutError):
            problem = "Ray starts no more tasks; see its logs and its disk, and restart it"
        return problem and f"on {machine.hostname}, {problem}"


def _node_folder_problem() -> str | None:
    return disk_problem(_own_node_folder())


def _node_folder_is_nearly_full() -> bool:
    return is_nearly_full(_own_node_folder())


def _own_node_folder() -> Path:
    """For a task that runs on a node."""
    if home := os.environ.get(REAL_HOME):
        os.environ["HOME"] = home
    return node_folder()


def mismatch(hostname: str, theirs: dict[str, str]) -> str | None:
    """How a node's versions differ from ours. A build's suffix, such as `+cpu`, does not count."""
    differences = [
        f"{f'{name} {theirs[name]}' if name in theirs else f'no {name}'} "
        f"where the service has {version(name)}"
        for name in _MUST_MATCH
        if theirs.get(name, "").partition("+")[0] != version(name).partition("+")[0]
    ]
    return f"{hostname} has {', and '.join(differences)}" if differences else None
