"""The service's own Ray: one node that nobody else uses, with the usual devices kept warm."""

import os
from pathlib import Path
from typing import Any

from trainshed_service.errors import RayDamaged
from trainshed_service.scheduler.cluster import UNCHECKED, RayCluster
from trainshed_service.scheduler.policy import Placement, Shape
from trainshed_service.scheduler.pool import Device, Lease, Machine, NotGranted

MAX_WARM = 8
"""The most devices of one kind that stay warm. Each holds about 350 MB of memory."""
WARM_CPUS_BESIDE_GPUS = 2


class EmbeddedCluster(RayCluster):
    may_grow = False
    refresh_seconds = 5
    grant_seconds = 60
    _stuck = False

    @property
    def hold(self) -> str | None:
        return next((m.problem for m in self.machines.values() if m.problem), None)

    def keep_warm(self) -> None:
        """Also lease the devices that are missing from the stock."""
        super().keep_warm()
        for machine in [m for m in self.machines.values() if m.problem in (None, UNCHECKED)]:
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

    def _update(self, alive: dict[str, dict[str, Any]]) -> None:
        """Also raises `RayDamaged` if Ray can start no more devices. A new Ray can."""
        super()._update(alive)
        if self._stuck:
            raise RayDamaged("Ray starts no more devices")
        needed = [os.environ["RAY_AUTH_TOKEN_PATH"]]
        for node in alive.values():
            needed += [node["RayletSocketName"], node["ObjectStoreSocketName"]]
        devices = list(self.pool.devices())
        # Running jobs need none of these files, and are left alone until a new device does.
        if not all(d.info for d in devices) or not any(d.job_id for d in devices) or self.hold:
            for path in needed:
                if not Path(path).exists():
                    raise RayDamaged(f"Ray's file {path} was removed")

    def _learn_from(self, device: Device) -> None:
        super()._learn_from(device)
        if error := device.error:
            self._stuck |= isinstance(error, NotGranted) or isinstance(
                error.__cause__, TimeoutError
            )

    def _expired(self, lease: Lease) -> bool:
        device = lease.devices[0]
        stock = _stock(self.machines[device.node]).get(device.shape, 0)
        return super()._expired(lease) and self._count(device.shape) > stock

    def _not_ready(self) -> str | None:
        devices = list(self.pool.devices())
        if any(d.info for d in devices) and all(d.info or d.job_id for d in devices):
            return None
        return "devices are warming up"

    def _count(self, shape: Shape) -> int:
        return sum(device.shape == shape for device in self.pool.devices())


def _stock(machine: Machine) -> dict[Shape, int]:
    gpus = min(machine.gpus, machine.cpus, MAX_WARM)
    cpus = min(machine.cpus - gpus, WARM_CPUS_BESIDE_GPUS if gpus else MAX_WARM)
    return {Shape("cuda", 1): gpus, Shape("cpu", 1): cpus}
