"""One pass of scheduling: compare the rows with the cluster, ask the policy, and act."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from trainshed_core.config.job import Devices
from trainshed_core.schemas.jobs import ACTIVE, State
from trainshed_service.errors import NotFound, Superseded
from trainshed_service.scheduler import policy
from trainshed_service.scheduler.attempt import Attempt
from trainshed_service.scheduler.context import SchedulerContext
from trainshed_service.scheduler.messages import WATCH_SECONDS
from trainshed_service.scheduler.nodes import Nodes
from trainshed_service.scheduler.pool import Pool
from trainshed_service.store import clock
from trainshed_service.store.attempts import Ending, OpenJob


class Scheduler:
    def __init__(
        self,
        context: SchedulerContext,
        pool: Pool,
        nodes: Nodes,
        shared: bool,
        wake: Callable[[], None],
    ) -> None:
        self.attempts: dict[str, Attempt] = {}
        self._context = context
        self._store = context.store.attempts
        self._pool = pool
        self._nodes = nodes
        self._shared = shared
        self._wake = wake
        self._wishes: dict[str, tuple[Devices, list[str]]] = {}
        self._scales: dict[str, float | None] = {}
        """The learning-rate scale that each attempt was last told of."""

    def reap(self) -> None:
        """Free the devices of attempts whose ending is stored.

        Only before the rows are read, so that a job that restarts keeps its place in the queue.
        """
        for job_id, attempt in list(self.attempts.items()):
            if attempt.task.done():
                attempt.task.result()
                self._pool.release(attempt.devices)
                del self.attempts[job_id], self._scales[job_id]
        for job_id in [j for j in self._context.watched if not self._context.is_watched(j)]:
            del self._context.watched[job_id]

    def watch(self, job_id: str) -> None:
        context = self._context
        if not context.is_watched(job_id) and job_id in self.attempts:
            self.attempts[job_id].hurry()
        context.watched[job_id] = time.monotonic() + WATCH_SECONDS

    async def schedule(self) -> float | None:
        """Gives the seconds until a job's back-off ends, if one is waiting for that."""
        jobs = await asyncio.to_thread(self._read)
        for job_id in self._context.setbacks.keys() - jobs.keys():
            del self._context.setbacks[job_id]
        await self._steer(jobs)
        now = clock.now()
        queued = [j for j in jobs.values() if j.state == State.QUEUED and j.id not in self.attempts]
        has_gpus = self._nodes.has_gpus
        demands = {j.id: self._demand(j, has_gpus) for j in queued if j.not_before <= now}
        plan = policy.plan(
            list(demands.values()),
            [_holding(attempt, jobs.get(job_id)) for job_id, attempt in self.attempts.items()],
            {machine.id: self._pool.room(machine) for machine in self._nodes.usable},
        )
        for job_id, reason in plan.suspend.items():
            self.attempts[job_id].suspend(reason)
        for job_id, placement in plan.start.items():
            await self._start(jobs[job_id], demands[job_id].shape, placement)
        if self._shared:
            unusable = tuple(m.id for m in self._nodes.machines.values() if m.problem)
            self._pool.request(plan.wanted, unusable)
        await self._explain(jobs, plan)
        return min(
            ((j.not_before - now) / 1000 for j in queued if j.not_before > now), default=None
        )

    def _read(self) -> dict[str, OpenJob]:
        jobs = {job.id: job for job in self._store.open_jobs()}
        self._wishes = {job_id: wish for job_id, wish in self._wishes.items() if job_id in jobs}
        unknown = iter(jobs.keys() - self._wishes.keys())
        while some := list(islice(unknown, 500)):
            for job_id, config in self._store.configs(some).items():
                devices = Devices.model_validate(config["devices"])
                self._wishes[job_id] = devices, config["environment"]["pip"]
        return {job_id: job for job_id, job in jobs.items() if job_id in self._wishes}

    async def _steer(self, jobs: dict[str, OpenJob]) -> None:
        """Make the attempts and the rows agree."""
        for job_id, attempt in self.attempts.items():
            job = jobs.get(job_id)
            if job is None or job.state not in ACTIVE:
                attempt.abort("stopped by request")
            elif not attempt.training and any(
                device.node not in self._nodes.machines for device in attempt.devices
            ):
                attempt.abort("a node was lost while the job started")
            elif job.pausing:
                # The reason shows only if the pause is called off before the checkpoint is stored.
                attempt.suspend("resumed before it had paused")
            elif job.learning_rate_scale != self._scales[job_id] and attempt.training:
                with suppress(NotFound):
                    changes = await asyncio.to_thread(self._store.scale_changes, job_id)
                    if changes and changes[-1].at is None:
                        attempt.command(changes[-1])
                    self._scales[job_id] = changes[-1].scale if changes else 1.0
        for job in jobs.values():
            if job.state in ACTIVE and job.id not in self.attempts:
                ending = Ending(State.QUEUED, "the service or its Ray was restarted")
                with suppress(Superseded):
                    await asyncio.to_thread(self._store.end, job.id, job.attempt, ending)
                self._wake()

    def _demand(self, job: OpenJob, has_gpus: bool) -> policy.Demand:
        devices, pip = self._wishes[job.id]
        # A job stays with the kind of device that it began on.
        on_gpus = job.device_kind == "cuda" if job.device_kind else has_gpus
        shape = policy.shape_of(devices, on_gpus, pip)
        least = devices.min_count or devices.count
        return policy.Demand(job.id, shape, devices.count, least, job.priority, job.key)

    async def _start(self, job: OpenJob, shape: policy.Shape, placement: policy.Placement) -> None:
        nodes = f" across {len(placement)} nodes" if len(placement) > 1 else ""
        where = shape.describe(placement.total()) + nodes
        machines = dict(self._nodes.machines)
        if placement.keys() <= machines.keys() and (
            claim := await asyncio.to_thread(
                self._store.begin, job.id, placement.total(), f"starting on {where}", shape.kind
            )
        ):
            devices = self._pool.claim(job.id, shape, placement, machines)
            attempt = Attempt(self._context, claim, devices, where, self._wake)
            self.attempts[job.id] = attempt
            self._scales[job.id] = None
            self._context.changed(job.id)
        else:
            self._wake()

    async def _explain(self, jobs: dict[str, OpenJob], plan: policy.Plan) -> None:
        reasons = {
            job_id: _still(jobs[job_id].reason, waiting) for job_id, waiting in plan.wait.items()
        }
        problems = [machine.problem for machine in self._nodes.machines.values() if machine.problem]
        for job_id, why in plan.too_large.items():
            if self._shared:
                reasons[job_id] = "; ".join([f"waiting for more nodes: {why}", *problems[:3]])
            else:
                await asyncio.to_thread(self._store.refuse, job_id, why)
                self._context.changed(job_id)
        if news := {job_id: why for job_id, why in reasons.items() if why != jobs[job_id].reason}:
            await asyncio.to_thread(self._store.explain, news)


def _still(reason: str, waiting: str) -> str:
    """Keep why the job came back to the queue, before what it now waits for."""
    cause = reason.partition("waiting for ")[0].removesuffix("; ")
    return f"{cause}; {waiting}" if cause else waiting


def _holding(attempt: Attempt, job: OpenJob | None) -> policy.Demand:
    config = attempt.claim.config
    # Only training keeps its work when it restarts, so nothing else is worth growing.
    count = (
        config["devices"]["count"] if config["operation"] == "training" else len(attempt.devices)
    )
    return policy.Demand(
        attempt.claim.job_id,
        attempt.devices[0].shape,
        count=count,
        min_count=len(attempt.devices),
        priority=job.priority if job else 0,
        order=job.key if job else 0,
        held=Counter(device.node for device in attempt.devices),
        leaving=attempt.leaving is not None,
    )
