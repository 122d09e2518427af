"""Jobs as the scheduler sees and moves them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from msgspec import to_builtins
from sqlalchemy import bindparam, select, update

from trainshed_core.at import At
from trainshed_core.protocol import Progress, ScaleChange
from trainshed_core.schemas.cluster import DeviceKind
from trainshed_core.schemas.jobs import ACTIVE, Failure, State
from trainshed_service.errors import NotFound
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.ownership import hold_attempt, job_key, job_row
from trainshed_service.store.results import refresh_result
from trainshed_service.store.run_time import count_run_time
from trainshed_service.store.states import at_of, change, move
from trainshed_service.store.tables.jobs import jobs, scale_changes
from trainshed_service.store.timeline import record, run_spans
from trainshed_service.store.trust import fence_of


class OpenJob(NamedTuple):
    """A job that is queued or holds devices."""

    id: str
    key: int
    state: State
    reason: str
    attempt: int
    priority: int
    pausing: bool
    stop_reason: str | None
    not_before: int
    learning_rate_scale: float
    device_kind: DeviceKind | None
    owner: str
    sweep: str | None
    created_at: int


@dataclass(frozen=True)
class Claim:
    """One attempt's hold on its job."""

    job_id: str
    attempt: int
    config: dict[str, Any]
    restarts: int
    last_failure: Failure | None
    member: str | None = None
    """Names the fence that it runs in. None: its owner is an admin, and so was its source's."""
    pausable: bool = True
    """False for a script that has not asked for checkpoints in any earlier attempt."""
    run_spans: list[tuple[float, float]] = field(default_factory=list)
    """As in `AttemptSpec`."""


@dataclass(frozen=True)
class Ending:
    """What becomes of a job when an attempt is over."""

    state: State
    reason: str
    failure: Failure | None = None
    delay_seconds: float = 0
    values: Mapping[str, Any] = field(default_factory=dict)
    """Further columns to set."""
    loss: str | None = None
    """What work is lost, and why, where `reason` does not say."""


_OPEN = (State.QUEUED, *ACTIVE)
_ROWS = select(*(jobs.c[name] for name in OpenJob._fields))
_OPEN_ROWS = _ROWS.where(jobs.c.state.in_(_OPEN))
# With no condition on the state, or the database might walk that index through the whole queue.
_ROWS_BY_ID = _ROWS.where(jobs.c.id.in_(bindparam("ids", expanding=True)))


class AttemptStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def open_jobs(self, job_ids: Collection[str] | None = None) -> list[OpenJob]:
        """Those of these jobs, or of all, that are queued or hold devices."""
        with self._database.read() as connection:
            if job_ids is None:
                rows = connection.execute(_OPEN_ROWS)
            else:
                rows = connection.execute(_ROWS_BY_ID, {"ids": list(job_ids)})
            return [OpenJob(*row) for row in rows if row.state in _OPEN]

    def configs(self, job_ids: list[str]) -> dict[str, dict[str, Any]]:
        with self._database.read() as connection:
            query = select(jobs.c.id, jobs.c.config).where(jobs.c.id.in_(job_ids))
            return {row.id: row.config for row in connection.execute(query)}

    def explain(self, reasons: Mapping[str, str], state: State = State.QUEUED) -> None:
        """Say why each of these jobs is still in that state."""
        statement = update(jobs).where(jobs.c.id == bindparam("job"), jobs.c.state == state)
        with self._database.write() as connection:
            connection.execute(statement, [{"job": k, "reason": v} for k, v in reasons.items()])

    def fail(self, job_id: str, reason: str, failure: Failure) -> None:
        """Fail a job outside any attempt, unless it has ended or paused meanwhile."""
        with suppress(NotFound), self._database.write() as connection:
            row = job_row(connection, job_id, hold=True)
            if row.state in _OPEN:
                move(connection, row, State.FAILED, reason, error=failure.model_dump(mode="json"))

    def begin(self, job_id: str, devices: int, reason: str, kind: DeviceKind) -> Claim | None:
        """Start the job's next attempt, unless it has left the queue meanwhile."""
        with self._database.write() as connection:
            try:
                row = job_row(connection, job_id, hold=True)
            except NotFound:
                return None
            if row.state != State.QUEUED:
                return None
            attempt = 0 if row.started_at is None else row.attempt + 1
            started_at = row.started_at or clock.now()
            values: dict[str, Any] = {
                "attempt": attempt,
                "devices": devices,
                "started_at": started_at,
            }
            move(connection, row, State.STARTING, reason, device_kind=kind, **values)
            member = fence_of(connection, row)
            spans = run_spans(connection, row.key) if row.config.get("script") else []
        failure = Failure.model_validate(row.error) if row.error else None
        return Claim(
            job_id, attempt, row.config, row.restarts, failure, member, row.pausable, spans
        )

    def restored(self, claim: Claim, at: At | None) -> None:
        """Note the checkpoint that a later attempt goes on from; None for the start."""
        reason = f"going on after iteration {at.iteration}" if at else "starting from the beginning"
        with self._database.write() as connection:
            key = hold_attempt(connection, claim.job_id, claim.attempt)
            change(connection, key, at=to_builtins(at))
            record(connection, key, claim.attempt, "restore", reason, at=at)

    def running(self, claim: Claim, reason: str) -> None:
        with self._database.write() as connection:
            hold_attempt(connection, claim.job_id, claim.attempt)
            row = job_row(connection, claim.job_id)
            if row.state == State.STARTING:
                move(connection, row, State.RUNNING, reason)

    def report(self, claim: Claim, progress: Progress, eta_seconds: float | None) -> None:
        with self._database.write() as connection:
            key = hold_attempt(connection, claim.job_id, claim.attempt)
            change(
                connection,
                key,
                at=to_builtins(progress.at),
                progress=progress.done,
                total_iterations=progress.total_iterations,
                eta_seconds=eta_seconds,
                # A script that asked in an earlier attempt will ask again.
                **({"pausable": True} if progress.suspendable else {}),
            )
            count_run_time(connection, key, goes_on=True)
            if claim.config.get("script"):  # Its result follows its events, not its checkpoints.
                refresh_result(connection, key)

    def end(self, job_id: str, attempt: int, ending: Ending) -> Ending:
        """Gives what became of the job: one that was asked to pause does not queue again."""
        with self._database.write() as connection:
            key = hold_attempt(connection, job_id, attempt)
            row = job_row(connection, job_id)
            not_before = clock.now() + int(ending.delay_seconds * 1000)
            values: dict[str, Any] = {**ending.values, "not_before": not_before}
            if failure := ending.failure:
                values["error"] = failure.model_dump(mode="json")
                record(
                    connection,
                    key,
                    attempt,
                    "failure",
                    failure.message,
                    at=failure.at,
                    failure=failure,
                )
            if ending.state == State.QUEUED and row.stop_reason and row.config.get("script"):
                ending = Ending(State.SUCCEEDED, row.stop_reason)  # It stops by suspending.
            elif ending.state == State.QUEUED and row.pausing:
                ending = replace(ending, state=State.PAUSED, reason="paused by request")
            if ending.loss:
                ending = replace(ending, reason=f"{ending.reason}; {ending.loss}")
            move(connection, row, ending.state, ending.reason, **values)
        return ending

    def scale_changes(self, job_id: str) -> list[ScaleChange]:
        """In the order that they were asked for. Those that no rank has taken have no `at`."""
        with self._database.read() as connection:
            rows = connection.execute(
                select(scale_changes)
                .where(scale_changes.c.job == job_key(connection, job_id))
                .order_by(scale_changes.c.number)
            )
            return [ScaleChange(row.number, row.scale, at_of(row)) for row in rows]

    def scale_taken(self, claim: Claim, taken: ScaleChange) -> None:
        """Record where a change took hold. Earlier ones that it overtook never will."""
        with self._database.write() as connection:
            key = hold_attempt(connection, claim.job_id, claim.attempt)
            waiting = (scale_changes.c.job == key) & scale_changes.c.at.is_(None)
            statement = update(scale_changes).where(waiting, scale_changes.c.number <= taken.number)
            if connection.execute(statement, {"at": to_builtins(taken.at)}).rowcount:
                reason = f"learning_rate_scale is now {taken.scale:g}"
                record(connection, key, claim.attempt, "change", reason, at=taken.at)
