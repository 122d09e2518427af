"""Finding a job's events by their numbers, through the chunks that may hold them."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    and_,
    bindparam,
    func,
    or_,
    select,
    tuple_,
    union_all,
)

from trainshed_service.store.bulk import Query, fetch_tuples
from trainshed_service.store.tables.events import CHUNK_COLUMNS, chunks, events, tracks

COLUMNS = (
    "number",
    "name",
    "value",
    "weight",
    "attempt",
    "time",
    "epoch",
    "iteration",
    "rank",
    "thread",
    "frame",
    "operation",
)
"""The fields of the rows that `Selection.read` returns."""

_TRACK_FILTERS = ("name", "operation", "rank", "attempt")


@dataclass(frozen=True)
class Selection:
    """The events of a job that pass some filters."""

    connection: Connection
    key: int
    filters: dict[str, Any]
    """Any of `name`, `operation`, `rank`, `epoch` and `attempt`, which shows superseded events too.

    With `held` and `floor`, events numbered below `held` pass only from the iteration `floor` on.
    """

    def read(self, start: int, stop: int, limit: int) -> list[tuple[Any, ...]]:
        """The first `limit` events that are numbered from `start` up to `stop`, in order."""
        statements = _statements(frozenset(self.filters))
        rows: list[tuple[Any, ...]] = []
        # The database sorts all that it finds, so it gets a window of numbers at a time. That
        # grows while the events are sparse, and leaps over stretches where no chunk has any.
        window = limit
        while start < stop and len(rows) < limit:
            if stop - start > window:
                following = self.connection.scalar(statements.following, self._values(start, stop))
                if following is None:
                    break
                start = max(start, following)
            end = min(start + window, stop)
            values = {**self._values(start, end), "limit": limit - len(rows)}
            rows += fetch_tuples(self.connection, statements.rows, values)
            start, window = end, window * 4
        return rows

    def extent(self, start: int, stop: int) -> tuple[Any, ...]:
        """How many events are numbered from `start` up to `stop`, and their range of iterations."""
        statement = _statements(frozenset(self.filters)).extent
        return tuple(self.connection.execute(statement, self._values(start, stop)).one())

    def _values(self, start: int, stop: int) -> dict[str, Any]:
        return {**self.filters, "job": self.key, "start": start, "stop": stop}


@dataclass(frozen=True)
class _Statements:
    following: Query
    rows: Query
    extent: Query


@cache
def _statements(filters: frozenset[str]) -> _Statements:
    closed = _chunks(chunks, filters).join_from(tracks, chunks)
    pending = _chunks(tracks, filters).where(tracks.c.pending > 0)
    chunk = union_all(closed, pending).subquery("chunk")
    place = tuple_(events.c.iteration, events.c.number)
    found = chunk.join(
        events,
        and_(
            events.c.track == chunk.c.id,
            place >= tuple_(chunk.c.min_iteration, chunk.c.first_number),
            place <= tuple_(chunk.c.max_iteration, chunk.c.last_number),
            events.c.number.between(chunk.c.first_number, chunk.c.last_number),
            events.c.number >= bindparam("start"),
            events.c.number < bindparam("stop"),
            *_passes(filters, chunk.c.cut, *[events.c[c] for c in _EVENT_BOUNDS]),
        ),
    )
    columns = [chunk.c[name] if name in _TRACK_FILTERS else events.c[name] for name in COLUMNS]
    iteration = events.c.iteration
    return _Statements(
        following=select(func.min(chunk.c.first_number)),
        rows=select(*columns).select_from(found).order_by("number").limit(bindparam("limit")),
        extent=select(func.count(), func.min(iteration), func.max(iteration)).select_from(found),
    )


_EVENT_BOUNDS = ("number", "number", "iteration", "iteration", "epoch", "epoch")


def _chunks(source: FromClause, filters: frozenset[str]) -> Query:
    bounds = [source.c[column] for column in CHUNK_COLUMNS]
    return select(*tracks.c[("id", "cut", *_TRACK_FILTERS)], *bounds).where(
        tracks.c.job == bindparam("job"),
        *(tracks.c[name] == bindparam(name) for name in _TRACK_FILTERS if name in filters),
        source.c.last_number >= bindparam("start"),
        source.c.first_number < bindparam("stop"),
        *_passes(filters, tracks.c.cut, *bounds),
    )


def _passes(
    filters: frozenset[str], cut: ColumnElement[int], *bounds: ColumnElement[int]
) -> list[ColumnElement[bool]]:
    """Whether an event within these bounds, in the order of `CHUNK_COLUMNS`, could pass."""
    first_number, last_number, _, max_iteration, min_epoch, max_epoch = bounds
    conditions = []
    if "attempt" not in filters:
        conditions.append(first_number < cut)
    if "epoch" in filters:
        conditions.append(bindparam("epoch", type_=min_epoch.type).between(min_epoch, max_epoch))
    if "held" in filters:
        conditions.append(
            or_(last_number >= bindparam("held"), max_iteration >= bindparam("floor"))
        )
    return conditions
