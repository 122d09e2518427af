"""Storing a rank's events, each once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, Row, bindparam, func, insert, select, update

from trainshed_core.events import EVENT_ROW, MAX_SERIES, EventBatch
from trainshed_service.errors import TooLarge
from trainshed_service.store import buckets
from trainshed_service.store.buckets import POINT, Records
from trainshed_service.store.bulk import insert_columns, upsert
from trainshed_service.store.rollups import Curves
from trainshed_service.store.tables.events import (
    CHUNK_COLUMNS,
    NEVER,
    chunks,
    deliveries,
    event_counts,
    events,
    tracks,
)
from trainshed_service.store.values import storable

PENDING_EVENTS = 256
"""A track's events are rolled up once it has this many pending, or up to twice as many."""

SeriesKey = tuple[str, str]
"""A name and an operation."""

_COUNTS = select(event_counts.c.events, event_counts.c.rewinds).where(
    event_counts.c.job == bindparam("job")
)
_DELIVERY = (
    select(deliveries)
    .where(
        *(deliveries.c[column] == bindparam(column) for column in ("job", "attempt", "rank")),
        deliveries.c.first <= bindparam("position"),
    )
    .order_by(deliveries.c.first.desc())
    .limit(1)
)
_STATE = ("events", "first_iteration", "last_iteration", "pending", *CHUNK_COLUMNS)
_TRACKS = select(tracks.c.name, tracks.c.operation, *tracks.c[("id", *_STATE)]).where(
    *(tracks.c[column] == bindparam(column) for column in ("job", "attempt", "rank")),
    tracks.c.name.in_(bindparam("names", expanding=True)),
)
_SERIES_COUNT = select(func.count()).select_from(
    select(tracks.c.name, tracks.c.operation)
    .where(tracks.c.job == bindparam("job"))
    .distinct()
    .subquery()
)
UPDATE_TRACK = update(tracks).where(tracks.c.id == bindparam("track"))


def read_counts(connection: Connection, key: int) -> tuple[int, int]:
    """How many events a job has stored, superseded ones too, and how many rewinds it has had."""
    row = connection.execute(_COUNTS, {"job": key}).first()
    return (row.events, row.rewinds) if row else (0, 0)


def find_delivery(connection: Connection, sender: dict[str, int], position: int) -> Row[Any] | None:
    """The last delivery from a `job`, `attempt` and `rank` that begins at or before `position`."""
    return connection.execute(_DELIVERY, {**sender, "position": position}).first()


@dataclass
class _Fresh:
    """Events that are not stored yet, in order, as `EVENT_ROW`s that index these lists."""

    rows: Records
    series: list[SeriesKey]
    frames: list[str | None]
    first_number: int


def append(
    connection: Connection, key: int, attempt: int, rank: int, batches: Sequence[EventBatch]
) -> None:
    """The caller holds the job's lock."""
    sender = {"job": key, "attempt": attempt, "rank": rank}
    fresh = _accept(connection, sender, batches)
    if fresh is None:
        return
    order = np.argsort(fresh.rows["series"], kind="stable")
    rows, numbers = fresh.rows.take(order), order + fresh.first_number
    starts = buckets.run_starts(rows["series"])
    series = [fresh.series[index] for index in rows["series"][starts].tolist()]
    states = _find_tracks(connection, sender, series)

    changes, ids = [], np.empty(len(rows), np.int64)
    for name, start, bounds in zip(series, starts, _bounds(rows, numbers, starts), strict=True):
        state, part = states[name], slice(start, start + bounds["pending"])
        ids[part] = state["track"]
        # The limit differs between tracks so that a job's many series are not all due at once.
        if state["pending"] + bounds["pending"] < PENDING_EVENTS + state["track"] % PENDING_EVENTS:
            _extend_pending(state, bounds)
        else:
            curves = Curves.load(connection, key, *name)
            _roll_up(curves, state, rows[part], numbers[part], rank)
        _extend_totals(state, bounds)
        changes.append(state)
    connection.execute(UPDATE_TRACK, changes)

    columns: dict[str, NDArray[Any]] = {"track": ids, "number": numbers}
    for field in ("iteration", "epoch", "thread", "time", "value", "weight"):
        columns[field] = rows[field]
    if any(fresh.frames):  # rows of numbers alone go in much faster
        columns["frame"] = np.array(fresh.frames, object)[rows["frame"]]
    insert_columns(connection, events, columns)


