"""The one place where a job's state changes."""

from typing import Any

from msgspec import convert
from sqlalchemy import Connection, update

from trainshed_core.at import At
from trainshed_core.schemas.jobs import ACTIVE, ENDED, State
from trainshed_service.errors import Conflict
from trainshed_service.store import clock
from trainshed_service.store.leftovers import note_ended_job
from trainshed_service.store.ownership import JobRow
from trainshed_service.store.results import refresh_result
from trainshed_service.store.run_time import count_run_time
from trainshed_service.store.tables.jobs import jobs
from trainshed_service.store.timeline import record
from trainshed_service.store.usage import charge
from trainshed_service.store.webhooks import announce_job

_COMES_FROM: dict[State, frozenset[State]] = {
    State.QUEUED: ACTIVE | {State.PAUSED, State.FAILED},
    State.STARTING: frozenset({State.QUEUED}),
    State.RUNNING: frozenset({State.STARTING}),
    State.PAUSED: ACTIVE | {State.QUEUED},
    State.SUCCEEDED: ACTIVE,
    State.FAILED: ACTIVE | {State.QUEUED},
    State.CANCELLED: ACTIVE | {State.QUEUED, State.PAUSED},
}


def move(
    connection: Connection,
    row: JobRow,
    state: State,
    reason: str,
    by: str | None = None,
    **values: Any,
) -> None:
    """Put the job, whose row the caller holds, in `state`, and set further `values` with it."""
    if row.state not in _COMES_FROM[state]:
        raise Conflict(f"job {row.id} is {row.state}, so it cannot become {state}")
    if state not in ACTIVE:
        values |= {"devices": 0, "pausing": False, "eta_seconds": None}
    values["ended_at"] = clock.now() if state in ENDED else None
    if row.state in ACTIVE or state in ACTIVE:  # First, while the row has the devices that it held.
        count_run_time(connection, row.key, goes_on=state in ACTIVE)
        if state not in ACTIVE:
            charge(connection, [row.key])
    change(connection, row.key, state=state, reason=reason, **values)
    if state in ENDED or state == State.PAUSED:
        refresh_result(connection, row.key)
    if state == State.CANCELLED and row.started_at is not None:
        note_ended_job(connection, row.id)  # A crash may have cut off its last checkpoint.
    attempt = values.get("attempt", row.attempt)
    record(connection, row.key, attempt, "state", reason, state=state, at=at_of(row), by=by)
    if state in ENDED and row.notify:
        announce_job(connection, row.id)


def set_priority(connection: Connection, row: JobRow, priority: int, by: str) -> None:
    change(connection, row.key, priority=priority)
    reason = f"priority changed from {row.priority} to {priority}"
    record(connection, row.key, row.attempt, "change", reason, by=by)


def change(connection: Connection, key: int, **values: Any) -> None:
    connection.execute(update(jobs).where(jobs.c.key == key), values)


def at_of(row: JobRow) -> At | None:
    return None if row.at is None else convert(row.at, At)
