"""One attempt of one job, from its devices' claim to its ending."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ray.exceptions import RayActorError

from trainshed_core.events import LogBatch
from trainshed_core.machine import IS_FULL
from trainshed_core.protocol import Command, Failed, Finished, Outcome, Stop, Suspend
from trainshed_core.schemas.jobs import Failure, State
from trainshed_service import layout
from trainshed_service.errors import DiskFull, NotFound, Superseded
from trainshed_service.scheduler import endings
from trainshed_service.scheduler.awake import within
from trainshed_service.scheduler.cluster import RayCluster
from trainshed_service.scheduler.context import SchedulerContext, on_storage, retry_db, together
from trainshed_service.scheduler.disks import Disks
from trainshed_service.scheduler.gang import start_ranks
from trainshed_service.scheduler.inputs import prepare
from trainshed_service.scheduler.outputs import Collector
from trainshed_service.scheduler.pool import Device, NotGranted, NotStarted, hosts_of
from trainshed_service.scheduler.stream import RankStream
from trainshed_service.scheduler.watchdog import Watchdog
from trainshed_service.store import clock
from trainshed_service.store.attempts import Claim, Ending

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 0.3
"""How long the other ranks get to send their events once a job has failed for good."""
ECHO_SECONDS = 2
"""How long we wait for the cause, once a rank has reported that it lost its peers."""
LEAVE_SECONDS = 120
"""How long a device may take to clear up after an attempt, before it is replaced."""
NOTICE_SECONDS = 3
"""How long a job may take to checkpoint when asked, before its reason tells of the wait."""
OVERDUE_SECONDS = 60
"""How long it may take before other jobs are preempted in its place."""
_AFTER_ALL_LINES = 2**30
"""A line number past any that a rank sends, for what we add to its log."""
_LOST = "a device's actor or node died, or stopped answering"


class Attempt:
    def __init__(
        self,
        context: SchedulerContext,
        claim: Claim,
        devices: list[Device],
        where: str,
        cluster: RayCluster,
        disks: Disks,
        wake: Callable[[], None],
    ) -> None:
        self.claim = claim
        self.devices = devices
        self.leaving: str | None = None
        """Why it is about to give its devices back, if it is."""
        self.sent_scale: float | None = None
        """The learning-rate scale that its ranks were last told of."""
        self.has_lost_work = False
        """Whether it has ended, and its job must do some of its work again."""
        self._context = context
        self._cluster = cluster
        self._disks = disks
        self._asked_at: float | None = None
        """When its ranks were asked to checkpoint and leave."""
        self._is_stopped = False
        """Whether it is a script that was told to finish early."""
        self._lacked_room = False
        self._wake = wake
        self._collector = Collector(context, claim, devices, hosts_of(devices))
        self._streams = [
            RankStream(
                context, claim, device, rank, self._collector.add, f"running on {where}", wake
            )
            for rank, device in enumerate(devices)
        ]
        self._watchdog = Watchdog(
            devices,
            self._streams,
            claim.config["stall_timeout_seconds"],
            is_script=bool(claim.config.get("script")),
        )
        self._work = asyncio.create_task(self._run())
        self.task = asyncio.create_task(self._supervise())
        self.task.add_done_callback(lambda _: wake())

    @property
    def training(self) -> bool:
        return self._streams[0].progress is not None

    @property
    def suspendable(self) -> bool:
        return self._streams[0].suspendable

    @property
    def overdue(self) -> bool:
        """Whether it was asked to checkpoint long ago, and none is on its way."""
        if self._asked_at is None or self._collector.unstored_iteration is not None:
            return False
        return time.monotonic() > self._asked_at + OVERDUE_SECONDS

    def suspend(self, reason: str) -> None:
        """Checkpoint and queue again. Before the first update there is nothing to keep."""
        if self.leaving is None:
            self.leaving = reason
            # A script that asked for checkpoints in an earlier attempt will ask again.
            if self.training and (self.suspendable or self.claim.pausable):
                self.command(Suspend())
                self._asked_at = time.monotonic()
            else:
                self._work.cancel()

    def set_awaited(self, purpose: str | None) -> str | None:
        """Say what it must leave for, such as `to pause`, or None if nobody waits for that.

        Only while somebody waits is it ended for not answering. Gives its job's reason, once it is
        slow to leave.
        """
        self._watchdog.is_awaited = purpose is not None
        if self._asked_at is None or time.monotonic() < self._asked_at + NOTICE_SECONDS:
            return None
        if purpose is None:
            return f"{self.leaving}; it will queue again at its next checkpoint"
        return (
            f"waiting for its next checkpoint, {purpose}; if it makes no progress for "
            f"{self._watchdog.patience_seconds:,.0f} s it is ended, and {endings.LOST_WORK}"
        )

    def stop(self, reason: str) -> None:
        """Have it finish early, once it trains. A script can only be suspended."""
        if self.claim.config.get("script"):
            self._is_stopped = True
            self.suspend(reason)
        elif self.leaving is None and self.training:
            self.leaving = reason
            self.command(Stop(reason))

    def abort(self, reason: str) -> None:
        """End it at once."""
        self.leaving = self.leaving or reason
        if not self._work.cancelling():
            self._work.cancel()

    def hurry(self) -> None:
        """Have the actors send their buffered events and logs now."""
        for device in self.devices:
            device.actor.hurry.remote()

    def command(self, command: Command) -> None:
        self.devices[0].actor.command.remote(command)

    async def _supervise(self) -> None:
        await asyncio.wait([self._work])
        ending = await self._ending()
        self.leaving = self.leaving or ending.reason
        with suppress(Exception):
            if ending.state == State.FAILED:
                await self._collector.store_artifacts()
            elif not self.suspendable and self._collector.unstored_iteration is None:
                await self._keep_a_scripts_files()
        await asyncio.gather(*map(_leave, self.devices))
        if self._lacked_room and ending.failure and ending.state == State.QUEUED:
            ending = await self._after_no_room(ending)
        if ending.failure and ending.state == State.QUEUED:
            await self._log_traceback(ending.failure)
        await self._record(ending)

    async def _keep_a_scripts_files(self) -> None:
        """If it is ended for good. It takes no checkpoints, so they are all that it has."""
        state = await retry_db(self._context.store.jobs.state, self.claim.job_id)
        if state == State.CANCELLED or self._is_stopped:
            await self._collector.store_artifacts(cancelled=state == State.CANCELLED)

    async def _ending(self) -> Ending:
        if self._work.cancelled() or isinstance(self._work.exception(), Superseded | NotFound):
            return Ending(State.QUEUED, self.leaving or "interrupted", loss=self._loss_if_cut_off())
        if (error := self._work.exception()) is None:
            return self._work.result()
        if isinstance(error, NotGranted):
            return Ending(State.QUEUED, "Ray did not grant the devices", delay_seconds=1)
        if isinstance(error, NotStarted):
            return await self._after_failure(None, Failed(str(error), retry=True), str(error))
        if isinstance(error, RayActorError):
            return await self._after_failure(None, Failed(_LOST, retry=True))
        return await self._after_failure(None, endings.as_failure(error))

    def _loss_if_cut_off(self) -> str | None:
        if (iteration := self._collector.unstored_iteration) is not None:
            lost = f"its checkpoint of iteration {iteration} was not stored in time"
            return f"{lost}, so the work since the one before is lost"
        if not self.training:
            return None
        if self._asked_at is None and not self.suspendable:
            return f"the script has not called trainshed.checkpoint_due(), so {endings.LOST_WORK}"
        return f"it took no checkpoint in time, so {endings.LOST_WORK}"

    async def _after_failure(
        self, rank: int | None, failed: Failed, machine_fault: str | None = None
    ) -> Ending:
        has_raised = failed.traceback is not None or not failed.retry
        if has_raised and not failed.echo:  # Code reports a bad disk in too many ways to list.
            machine_fault = await self._disks.check() or await self._cluster.diagnose(self.devices)
        self._lacked_room = failed.no_room or (machine_fault or "").endswith(IS_FULL)
        entry = self._context.jobs[self.claim.job_id]
        ending = endings.after_failure(
            self.claim, rank, failed, entry.failure_streak, machine_fault
        )
        entry.failure_streak += 1
        if isinstance(failed, endings.Unresponsive) and self.leaving:
            return replace(ending, reason=self.leaving)
        if self._asked_at is not None and ending.state == State.QUEUED:
            return replace(ending, loss=endings.LOST_WORK)  # A pause would replace the reason.
        return ending

    async def _after_no_room(self, ending: Ending) -> Ending:
        """Call it once the devices have removed the attempt's files."""
        entry = self._context.jobs[self.claim.job_id]
        entry.no_room_streak += 1
        if entry.no_room_streak < endings.MAX_FILLS:
            return ending
        is_tight = (
            isinstance(self._work.exception(), DiskFull)  # A database's disk is out of our sight.
            or await self._disks.is_tight()
            or await self._cluster.is_tight(self.devices)
        )
        return endings.after_no_room(ending, entry.no_room_streak, is_tight)

    async def _log_traceback(self, failure: Failure) -> None:
        """Of a failure that the job gets past. That of one which ends it is in its `error`."""
        if failure.traceback:
            lines = [
                *failure.traceback.splitlines(),
                f"Restarting after {endings.headline(failure)}",
            ]
            batch = LogBatch(_AFTER_ALL_LINES, clock.now(), lines)
            claim, append = self.claim, self._context.store.logs.append
            with suppress(DiskFull, Superseded):
                await retry_db(append, claim.job_id, claim.attempt, failure.rank or 0, [batch])

    async def _record(self, ending: Ending) -> None:
        context, job_id = self._context, self.claim.job_id
        while True:
            try:
                end = context.store.attempts.end
                stored = await retry_db(end, job_id, self.claim.attempt, ending)
                logger.info("job %s is %s: %r", job_id, stored.state, stored.reason)
                goes_back = stored.state in (State.QUEUED, State.PAUSED)
                self.has_lost_work = goes_back and bool(stored.loss or stored.failure)
                break
            except DiskFull:
                await asyncio.sleep(1)
            except Superseded:
                try:
                    await retry_db(context.store.jobs.get, job_id)
                except NotFound:  # Deleted, perhaps while we were still storing its files.
                    with suppress(Exception):
                        await on_storage(context.storage.remove, layout.job(job_id))
                break
        context.changed(job_id)

    async def _run(self) -> Ending:
        claim, devices = self.claim, self.devices
        infos = await together(*(asyncio.shield(device.warming) for device in devices))
        await together(*(d.actor.enter.remote(claim.job_id, claim.attempt) for d in devices))
        start = await prepare(self._context, claim, devices)
        await self._collector.begin(start.verified)
        await start_ranks(claim, devices, infos, start, self._context.fence_policy)
        self._wake()  # So that the cluster's description gets the pids.
        collecting = asyncio.create_task(self._collector.run())
        reading = {
            asyncio.create_task(self._read(rank, stream)): rank
            for rank, stream in enumerate(self._streams)
        }
        hanging = asyncio.create_task(self._watchdog.run())
        try:
            return await self._follow(reading, collecting, hanging)
        finally:
            for task in (collecting, hanging, *reading):
                task.cancel()
            await asyncio.gather(collecting, hanging, *reading, return_exceptions=True)

    async def _read(self, rank: int, stream: RankStream) -> Outcome:
        try:
            return await stream.run()
        except RayActorError:
            self.devices[rank].broken = True
            at = stream.progress.at if stream.progress else None
            return Failed(_LOST, retry=True, at=at)

    async def _follow(
        self,
        reading: dict[asyncio.Task[Outcome], int],
        collecting: asyncio.Task[None],
        hanging: asyncio.Task[tuple[int | None, Failed]],
    ) -> Ending:
        outcomes: dict[int, Outcome] = {}
        failures: dict[int | None, Failed] = {}
        pending = set(reading)
        while pending and all(failed.echo for failed in failures.values()):
            done, _ = await asyncio.wait(
                {*pending, collecting, hanging},
                timeout=ECHO_SECONDS if failures else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if collecting in done:
                collecting.result()  # It ends early only by raising.
            if not done:
                break
            if hanging in done:
                failures.update([hanging.result()])
            for task in pending & done:
                outcome = outcomes[reading[task]] = task.result()
                if isinstance(outcome, Failed):
                    failures[reading[task]] = outcome
            pending -= done
        if failures:
            ending = await self._after_failure(*endings.first_cause(failures))
            await self._end_other_ranks(ending, pending, collecting)
            return ending
        self._collector.close()
        await collecting
        await self._collector.store_artifacts()
        if isinstance(finished := outcomes[0], Finished):
            values = {"progress": 1.0}
            return Ending(State.SUCCEEDED, endings.storable(finished.reason), values=values)
        starts_over = self.claim.config["operation"] != "training"
        loss = "it keeps no checkpoints, so it starts over" if starts_over else None
        return Ending(State.QUEUED, self.leaving or "suspended", loss=loss)

    async def _end_other_ranks(
        self, ending: Ending, reading: set[asyncio.Task[Outcome]], collecting: asyncio.Task[None]
    ) -> None:
        """Kill the ranks that outlived a failure, and store all that they had sent."""
        self.leaving = self.leaving or ending.reason
        if reading and ending.state == State.FAILED:
            await asyncio.wait(reading, timeout=FLUSH_SECONDS)
        for device in self.devices:
            device.actor.kill.remote()
        await asyncio.gather(*reading, return_exceptions=True)
        self._collector.close()
        await asyncio.gather(collecting, return_exceptions=True)


async def _leave(device: Device) -> None:
    if device.info and not device.broken:
        try:
            await within(LEAVE_SECONDS, device.actor.leave.remote())
        except Exception:
            device.broken = True
