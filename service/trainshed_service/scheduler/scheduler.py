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
from trainshed_service.scheduler.cluster import RayCluster
from trainshed_service.scheduler.context import SchedulerContext
from trainshed_service.scheduler.entry import JobEntry
from trainshed_service.scheduler.messages import WATCH_SECONDS
from trainshed_service.store import clock
from trainshed_service.store.attempts import Ending, OpenJob


class Scheduler:
    def __init__(
        self, context: SchedulerContext, cluster: RayCluster, wake: Callable[[], None]
    ) -> None:
        self._context = context
        self._jobs = context.jobs
        self._store = context.store.attempts
        self._cluster = cluster
        self._wake = wake
        self._early_watches: set[str] = set()
        """Jobs that somebody began to read before we had read their rows."""

    @property
    def running(self) -> list[tuple[JobEntry, Attempt]]:
        return [(entry, entry.attempt) for entry in self._jobs.values() if entry.attempt]

    def reap(self) -> None:
        """Free the devices of attempts whose ending is stored.

        Only before the rows are read, so that a job that restarts keeps its place in the queue.
        """
        for entry, attempt in self.running:
            if attempt.task.done():
                attempt.task.result()
                self._cluster.pool.release(attempt.devices)
                entry.attempt = None

    def watch(self, job_id: str) -> None:
        if (entry := self._jobs.get(job_id)) is None:
            self._early_watches.add(job_id)
            return
        if entry.attempt and not entry.watched:
            entry.attempt.hurry()
        entry.watched_until = time.monotonic() + WATCH_SECONDS

    async def schedule(self) -> float | None:
        """Gives the seconds until a job's back-off ends, if one is waiting for that."""
        await self._read()
        await self._steer()
        cluster, now = self._cluster, clock.now()
        queued = [e for e in self._jobs.values() if e.row.state == State.QUEUED and not e.attempt]
        has_gpus = cluster.has_gpus
        demands = {e.row.id: _demand(e, has_gpus) for e in queued if e.row.not_before <= now}
        plan = policy.plan(
            list(demands.values()),
            [_holding(entry.row, attempt) for entry, attempt in self.running],
            {machine.id: cluster.pool.room(machine) for machine in cluster.usable},
        )
        for entry, attempt in self.running:
            if reason := plan.suspend.get(entry.row.id):
                attempt.suspend(reason)
        for job_id, placement in plan.start.items():
            await self._start(self._jobs[job_id], demands[job_id].shape, placement)
        cluster.request(plan.wanted)
        await self._explain(plan)
        delays = (entry.row.not_before - now for entry in queued)
        return min((delay / 1000 for delay in delays if delay > 0), default=None)

    async def _read(self) -> None:
        """Bring the entries up to date with the rows."""
        early = set(self._early_watches)
        rows = {row.id: row for row in await asyncio.to_thread(self._store.open_jobs)}
        unknown = iter(rows.keys() - self._jobs.keys())
        while some := list(islice(unknown, 500)):
            for job_id, config in (await asyncio.to_thread(self._store.configs, some)).items():
                devices = Devices.model_validate(config["devices"])
                self._jobs[job_id] = JobEntry(rows[job_id], devices, config["environment"]["pip"])
        for job_id, entry in list(self._jobs.items()):
            if job_id in rows:
                entry.row = rows[job_id]
            elif entry.attempt:
                entry.attempt.abort("stopped by request")
            else:
                del self._jobs[job_id]
        for job_id in self._early_watches & self._jobs.keys():
            self.watch(job_id)
        self._early_watches -= early

    async def _steer(self) -> None:
        """Make the attempts and the rows agree."""
        for entry in self._jobs.values():
            job, attempt = entry.row, entry.attempt
            if attempt is None:
                if job.state in ACTIVE:
                    ending = Ending(State.QUEUED, "the service or its Ray was restarted")
                    with suppress(Superseded):
                        await asyncio.to_thread(self._store.end, job.id, job.attempt, ending)
                    self._wake()
            elif job.state not in ACTIVE:
                attempt.abort("stopped by request")
            elif not attempt.training and any(
                device.node not in self._cluster.machines for device in attempt.devices
            ):
                attempt.abort("a node was lost while the job started")
            elif job.pausing:
                # The reason shows only if the pause is called off before the checkpoint is stored.
                attempt.suspend("resumed before it had paused")
            elif job.learning_rate_scale != attempt.sent_scale and attempt.training:
                with suppress(NotFound):
                    changes = await asyncio.to_thread(self._store.scale_changes, job.id)
                    if changes and changes[-1].at is None:
                        attempt.command(changes[-1])
                    attempt.sent_scale = changes[-1].scale if changes else 1.0

    async def _start(
        self, entry: JobEntry, shape: policy.Shape, placement: policy.Placement
    ) -> None:
        job = entry.row
        nodes = f" across {len(placement)} nodes" if len(placement) > 1 else ""
        where = shape.describe(placement.total()) + nodes
        machines = dict(self._cluster.machines)
        if placement.keys() <= machines.keys() and (
            claim := await asyncio.to_thread(
                self._store.begin, job.id, placement.total(), f"starting on {where}", shape.kind
            )
        ):
            devices = self._cluster.claim(job.id, shape, placement, machines)
            entry.attempt = Attempt(self._context, claim, devices, where, self._wake)
            self._context.changed(job.id)
        else:
            self._wake()

    async def _explain(self, plan: policy.Plan) -> None:
        """Tell the jobs that did not start why."""
        jobs = self._jobs
        reasons = {
            job_id: _still(jobs[job_id].row.reason, why) for job_id, why in plan.wait.items()
        }
        problems = [m.problem for m in self._cluster.machines.values() if m.problem]
        for job_id, why in plan.too_large.items():
            if self._cluster.may_grow:
                reasons[job_id] = "; ".join([f"waiting for more nodes: {why}", *problems[:3]])
            else:
                await asyncio.to_thread(self._store.refuse, job_id, why)
                self._context.changed(job_id)
        if changed := {
            job_id: why for job_id, why in reasons.items() if why != jobs[job_id].row.reason
        }:
            await asyncio.to_thread(self._store.explain, changed)


def _still(reason: str, waiting: str) -> str:
    """Keep why the job came back to the queue, before what it now waits for."""
    cause = reason.partition("waiting for ")[0].removesuffix("; ")
    return f"{cause}; {waiting}" if cause else waiting


def _demand(entry: JobEntry, has_gpus: bool) -> policy.Demand:
    job, devices = entry.row, entry.devices
    # A job stays with the kind of device that it began on.
    on_gpus = job.device_kind == "cuda" if job.device_kind else has_gpus
    shape = policy.shape_of(devices, on_gpus, entry.pip)
    least = devices.min_count or devices.count
    return policy.Demand(job.id, shape, devices.count, least, job.priority, job.key)


def _holding(job: OpenJob, attempt: Attempt) -> policy.Demand:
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
        priority=job.priority,
        order=job.key,
        held=Counter(device.node for device in attempt.devices),
        leaving=attempt.leaving is not None,
    )
