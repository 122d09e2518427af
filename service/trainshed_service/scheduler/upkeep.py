"""Which devices stay warm, and how the cluster looks from outside."""

import time
from collections import Counter

from trainshed_core.schemas import cluster
from trainshed_service.scheduler.nodes import Machine, Nodes
from trainshed_service.scheduler.policy import Shape
from trainshed_service.scheduler.pool import Device, Lease, Pool

MAX_WARM = 8
"""The most devices of one kind that our own Ray keeps warm. Each holds about 350 MB of memory."""
WARM_CPUS_BESIDE_GPUS = 2
RETRY_SECONDS = 5
"""How long to wait before warming a device again after one failed to."""


class Upkeep:
    def __init__(self, pool: Pool, nodes: Nodes, shared: bool, idle_seconds: float) -> None:
        self._pool = pool
        self._nodes = nodes
        self._shared = shared
        self._idle_seconds = idle_seconds
        self._warm_error: str | None = None
        self._warm_after = 0.0

    def drop_broken(self) -> None:
        for device in self._pool.devices():
            device.broken |= device.node not in self._nodes.machines
        for lease in list(self._pool.leases):
            if lease.idle and any(device.broken for device in lease.devices):
                self._note_warm_error(lease.devices[0])
                self._pool.give_back(lease)

    def keep_warm(self) -> None:
        """Give back what has been idle for long. On our own Ray, keep the usual devices ready."""
        for lease in list(self._pool.leases):
            expired = time.monotonic() - lease.idle_since >= self._idle_seconds
            if lease.idle and expired and not self._is_stock(lease):
                self._pool.give_back(lease)
        if time.monotonic() < self._warm_after:
            return
        for machine in self._nodes.usable:
            for shape, count in self._stock(machine).items():
                room = shape.fits(*self._pool.unleased(machine))
                if (missing := min(count - self._count(shape), room)) > 0:
                    self._pool.lease(shape, Counter({machine.id: missing}))

    def describe(self) -> cluster.Cluster:
        devices = list(self._pool.devices())
        reason = None
        if not self._nodes.usable:
            reason = "no node of the cluster can run jobs yet"
        elif not self._shared and not all(device.info or device.job_id for device in devices):
            reason = "devices are warming up"
        elif not self._shared and not any(device.info for device in devices):
            reason = self._warm_error or "devices are warming up"
        return cluster.Cluster(
            ready=reason is None,
            reason=reason,
            may_grow=self._shared,
            nodes=[self._node(machine) for machine in self._nodes.machines.values()],
            devices=[_device(device) for device in devices if not device.broken],
        )

    def _stock(self, machine: Machine) -> dict[Shape, int]:
        if self._shared:
            return {}
        gpus = min(machine.gpus, machine.cpus, MAX_WARM)
        cpus = min(machine.cpus - gpus, WARM_CPUS_BESIDE_GPUS if gpus else MAX_WARM)
        return {Shape("cuda", 1): gpus, Shape("cpu", 1): cpus}

    def _count(self, shape: Shape) -> int:
        return sum(device.shape == shape for device in self._pool.devices())

    def _is_stock(self, lease: Lease) -> bool:
        device = lease.devices[0]
        machine = self._nodes.machines.get(device.node)
        stock = self._stock(machine) if machine else {}
        return self._count(device.shape) <= stock.get(device.shape, 0)

    def _note_warm_error(self, device: Device) -> None:
        task = device.warming
        if not device.shape.pip and task.done() and not task.cancelled() and task.exception():
            self._warm_error = str(getattr(task.exception(), "cause", task.exception()))
            self._warm_after = time.monotonic() + RETRY_SECONDS

    def _node(self, machine: Machine) -> cluster.Node:
        busy = [device.shape for device in self._pool.devices(machine.id) if device.job_id]
        return cluster.Node(
            id=machine.id,
            address=machine.address,
            hostname=machine.hostname,
            cpus=machine.cpus,
            gpus=machine.gpus,
            free_cpus=max(0, machine.cpus - machine.others_cpus - sum(s.cpus for s in busy)),
            free_gpus=max(0, machine.gpus - machine.others_gpus - sum(s.gpus for s in busy)),
            problem=machine.problem,
        )


def _device(device: Device) -> cluster.Device:
    return cluster.Device(
        id=device.id,
        node=device.node,
        kind=device.shape.kind,
        cpus=device.shape.cpus,
        state="busy" if device.job_id else "idle" if device.info else "warming",
        job=device.job_id,
        rank=device.rank,
        pid=device.pid,
        actor_pid=device.info.actor_pid if device.info else None,
    )
