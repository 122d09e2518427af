"""Storing a rank's events, each once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, bindparam, func, insert, select

from trainshed_core.events import EVENT_ROW, EventBatch
from trainshed_core.limits import MAX_SERIES
from trainshed_service.errors import TooLarge
from trainshed_service.store.bulk import insert_columns, upsert
from trainshed_service.store.events import buckets, state
from trainshed_service.store.events.buckets import POINT, Indices, Records
from trainshed_service.store.events.rollups import Curves
from trainshed_service.store.events.state import Bounds, Delivery, Sender, Track
from trainshed_service.store.tables.events import (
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

_SENDERS_TRACKS = state.TRACKS.where(
    tracks.c.attempt == bindparam("attempt"),
    tracks.c.rank == bindparam("rank"),
    tracks.c.name.in_(bindparam("names", expanding=True)),
)
_SERIES_COUNT = select(func.count()).select_from(
    select(tracks.c.name, tracks.c.operation)
    .where(tracks.c.job == bindparam("job"))
    .distinct()
    .subquery()
)
_EMPTY_TRACK = dict.fromkeys(
    ("events", "first_iteration", "last_iteration", "pending", *Bounds._fields), 0
) | {"cut": NEVER}


@dataclass
class _NewEvents:
    """Events that are not stored yet, in order, as `EVENT_ROW`s that index these lists."""

    rows: Records
    series: list[SeriesKey]
    frames: list[str | None]
    first_number: int


def append(connection: Connection, sender: Sender, batches: Sequence[EventBatch]) -> None:
    """Store the new events of `batches`, and update their tracks. The caller holds the job."""
    new = _number_new_events(connection, sender, batches)
    if new is None:
        return
    order = np.argsort(new.rows["series"], kind="stable")
    rows, numbers = new.rows.take(order), order + new.first_number
    starts = buckets.run_starts(rows["series"])
    series = [new.series[index] for index in rows["series"][starts].tolist()]
    touched = _find_or_add_tracks(connection, sender, series)

    ids = np.empty(len(rows), np.int64)
    runs = pairwise([*starts.tolist(), len(rows)])
    all_bounds = _bounds(rows, numbers, starts)
    for track, (start, stop), bounds in zip(touched, runs, all_bounds, strict=True):
        ids[start:stop] = track.id
        # The limit differs between tracks so that a job's many series are not all due at once.
        if track.pending + stop - start < PENDING_EVENTS + track.id % PENDING_EVENTS:
            track.add_pending(stop - start, bounds)
        else:
            curves = Curves.load(connection, sender["job"], track.name, track.operation)
            _roll_up(curves, track, rows[start:stop], numbers[start:stop])
            track.pending, track.bounds = 0, bounds
        track.add_to_totals(stop - start, bounds)
    state.save_tracks(connection, touched)

    columns: dict[str, NDArray[Any]] = {"track": ids, "number": numbers}
    for field in ("iteration", "epoch", "thread", "time", "value", "weight"):
        columns[field] = rows[field]
    if any(new.frames):  # rows of numbers alone go in much faster
        columns["frame"] = np.array(new.frames, object)[rows["frame"]]
    insert_columns(connection, events, columns)


def _number_new_events(
    connection: Connection, sender: Sender, batches: Sequence[EventBatch]
) -> _NewEvents | None:
    """Leave out the events that were delivered before, number the others and record that."""
    stored, rewinds = state.read_counts(connection, sender["job"])
    last = state.find_delivery(connection, sender, NEVER) or Delivery(0, 0, stored)
    changed: dict[int, Delivery] = {}
    number = stored
    parts: list[Records] = []
    series: dict[SeriesKey, int] = {}
    frames: list[str | None] = []
    for batch in batches:
        received = last.first + last.length
        rows = batch.rows[max(received - batch.first, 0) :].copy()
        if not len(rows):
            continue
        if batch.first > received or last.number + last.length != number:
            last = Delivery(max(received, batch.first), 0, number)
        last.length += len(rows)
        changed[last.first] = last
        number += len(rows)
        keys = ((storable(name), str(operation)) for name, operation in batch.series)
        rows["series"] = np.take([series.setdefault(k, len(series)) for k in keys], rows["series"])
        rows["frame"] += len(frames)
        frames += [msgspec.json.encode(frame).decode() if frame else None for frame in batch.frames]
        parts.append(rows)
    if not parts:
        return None
    runs = [{**sender, **msgspec.structs.asdict(run)} for run in changed.values()]
    upsert(connection, deliveries, runs)
    upsert(connection, event_counts, [{"job": sender["job"], "events": number, "rewinds": rewinds}])
    return _NewEvents(buckets.join(parts, EVENT_ROW), list(series), frames, stored)


def _find_or_add_tracks(
    connection: Connection, sender: Sender, series: list[SeriesKey]
) -> list[Track]:
    """The sender's track of each series, in that order."""
    _check_series_count(len(series))
    values = {**sender, "names": list({name for name, _ in series})}
    stored = state.load_tracks(connection, _SENDERS_TRACKS, values)
    found = {(track.name, track.operation): track for track in stored}
    missing = [key for key in series if key not in found]
    if not missing:
        return [found[key] for key in series]
    for name, operation in missing:
        Curves.load(connection, sender["job"], name, operation).add_rank(sender["rank"])
    rows = [{**sender, **_EMPTY_TRACK, "name": n, "operation": o} for n, o in missing]
    connection.execute(insert(tracks), rows)
    _check_series_count(connection.execute(_SERIES_COUNT, sender).scalar_one())
    return _find_or_add_tracks(connection, sender, series)


def _check_series_count(count: int) -> None:
    if count > MAX_SERIES:
        raise TooLarge(
            f"The job logs more than {MAX_SERIES:,} series. Keep changing numbers, such as the "
            "iteration, out of the names that you give to run.log."
        )


def _bounds(rows: Records, numbers: Indices, starts: Indices) -> list[Bounds]:
    """The bounds of each run of rows, where runs begin at `starts`."""
    columns = [
        extreme.reduceat(values, starts).tolist()
        for values in (numbers, rows["iteration"], rows["epoch"])
        for extreme in (np.minimum, np.maximum)
    ]
    return list(map(Bounds, *columns))


def _roll_up(curves: Curves, track: Track, rows: Records, numbers: Indices) -> None:
    """Put a track's new rows, and all that its series has pending, into chunks and rollups.

    All ranks go together because the job's curve is worked out from all their events.
    """
    points = np.empty(len(rows), POINT)
    points["rank"] = track.rank
    for field in ("iteration", "time", "value", "weight"):
        points[field] = rows[field]
    span = int(rows["iteration"].min()), int(rows["iteration"].max()) + 1
    curves.refresh([*curves.pending, (track.rank, span)], points)

    waiting = [other for other in curves.tracks if other.pending]
    closed = [(other.id, *other.bounds) for other in waiting]
    starts = np.arange(0, len(rows), 2 * PENDING_EVENTS)
    closed += [(track.id, *bounds) for bounds in _bounds(rows, numbers, starts)]
    columns = dict(zip(("track", *Bounds._fields), np.array(closed).T, strict=True))
    insert_columns(curves.connection, chunks, columns)
    for other in waiting:
        other.pending = 0
    state.save_tracks(curves.connection, waiting)
