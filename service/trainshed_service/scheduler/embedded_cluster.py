"""The service's own Ray: one node that nobody else uses, with the usual devices kept warm."""

import time

from trainshed_service.scheduler.cluster import RayCluster
from trainshed_service.scheduler.policy import Placement, Shape
from trainshed_service.scheduler.pool import Device, Lease, Machine

MAX_WARM = 8
"""The most devices of one kind that stay warm. Each holds about 350 MB of memory."""
WARM_CPUS_BESIDE_GPUS = 2
RETRY_SECONDS = 5
"""How long to wait before warming a device again after one failed to."""


class EmbeddedCluster(RayCluster):
    may_grow = False
    refresh_seconds = 5
    _warm_error: str | None = None
    _warm_after = 0.0

    def keep_warm(self) -> None:
        """Also lease the devices that are missing from the stock."""
        super().keep_warm()
        for machine in self.usable if time.monotonic() >= self._warm_after else ():
            for shape, count in _stock(machine).items():
                room = shape.fits(*self.pool.unleased(machine))
                for _ in range(min(count - self._count(shape), room)):
                    self.pool.lease(shape, [machine.id])

    def request(self, wanted: list[tuple[Shape, int]]) -> None:
        """No node can join."""

    def close(self) -> None:
        """Ray ends with the scheduler's process."""

    def _lease(self, shape: Shape, placement: Placement) -> list[Device]:
        """A lease for each device, so that each can go back by itself."""
        return [self.pool.lease(shape, [node])[0] for node in placement.elements()]

    def _drop(self, lease: Lease) -> None:
        shape, task = lease.devices[0].shape, lease.devices[0].warming
        if not shape.pip and task.done() and not task.cancelled() and task.exception():
            self._warm_error = str(getattr(task.exception(), "cause", task.exception()))
            self._warm_after = time.monotonic() + RETRY_SECONDS
        super()._drop(lease)

    def _expired(self, lease: Lease) -> bool:
        device = lease.devices[0]
        stock = _stock(self.machines[device.node]).get(device.shape, 0)
        return super()._expired(lease) and self._count(device.shape) > stock

    def _not_ready(self) -> str | None:
        devices = list(self.pool.devices())
        if not all(device.info or device.job_id for device in devices):
            return "devices are warming up"
        if not any(device.info for device in devices):
            return super()._not_ready() or self._warm_error or "devices are warming up"
        return None

    def _count(self, shape: Shape) -> int:
        return sum(device.shape == shape for device in self.pool.devices())


def _stock(machine: Machine) -> dict[Shape, int]:
    gpus = min(machine.gpus, machine.cpus, MAX_WARM)
    cpus = min(machine.cpus - gpus, WARM_CPUS_BESIDE_GPUS if gpus else MAX_WARM)
    return {Shape("cuda", 1): gpus, Shape("cpu", 1): cpus}