def _accept(
    connection: Connection, sender: dict[str, int], batches: Sequence[EventBatch]
) -> _Fresh | None:
    """Leave out the events that came before, and give the others their numbers."""
    stored, rewinds = read_counts(connection, sender["job"])
    last = find_delivery(connection, sender, NEVER)
    runs = [last._asdict() if last else {**sender, "first": 0, "length": 0, "number": stored}]
    number = stored
    parts: list[Records] = []
    series: dict[SeriesKey, int] = {}
    frames: list[str | None] = []
    for batch in batches:
        run = runs[-1]
        received = run["first"] + run["length"]
        rows = batch.rows[max(received - batch.first, 0) :].copy()
        if not len(rows):
            continue
        if batch.first <= received and run["number"] + run["length"] == number:
            run["length"] += len(rows)
        else:
            first = max(received, batch.first)
            runs.append({**sender, "first": first, "length": len(rows), "number": number})
        number += len(rows)
        keys = ((storable(name), str(operation)) for name, operation in batch.series)
        rows["series"] = np.take([series.setdefault(k, len(series)) for k in keys], rows["series"])
        rows["frame"] += len(frames)
        frames += [msgspec.json.encode(frame).decode() if frame else None for frame in batch.frames]
        parts.append(rows)
    if not parts:
        return None
    unchanged = last._asdict() if last else None
    upsert(connection, deliveries, [run for run in runs if run != unchanged])
    upsert(connection, event_counts, [{"job": sender["job"], "events": number, "rewinds": rewinds}])
    return _Fresh(buckets.join(parts, EVENT_ROW), list(series), frames, stored)


def _find_tracks(
    connection: Connection, sender: dict[str, int], series: list[SeriesKey]
) -> dict[SeriesKey, dict[str, int]]:
    """The id, as `track`, and the changing columns of each series' track. Adds missing tracks."""
    _check_series_count(len(series))
    found = connection.execute(_TRACKS, {**sender, "names": list({name for name, _ in series})})
    states = {row[:2]: dict(zip(("track", *_STATE), row[2:], strict=True)) for row in found}
    missing = [name for name in series if name not in states]
    if not missing:
        return states
    blank = {**sender, "cut": NEVER, **dict.fromkeys(_STATE, 0)}
    for name, operation in missing:
        Curves.load(connection, sender["job"], name, operation).add_rank(sender["rank"])
    connection.execute(insert(tracks), [{**blank, "name": n, "operation": o} for n, o in missing])
    _check_series_count(connection.execute(_SERIES_COUNT, sender).scalar_one())
    return _find_tracks(connection, sender, series)


def _check_series_count(count: int) -> None:
    if count > MAX_SERIES:
        raise TooLarge(
            f"The job logs more than {MAX_SERIES:,} series. Keep changing numbers, such as the "
            "iteration, out of the names that you give to run.log."
        )


def _bounds(
    rows: Records, numbers: buckets.Indices, starts: buckets.Indices
) -> list[dict[str, int]]:
    """The size, as `pending`, and the `CHUNK_COLUMNS` of each run of rows."""
    columns = [np.diff(starts, append=len(rows)).tolist()]
    for values in (numbers, rows["iteration"], rows["epoch"]):
        columns += [
            extreme.reduceat(values, starts).tolist() for extreme in (np.minimum, np.maximum)
        ]
    names = ("pending", *CHUNK_COLUMNS)
    return [dict(zip(names, run, strict=True)) for run in zip(*columns, strict=True)]


def _extend_pending(state: dict[str, int], bounds: dict[str, int]) -> None:
    for column, extreme in zip(CHUNK_COLUMNS, (min, max) * 3, strict=True):
        state[column] = (
            extreme(state[column], bounds[column]) if state["pending"] else bounds[column]
        )
    state["pending"] += bounds["pending"]


def _extend_totals(state: dict[str, int], bounds: dict[str, int]) -> None:
    first, last = bounds["min_iteration"], bounds["max_iteration"]
    if state["events"]:
        first, last = min(first, state["first_iteration"]), max(last, state["last_iteration"])
    state.update(first_iteration=first, last_iteration=last)
    state["events"] += bounds["pending"]


def _roll_up(
    curves: Curves, state: dict[str, int], rows: Records, numbers: buckets.Indices, rank: int
) -> None:
    """Put new rows, and all that the series has pending, into chunks and rollups.

    All ranks go together because the job's curve is worked out from all their events.
    """
    points = np.empty(len(rows), POINT)
    points["rank"] = rank
    for field in ("iteration", "time", "value", "weight"):
        points[field] = rows[field]
    span = int(rows["iteration"].min()), int(rows["iteration"].max()) + 1
    curves.refresh([*curves.pending, (rank, span)], points)

    waiting = [track for track in curves.tracks if track.pending]
    closed = [(track.id, *(getattr(track, c) for c in CHUNK_COLUMNS)) for track in waiting]
    for bounds in _bounds(rows, numbers, np.arange(0, len(rows), 2 * PENDING_EVENTS)):
        closed.append((state["track"], *(bounds[column] for column in CHUNK_COLUMNS)))
    columns = dict(zip(("track", *CHUNK_COLUMNS), np.array(closed).T, strict=True))
    insert_columns(curves.connection, chunks, columns)
    if waiting:
        curves.connection.execute(UPDATE_TRACK, [{"track": t.id, "pending": 0} for t in waiting])
    state.update(pending=0, last_number=int(numbers[-1]))
