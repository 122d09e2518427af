"""Finding a job's row, and holding it against other writers."""

from collections.abc import Container
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from trainshed_core.schemas.jobs import ACTIVE, State
from trainshed_service.errors import NotFound, Superseded
from trainshed_service.store.tables.jobs import jobs

JobRow = Row[*tuple[Any, ...]]

_BY_ID = jobs.c.id == bindparam("id")
_KEY = select(jobs.c.key).where(_BY_ID)
_ROW = select(jobs).where(_BY_ID)
_HELD_ROW = _ROW.with_for_update()
_OWNER = select(jobs.c.key, jobs.c.attempt, jobs.c.state).where(_BY_ID).with_for_update()


def _missing(job_id: str) -> NotFound:
    return NotFound(f"there is no job {job_id!r}")


def job_key(connection: Connection, job_id: str) -> int:
    key: int | None = connection.scalar(_KEY, {"id": job_id}) if job_id.isalnum() else None
    if key is None:
        raise _missing(job_id)
    return key


def job_row(connection: Connection, job_id: str, *, hold: bool = False) -> JobRow:
    """The job's row; with `hold`, locked until the transaction ends."""
    query = _HELD_ROW if hold else _ROW
    row = connection.execute(query, {"id": job_id}).first() if job_id.isalnum() else None
    if row is None:
        raise _missing(job_id)
    return row


def hold_attempt(
    connection: Connection, job_id: str, attempt: int, states: Container[State] = ACTIVE
) -> int:
    """Lock the job's row and give its key. Everything that an attempt writes starts here."""
    row = connection.execute(_OWNER, {"id": job_id}).first()
    if row is None or row.attempt != attempt or row.state not in states:
        raise Superseded(f"attempt {attempt} no longer owns job {job_id}")
    return int(row.key)
