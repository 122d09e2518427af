"""What happened to each job, and why."""

import math

from msgspec import to_builtins
from sqlalchemy import Connection, func, insert, select

from trainshed_core.at import At
from trainshed_core.schemas.jobs import (
    ACTIVE,
    Failure,
    State,
    Timeline,
    TimelineEntry,
    TimelineKind,
)
from trainshed_core.schemas.users import SERVICE_USER
from trainshed_service.errors import Invalid
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.ownership import job_key
from trainshed_service.store.tables.jobs import timeline


def record(
    connection: Connection,
    key: int,
    attempt: int,
    kind: TimelineKind,
    reason: str,
    *,
    at: At | None = None,
    state: State | None = None,
    failure: Failure | None = None,
    by: str | None = None,
) -> None:
    """Add an entry. The caller holds the job's row, which keeps the numbers in order."""
    last = select(func.coalesce(func.max(timeline.c.number), 0)).where(timeline.c.job == key)
    connection.execute(
        insert(timeline),
        {
            "job": key,
            "number": connection.execute(last).scalar_one() + 1,
            "time": clock.now(),
            "kind": kind,
            "attempt": attempt,
            "state": state,
            "at": to_builtins(at),
            "reason": reason,
            "user_name": by,
            "rank": failure and failure.rank,
            "traceback": failure and failure.traceback,
        },
    )


def run_spans(connection: Connection, key: int) -> list[tuple[float, float]]:
    """When the job took devices and when it gave them back, in Unix seconds."""
    moves = select(timeline.c.state, timeline.c.time).filter_by(job=key, kind="state")
    spans, start = [], None
    for state, milliseconds in connection.execute(moves.order_by(timeline.c.number)):
        if state == State.STARTING:
            start = milliseconds / 1000
        elif state not in ACTIVE and start is not None:
            spans.append((start, milliseconds / 1000))
            start = None
    return spans if start is None else [*spans, (start, math.inf)]


def by_request(user: str | None) -> str:
    """The end of a reason such as `cancelled by intern`."""
    return "by request" if user in (None, SERVICE_USER) else f"by {user}"


def number_in(cursor: str) -> int:
    """The row number that a cursor of a timeline stands for."""
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise Invalid({"after": "not a cursor of this list; pass the `cursor` of its last page"})
    return int(cursor)


class TimelineStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def page(self, job_id: str, after: str | None = None, limit: int = 1000) -> Timeline:
        last = number_in(after) if after else 0
        with self._database.read() as connection:
            rows = connection.execute(
                select(timeline, timeline.c.user_name.label("by"))
                .where(timeline.c.job == job_key(connection, job_id), timeline.c.number > last)
                .order_by(timeline.c.number)
                .limit(limit + 1)
            ).all()
        page = rows[:limit]
        return Timeline(
            timeline=[
                TimelineEntry.model_validate(row._asdict() | {"time": clock.to_datetime(row.time)})
                for row in page
            ],
            cursor=str(page[-1].number if page else last),
            more=len(rows) > limit,
        )
