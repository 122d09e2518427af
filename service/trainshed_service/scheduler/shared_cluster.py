"""A Ray cluster that the service has joined. Nodes come and go, and others may use them too."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trainshed_service.scheduler import ray_private
from trainshed_service.scheduler.cluster import UNCHECKED, RayCluster
from trainshed_service.scheduler.policy import Placement, Shape
from trainshed_service.scheduler.pool import Device, Machine, Pool

_MUST_MATCH = ("trainshed", "ray", "torch")


class SharedCluster(RayCluster):
    may_grow = True
    refresh_seconds = 0.5

    def __init__(self, pool: Pool, idle_seconds: float, wake: Callable[[], None]) -> None:
        super().__init__(pool, idle_seconds, wake)
        self._requests: dict[tuple[Shape, int], asyncio.Task[None]] = {}
        self._checks: list[asyncio.Task[None]] = []

    async def refresh(self) -> None:
        """Also learn what the cluster's other users hold."""
        await super().refresh()
        for node_id, free in (await self._ask(ray_private.free_resources)).items():
            if machine := self.machines.get(node_id):
                our_cpus, our_gpus = self.pool.leased(node_id)
                cpus = max(0, machine.cpus - int(free.get("CPU", 0)) - our_cpus)
                gpus = max(0, machine.gpus - int(free.get("GPU", 0)) - our_gpus)
                if (cpus, gpus) != (machine.others_cpus, machine.others_gpus):
                    machine.others_cpus, machine.others_gpus = cpus, gpus
                    self._wake()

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

    def _add(self, machine: Machine) -> None:
        super()._add(machine)
        machine.problem = UNCHECKED
        self._checks = [task for task in self._checks if not task.done()]
        self._checks.append(asyncio.create_task(self._check(machine)))

    async def _wait_for(self, shape: Shape, count: int) -> None:
        await asyncio.sleep(1)  # Most waits end by then, when one of our own jobs does.
        unusable = [machine.id for machine in self.machines.values() if machine.problem]
        await self.pool.lease_anywhere(shape, count, unusable)

    async def _check(self, machine: Machine) -> None:
        def versions(names: tuple[str, ...]) -> dict[str, str]:
            # Nested, so that it travels by value and runs where Trainshed is not installed.
            from importlib.metadata import distributions

            return {name: d.version for name in names for d in [*distributions(name=name)][:1]}

        task = ray.remote(versions).options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(machine.id, soft=False)
        )
        while machine.id in self.machines:
            try:
                machine.problem = mismatch(machine.hostname, await task.remote(_MUST_MATCH))
                return
            except ray.exceptions.RayError as error:
                machine.problem = f"{machine.hostname} cannot run a Ray task: {error}"
                await asyncio.sleep(5)
            finally:
                self._wake()


def mismatch(hostname: str, theirs: dict[str, str]) -> str | None:
    """How a node's versions differ from ours. A build's suffix, such as `+cpu`, does not count."""
    differences = [
        f"{f'{name} {theirs[name]}' if name in theirs else f'no {name}'} "
        f"where the service has {version(name)}"
        for name in _MUST_MATCH
        if theirs.get(name, "").partition("+")[0] != version(name).partition("+")[0]
    ]
    return f"{hostname} has {', and '.join(differences)}" if differences else None
