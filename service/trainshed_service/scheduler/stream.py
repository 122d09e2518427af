"""Reads one rank's messages from its actor, and acknowledges them once they are stored."""

import time
from collections.abc import Callable

from trainshed_core.events import EventBatch, LogBatch, Media
from trainshed_core.protocol import CheckpointPart, Message, Outcome, Progress, ScaleChange, Used
from trainshed_service.scheduler.context import SchedulerContext, retry_db
from trainshed_service.scheduler.pool import Device
from trainshed_service.store.attempts import Claim

PACE_SECONDS = 1
"""The time between deliveries of events, each of which takes some milliseconds from training."""
WATCHED_PACE_SECONDS = 0.08
"""The same while somebody reads the job."""
WATCHED_DELIVERIES_PER_SECOND = 25
"""All jobs that are being read share so many, or storing events would starve their readers."""
REPORT_SECONDS = 0.5
"""How often a job's row is told its progress."""


def watched_pace_seconds(watched_jobs: int) -> float:
    shared = watched_jobs / WATCHED_DELIVERIES_PER_SECOND
    return min(max(shared, WATCHED_PACE_SECONDS), PACE_SECONDS)


class Forecast:
    """Estimates the time left from this attempt's rate."""

    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None

    def eta_seconds(self, done: float | None, now: float) -> float | None:
        if done is None:
            return None
        began, done_then = self._first = self._first or (now, done)
        return (1 - done) * (now - began) / (done - done_then) if done > done_then else None


class RankStream:
    def __init__(
        self,
        context: SchedulerContext,
        claim: Claim,
        device: Device,
        rank: int,
        on_checkpoint: Callable[[int, CheckpointPart], None],
        running_reason: str,
        on_suspendable: Callable[[], None],
    ) -> None:
        self._context = context
        self._claim = claim
        self._device = device
        self._rank = rank
        self._on_checkpoint = on_checkpoint
        self._running_reason = running_reason
        self._on_suspendable = on_suspendable
        self.progress: Progress | None = None
        self.quiet_seconds = 0.0
        """How long we have listened since the rank last showed progress."""
        self.longest_pause_seconds = 0.0
        """The most that this has been so far."""
        self.has_ended = False
        self._signs_of_life = (
            Message if claim.config.get("script") else Progress | CheckpointPart | Outcome
        )
        self._reported: Progress | None = None
        self._next_report = 0.0
        self._forecast = Forecast()

    @property
    def suspendable(self) -> bool:
        """Whether the rank would lose no work by making way. A script's would, until it asks."""
        return self.progress is None or self.progress.suspendable

    async def run(self) -> Outcome:
        """Until the rank has ended. Raises where its actor is lost."""
        count = 0
        while True:
            asked = time.monotonic()
            entry = self._context.jobs[self._claim.job_id]
            pace_seconds = entry.watched_pace_seconds if entry.watched else PACE_SECONDS
            messages: list[Message] = await self._device.actor.poll.remote(count, pace_seconds)
            count += len(messages)
            could_not_suspend = not self.suspendable
            # Neither an absent database nor a machine that slept counts against the rank.
            self.quiet_seconds += min(time.monotonic() - asked, 2 * PACE_SECONDS)
            for message in messages:
                if isinstance(message, self._signs_of_life):
                    pause, self.quiet_seconds = self.quiet_seconds if self.progress else 0, 0
                    self.longest_pause_seconds = max(self.longest_pause_seconds, pause)
                if isinstance(message, Progress):
                    self.progress = message
            if could_not_suspend and self.suspendable:
                self._next_report = 0
                self._on_suspendable()
            outcome = messages[-1] if messages and isinstance(messages[-1], Outcome) else None
            report = self._rank == 0 and self.progress is not self._reported
            report &= outcome is not None or time.monotonic() >= self._next_report
            if report or any(not isinstance(m, Progress | Outcome) for m in messages):
                await retry_db(self._store, messages, report)
                self._context.changed(self._claim.job_id)
            for message in messages:
                if isinstance(message, CheckpointPart):
                    self._on_checkpoint(self._rank, message)
            if outcome:
                self.has_ended = True
                return outcome

    def _store(self, messages: list[Message], report: bool) -> None:
        """Safe to repeat. Scale changes come first, since events that they caused follow."""
        store, claim = self._context.store, self._claim
        if report and self._reported is None:
            store.attempts.running(claim, self._running_reason)
        for message in messages:
            if isinstance(message, ScaleChange):
                store.attempts.scale_taken(claim, message)
        if events := [message for message in messages if isinstance(message, EventBatch)]:
            store.events.append(claim.job_id, claim.attempt, self._rank, events)
        if media := [message for message in messages if isinstance(message, Media)]:
            store.media.append(claim.job_id, claim.attempt, self._rank, media)
        if logs := [message for message in messages if isinstance(message, LogBatch)]:
            store.logs.append(claim.job_id, claim.attempt, self._rank, logs)
        if self._rank == 0 and (used := [m for m in messages if isinstance(m, Used)]):
            store.provenance.record(claim.job_id, claim.attempt, used)
        if report and self.progress:
            now = time.monotonic()
            eta_seconds = self._forecast.eta_seconds(self.progress.done, now)
            store.attempts.report(claim, self.progress, eta_seconds)
            self._reported, self._next_report = self.progress, now + REPORT_SECONDS
