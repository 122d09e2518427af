"""What the ranks print: stored once, paged by cursor, and capped for each job."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, bindparam, delete, insert, select

from trainshed_core.events import LogBatch
from trainshed_service.store.bulk import Query, upsert
from trainshed_service.store.database import Database
from trainshed_service.store.events.planner import IndexedDatabase
from trainshed_service.store.ownership import hold_attempt, job_key
from trainshed_service.store.tables.events import log_counts, logs
from trainshed_service.store.values import (
    bad_cursor,
    read_cursor,
    storable,
    storable_filters,
    timestamps,
    write_cursor,
)

MAX_LOG_BYTES = 256 * 2**20
"""The output that a job keeps. Past it, the oldest lines go."""
LINE_BYTES = 64
"""What a line counts for besides its text, so that empty lines are capped too."""
MAX_PAGE_BYTES = 8 * 2**20
"""A page ends early once its lines hold about this much."""

_ROW_LINES = 200

_OF_JOB = logs.c.job == bindparam("job")
_RECEIVED = select(log_counts.c.received).where(
    *(log_counts.c[column] == bindparam(column) for column in ("job", "attempt", "rank"))
)
_NEWEST = (
    select(logs.c.last_number + 1, logs.c.volume)
    .where(_OF_JOB)
    .order_by(logs.c.last_number.desc())
    .limit(1)
)
_OLDEST = select(logs.c.first_number).where(_OF_JOB).order_by(logs.c.last_number).limit(1)
_OLDEST_TO_KEEP = (
    select(logs.c.last_number)
    .where(_OF_JOB, logs.c.volume > bindparam("excess"))
    .order_by(logs.c.last_number)
    .limit(1)
)
_DROP = delete(logs).where(_OF_JOB, logs.c.last_number < bindparam("keep"))


class Line(msgspec.Struct, gc=False):
    time: str
    attempt: int
    rank: int
    text: str


class Page(msgspec.Struct):
    """What `schemas.logs.LogPage` describes, with no Pydantic object for each line."""

    lines: list[Line]
    cursor: str
    more: bool
    dropped: int


class LogStore:
    def __init__(self, database: Database) -> None:
        self._database = IndexedDatabase(database)

    def append(self, job_id: str, attempt: int, rank: int, batches: Sequence[LogBatch]) -> None:
        """Store the lines of `batches` that are new. Raises `Superseded` for a lost attempt."""
        with self._database.write() as connection:
            key = hold_attempt(connection, job_id, attempt)
            sender = {"job": key, "attempt": attempt, "rank": rank}
            received = connection.scalar(_RECEIVED, sender) or 0
            number, volume = _totals(connection, key)
            rows = []
            for batch in batches:
                for start in range(max(received - batch.first, 0), len(batch.lines), _ROW_LINES):
                    lines = [storable(line) for line in batch.lines[start : start + _ROW_LINES]]
                    packed = msgspec.json.encode(lines)
                    volume += len(packed) + LINE_BYTES * len(lines)
                    numbers = {"first_number": number, "last_number": number + len(lines) - 1}
                    content = {"time": batch.time, "volume": volume, "lines": packed.decode()}
                    rows.append({**sender, **numbers, **content})
                    number += len(lines)
                received = max(received, batch.first + len(batch.lines))
            if not rows:
                return
            connection.execute(insert(logs), rows)
            upsert(connection, log_counts, [{**sender, "received": received}])
            if (excess := volume - MAX_LOG_BYTES) > 0:
                keep = connection.scalar(_OLDEST_TO_KEEP, {"job": key, "excess": excess})
                connection.execute(_DROP, {"job": key, "keep": keep})

    def version(self, job_id: str) -> str:
        """A value that changes whenever the job's logs do."""
        with self._database.read() as connection:
            key = job_key(connection, job_id)
            return write_cursor("v", key, _totals(connection, key))

    def page(
        self,
        job_id: str,
        rank: int | None = None,
        attempt: int | None = None,
        after: str | None = None,
        limit: int = 1000,
        tail: int | None = None,
    ) -> Page:
        """The lines that follow the cursor `after`. Without one, `tail` starts that far back."""
        filters = storable_filters(rank=rank, attempt=attempt)
        with self._database.read() as connection:
            key = job_key(connection, job_id)
            stored, _ = _totals(connection, key)
            position = 0
            if after:
                [position] = read_cursor(after, "l", key, 1)
                if not 0 <= position <= stored:
                    raise bad_cursor()
            elif tail is not None:
                position = _tail_start(connection, key, filters, stored, tail)
            lines: list[Line] = []
            size, following = 0, stored
            for number, line in _lines(connection, key, filters, position):
                if len(lines) == limit or size > MAX_PAGE_BYTES:
                    following = number
                    break
                lines.append(line)
                size += len(line.text)
            dropped = connection.scalar(_OLDEST, {"job": key}) or 0
        return Page(lines, write_cursor("l", key, [following]), following < stored, dropped)


def _totals(connection: Connection, key: int) -> tuple[int, int]:
    """How many lines the job has written, and their volume."""
    newest = connection.execute(_NEWEST, {"job": key}).first()
    return (newest[0], newest[1]) if newest else (0, 0)


def _lines(
    connection: Connection, key: int, filters: dict[str, Any], position: int
) -> Iterator[tuple[int, Line]]:
    """The lines from the number `position` on, each with its number."""
    for row in _walk(connection, key, filters, position - 1, backwards=False):
        [time], attempt, rank = timestamps([row.time]), row.attempt, row.rank
        first = max(position, row.first_number)
        texts = msgspec.json.decode(row.lines)[first - row.first_number :]
        yield from enumerate([Line(time, attempt, rank, text) for text in texts], first)


def _tail_start(
    connection: Connection, key: int, filters: dict[str, Any], stored: int, tail: int
) -> int:
    """The number of the first of the last `tail` lines."""
    for row in _walk(connection, key, filters, stored, backwards=True):
        tail -= row.last_number + 1 - row.first_number
        if tail <= 0:
            return int(row.first_number - tail)
    return 0


def _walk(
    connection: Connection, key: int, filters: dict[str, Any], edge: int, backwards: bool
) -> Iterator[Row[Any]]:
    """The rows that end beyond the number `edge`, fetched a few at a time as they are wanted."""
    statement = _walk_statement(frozenset(filters), backwards)
    limit = 8
    while True:
        values = {**filters, "job": key, "edge": edge, "limit": limit}
        rows = connection.execute(statement, values).all()
        yield from rows
        if len(rows) < limit:
            return
        edge, limit = rows[-1].last_number, min(limit * 2, 256)


@cache
def _walk_statement(filters: frozenset[str], backwards: bool) -> Query:
    end = logs.c.last_number
    return (
        (select(logs.c.first_number, end) if backwards else select(logs))
        .where(_OF_JOB, *(logs.c[name] == bindparam(name) for name in sorted(filters)))
        .where(end < bindparam("edge") if backwards else end > bindparam("edge"))
        .order_by(end.desc() if backwards else end)
        .limit(bindparam("limit"))
    )
