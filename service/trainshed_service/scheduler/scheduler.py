"""One pass of scheduling: compare the rows with the cluster, ask the policy, and act."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ray.exceptions import RayError

from trainshed_core.schemas.jobs import ACTIVE, Failure, State
from trainshed_core.schemas.users import SERVICE_USER
from trainshed_service.errors import DiskFull, NotFound, Superseded, Unavailable
from trainshed_service.scheduler import endings, policy
from trainshed_service.scheduler.attempt import Attempt
from trainshed_service.scheduler.cluster import RayCluster
from trainshed_service.scheduler.context import SchedulerContext
from trainshed_service.scheduler.disks import Disks
from trainshed_service.scheduler.entry import JobEntry
from trainshed_service.scheduler.fair_share import NEW_ACCOUNT, Accounts, quota_reason
from trainshed_service.scheduler.ledger import Ledger
from trainshed_service.scheduler.messages import WATCH_SECONDS
from trainshed_service.scheduler.reasons import HELD, Reasons
from trainshed_service.scheduler.stream import watched_pace_seconds
from trainshed_service.store import clock
from trainshed_service.store.attempts import Ending, OpenJob

logger = logging.getLogger(__name__)

_NEVER_PREEMPTED = 2**31
"""A priority above any that a job can have."""


class Scheduler:
    def __init__(
        self, context: SchedulerContext, cluster: RayCluster, disks: Disks, wake: Callable[[], None]
    ) -> None:
        self.ledger = Ledger(context, self._note_fault)
        self._context = context
        self._jobs = context.jobs
        self._store = context.store.attempts
        self._cluster = cluster
        self._disks = disks
        self._wake = wake
        self._reasons = Reasons(context, wake)
        self._held: str | None = None
        self._limits: dict[str, tuple[int | None, int | None]] = {}
        """Each user's limits, as the reasons of their queued jobs give them."""
        self._early_watches: set[str] = set()
        """Jobs that somebody began to read before we had read their rows."""
        self._orphans: set[JobEntry] = set()
        """Jobs whose rows may say that they run, although no attempt of ours does."""
        self._faults: list[tuple[str, Exception]] = []
        """Jobs that raised something unexpected, and are yet to be failed for it."""

    @property
    def hold(self) -> str | None:
        """The fault of the machine that keeps every job from starting, if there is one."""
        return self._disks.problem or self._cluster.hold

    @property
    def running(self) -> list[tuple[JobEntry, Attempt]]:
        holders = {device.job_id for device in self._cluster.pool.devices() if device.job_id}
        entries = sorted((self._jobs[job_id] for job_id in holders), key=lambda e: e.row.key)
        return [(entry, entry.attempt) for entry in entries if entry.attempt]

    def reap(self) -> None:
        """Free the devices of attempts whose ending is stored.

        Only before the rows are read, so that a job that restarts keeps its place in the queue.
        """
        for entry, attempt in self.running:
            self.ledger.invalidate(entry.row.id)  # Attempts change their rows without a word.
            if attempt.task.done():
                self._cluster.pool.release(entry.row.id)
                entry.attempt = None
                self._reasons.outdate([entry])
                if isinstance(error := attempt.task.exception(), Exception):
                    self._note_fault(entry.row.id, error)

    def watch(self, job_id: str) -> None:
        if (entry := self._jobs.get(job_id)) is None:
            self._early_watches.add(job_id)
            return
        if entry.attempt and not entry.watched:
            entry.attempt.hurry()
        entry.watched_until = time.monotonic() + WATCH_SECONDS
        watched = sum(other.watched for other, _ in self.running)
        entry.watched_pace_seconds = watched_pace_seconds(watched)

    async def schedule(self) -> float | None:
        """Gives the seconds until a job's back-off ends, if one is waiting for that."""
        await self._read()
        for entry, attempt in self.running:
            with self._containing(entry):
                await self._steer(entry.row, attempt)
        accounts = await self._read_accounts()
        cluster, now = self._cluster, clock.now()
        running = [_holding(entry, attempt) for entry, attempt in self.running]
        rooms = {machine.id: cluster.pool.room(machine) for machine in cluster.usable}
        front, backing_off = self.ledger.queue.front(policy.depth(running, rooms), now, accounts)
        has_gpus, hold = cluster.has_gpus, self.hold
        demands = {entry.row.id: _demand(entry, has_gpus) for entry in front}
        plan = (
            policy.Plan() if hold else policy.plan(list(demands.values()), running, rooms, accounts)
        )
        for entry, attempt in self.running:
            if reason := plan.suspend.get(entry.row.id):
                attempt.suspend(reason)
            if attempt.leaving:
                await self._see_off(entry.row, attempt, plan.awaited.get(entry.row.id))
        for job_id, placement in plan.start.items():
            with self._containing(self._jobs[job_id]):
                await self._start(self._jobs[job_id], demands[job_id].shape, placement)
        cluster.request(plan.wanted)
        await self._explain(plan, accounts, hold, now)
        return min(((entry.row.not_before - now) / 1000 for entry in backing_off), default=None)

    async def _read(self) -> None:
        await self._fail_faulty()
        early = set(self._early_watches)
        changed = await self.ledger.read()
        self._reasons.outdate(changed)
        self._orphans.update(changed)
        for entry in list(self._orphans):
            if entry.row.state in ACTIVE and entry.attempt is None:
                with self._containing(entry):
                    await self._requeue(entry.row)
            self._orphans.remove(entry)
        for job_id in self._early_watches & self._jobs.keys():
            self.watch(job_id)
        self._early_watches -= early

    async def _read_accounts(self) -> Accounts:
        """Those of the users who have open jobs. The service's own, alone, has nothing to share."""
        owners = self.ledger.queue.owners | {entry.row.owner for entry, _ in self.running}
        if owners <= {SERVICE_USER}:
            return {}
        accounts = await asyncio.to_thread(self._context.store.users.accounts, owners)
        for name, account in accounts.items():
            limits = account.max_devices, account.max_priority
            if self._limits.setdefault(name, limits) != limits:
                self._limits[name] = limits
                self._reasons.outdate(self.ledger.queue)
        return accounts

    async def _requeue(self, job: OpenJob) -> None:
        ending = Ending(State.QUEUED, "the service or its Ray was restarted")
        with suppress(Superseded):
            await asyncio.to_thread(self._store.end, job.id, job.attempt, ending)
        self.ledger.invalidate(job.id)
        self._wake()

    async def _steer(self, job: OpenJob, attempt: Attempt) -> None:
        """Make the attempt agree with its row and its nodes."""
        has_lost_node = any(device.node not in self._cluster.machines for device in attempt.devices)
        if job.state not in ACTIVE:
            attempt.abort("stopped by request")
        elif has_lost_node and not attempt.training:
            attempt.abort("a node was lost while the job started")
        elif job.pausing:
            # The reason shows only if the pause is called off before the checkpoint is stored.
            attempt.suspend("resumed before it had paused")
        elif job.stop_reason:
            attempt.stop(job.stop_reason)
        elif host := self._draining_host(attempt):
            attempt.suspend(f"{host} is shutting down")
        elif job.learning_rate_scale != attempt.sent_scale and attempt.training:
            with suppress(NotFound):
                changes = await asyncio.to_thread(self._store.scale_changes, job.id)
                if changes and changes[-1].at is None:
                    attempt.command(changes[-1])
                attempt.sent_scale = changes[-1].scale if changes else 1.0

    def _draining_host(self, attempt: Attempt) -> str | None:
        machines = (self._cluster.machines.get(device.node) for device in attempt.devices)
        return next((each.hostname for each in machines if each and each.draining), None)

    async def _see_off(self, job: OpenJob, attempt: Attempt, waiter: str | None) -> None:
        """Tell an attempt that is leaving whether anybody waits for that, and its owner too."""
        if job.pausing:
            purpose: str | None = "to pause"
        elif waiter:
            purpose = f"to make way for job {waiter}"
        elif job.stop_reason and attempt.claim.config.get("script"):
            purpose = "to stop"
        elif host := self._draining_host(attempt):
            purpose = f"to leave {host}"
        else:
            purpose = None
        reason = attempt.set_awaited(purpose)
        if reason and reason != job.reason:
            await asyncio.to_thread(self._store.explain, {job.id: reason}, State.RUNNING)

    async def _start(
        self, entry: JobEntry, shape: policy.Shape, placement: policy.Placement
    ) -> None:
        job_id = entry.row.id
        nodes = f" across {len(placement)} nodes" if len(placement) > 1 else ""
        where = shape.describe(placement.total()) + nodes
        machines = dict(self._cluster.machines)
        self.ledger.invalidate(job_id)
        if placement.keys() <= machines.keys() and (
            claim := await asyncio.to_thread(
                self._store.begin, job_id, placement.total(), f"starting on {where}", shape.kind
            )
        ):
            devices = self._cluster.claim(job_id, shape, placement, machines)
            entry.attempt = Attempt(
                self._context, claim, devices, where, self._cluster, self._disks, self._wake
            )
            self._context.changed(job_id)
        else:
            self._wake()

    async def _explain(
        self, plan: policy.Plan, accounts: Accounts, hold: str | None, now: int
    ) -> None:
        """Tell the jobs that did not start why, and fail those that never can."""
        front = {self._jobs[job_id]: why for job_id, why in plan.wait.items()}
        for waiter, holder in {waiter: holder for holder, waiter in plan.awaited.items()}.items():
            front[self._jobs[waiter]] += f"; job {holder} makes way for it at its next checkpoint"
        for job_id, why in plan.too_large.items():
            why = "; ".join([why, *self._cluster.problems[:3]])
            if self._cluster.may_grow:
                front[self._jobs[job_id]] = f"waiting for more nodes: {why}"
            else:
                await self._fail(job_id, Failure(message=why))
        if hold != self._held:
            self._held = hold
            self._reasons.outdate(self.ledger.queue)
        has_gpus = self._cluster.has_gpus

        def behind(entry: JobEntry) -> str:
            if hold:
                return f"{HELD}: {hold}"
            if entry.row.not_before > now:
                return "waiting for its next try"
            job, account = _demand(entry, has_gpus), accounts.get(entry.row.owner, NEW_ACCOUNT)
            if job.owner in plan.at_quota and account.max_devices is not None:
                return quota_reason(job, account.max_devices)
            return policy.wait_reason(job, account)

        await self._reasons.write(front, behind)

    @contextmanager
    def _containing(self, entry: JobEntry) -> Iterator[None]:
        """Let an unexpected exception fail this job alone. Those of the machine pass."""
        try:
            yield
        except (Unavailable, DiskFull, RayError):
            raise
        except Exception as error:
            self._note_fault(entry.row.id, error)
            if entry.attempt is None:
                self._cluster.pool.release(entry.row.id)

    def _note_fault(self, job_id: str, error: Exception) -> None:
        logger.error("the scheduler cannot run job %s", job_id, exc_info=error)
        self._faults.append((job_id, error))
        self._wake()

    async def _fail_faulty(self) -> None:
        while self._faults:
            job_id, error = self._faults[0]
            await self._fail(job_id, endings.internal_failure(error))
            del self._faults[0]

    async def _fail(self, job_id: str, failure: Failure) -> None:
        try:
            await asyncio.to_thread(self._store.fail, job_id, endings.headline(failure), failure)
            self.ledger.invalidate(job_id)
        except (Unavailable, DiskFull):
            raise
        except Exception:
            logger.exception("job %s cannot even be marked as failed", job_id)
            self.ledger.forget(job_id)
        self._context.changed(job_id)
        self._wake()


def _demand(entry: JobEntry, has_gpus: bool) -> policy.Demand:
    job, devices = entry.row, entry.devices
    # A job stays with the kind of device that it began on.
    on_gpus = job.device_kind == "cuda" if job.device_kind else has_gpus
    shape = policy.shape_of(devices, on_gpus)
    least = devices.min_count or devices.count
    return policy.Demand(
        job.id,
        shape,
        devices.count,
        least,
        job.priority,
        job.key,
        owner=job.owner,
        is_trial=job.sweep is not None,
        submitted_at=job.created_at,
    )


def _holding(entry: JobEntry, attempt: Attempt) -> policy.Demand:
    may_grow = entry.may_grow and attempt.suspendable
    return policy.Demand(
        attempt.claim.job_id,
        attempt.devices[0].shape,
        count=entry.devices.count if may_grow else len(attempt.devices),
        min_count=len(attempt.devices),
        priority=entry.row.priority if attempt.suspendable else _NEVER_PREEMPTED,
        order=entry.row.key,
        owner=entry.row.owner,
        held=Counter(device.node for device in attempt.devices),
        leaving=attempt.leaving is not None,
        overdue=attempt.overdue,
    )
