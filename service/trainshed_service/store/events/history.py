"""Curves and summaries of a job's visible events."""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from msgspec.structs import astuple
from sqlalchemy import Connection, and_, bindparam, func, or_, select

from trainshed_core.at import Operation
from trainshed_core.schemas.history import Epoch, Epochs, History, Series, SeriesList
from trainshed_service.store.bulk import fetch_tuples
from trainshed_service.store.database import Database
from trainshed_service.store.events import buckets
from trainshed_service.store.events.buckets import BUCKET, Records
from trainshed_service.store.events.planner import IndexedDatabase, index_scans
from trainshed_service.store.events.rollups import WIDTHS, Curves, Span
from trainshed_service.store.ownership import job_key
from trainshed_service.store.tables.events import events, tracks
from trainshed_service.store.values import storable, timestamps

_CACHED_LEVELS = 32
_CACHED_BUCKETS = 16_384  # in one level

_VISIBLE = and_(events.c.track == tracks.c.id, events.c.number < tracks.c.cut)
_MEASURES = events.c.iteration, tracks.c.rank, events.c.value, events.c.weight
_LATEST = (
    select(tracks.c.job, tracks.c.operation, tracks.c.name, *_MEASURES)
    .join_from(tracks, events, and_(_VISIBLE, events.c.iteration == tracks.c.last_iteration))
    .where(tracks.c.job.in_(bindparam("jobs", expanding=True)), tracks.c.events > 0)
)
_EPOCH_ENDS = (
    select(
        *tracks.c["id", "operation", "name", "rank", "cut"],
        events.c.epoch,
        func.max(events.c.iteration).label("iteration"),
    )
    .join_from(tracks, events, _VISIBLE)
    .where(
        tracks.c.job == bindparam("job"),
        or_(tracks.c.operation != Operation.TRAINING.value, tracks.c.name == "epoch_loss"),
    )
    .group_by(tracks.c.id, events.c.epoch)
    .subquery()
)
_EPOCHS = select(
    *_EPOCH_ENDS.c["epoch", "operation", "name", "iteration", "rank"], *events.c["value", "weight"]
).join_from(
    _EPOCH_ENDS,
    events,
    and_(
        events.c.track == _EPOCH_ENDS.c.id,
        events.c.iteration == _EPOCH_ENDS.c.iteration,
        events.c.epoch == _EPOCH_ENDS.c.epoch,
        events.c.number < _EPOCH_ENDS.c.cut,
    ),
)
_SERIES = select(
    *tracks.c["name", "operation", "rank", "events", "first_iteration", "last_iteration"]
).where(tracks.c.job == bindparam("job"), tracks.c.events > 0)


class _CachedLevel:
    """The buckets of one level of a curve. Concurrent requests share one read of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parts: Records | None = None

    def get(self, read: Callable[[], Records]) -> Records:
        with self._lock:
            parts = read() if self._parts is None else self._parts
            if len(parts) <= _CACHED_BUCKETS:
                self._parts = parts
            return parts


class HistoryStore:
    def __init__(self, database: Database) -> None:
        self._database = IndexedDatabase(database)
        self._cached = lru_cache(_CACHED_LEVELS)(lambda *_key: _CachedLevel())

    def history(
        self,
        job_id: str,
        name: str = "loss",
        operation: Operation = Operation.TRAINING,
        points: int = 1000,
        rank: int | None = None,
        start: int | None = None,
        end: int | None = None,
    ) -> History:
        """At most `points` points of a curve, from iteration `start` to `end` inclusive.

        A series that has not been logged, or not yet, has no points.
        """
        name = storable(name)
        with self._database.read() as connection:
            curves = Curves.load(connection, job_key(connection, job_id), name, str(operation))
            width, curve = 1, np.empty(0, BUCKET)
            if span := _clamp(curves, rank, start, end):
                width, curve = self._draw(job_id, curves, rank, span, points)
        blank = curve["nonfinite"] == curve["count"]
        numbers: dict[str, Any] = {
            field: np.where(blank, np.array(None), curve[field]).tolist()
            for field in ("mean", "min", "max")
        }
        return History.model_construct(
            name=name,
            operation=Operation(operation),
            rank=rank,
            bucket=width,
            iteration=curve["iteration"].tolist(),
            time=timestamps(curve["time"]),
            nonfinite=curve["nonfinite"].tolist(),
            **numbers,
        )

    def epochs(self, job_id: str) -> Epochs:
        with self._database.read() as connection:
            rows = fetch_tuples(connection, _EPOCHS, {"job": job_key(connection, job_id)})
        epochs: dict[int, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
        for (epoch, operation, name), value in _newest(rows):
            epochs[epoch][operation]["loss" if operation == Operation.TRAINING else name] = value
        return Epochs(epochs=[Epoch(epoch=epoch, **values) for epoch, values in epochs.items()])

    def series(self, job_id: str) -> SeriesList:
        with self._database.read() as connection:
            rows = fetch_tuples(connection, _SERIES, {"job": job_key(connection, job_id)})
        found = []
        for (name, operation), group in groupby(sorted(rows), lambda row: row[:2]):
            _, _, ranks, counts, firsts, lasts = zip(*group, strict=True)
            found.append(
                Series(
                    name=name,
                    operation=operation,
                    ranks=sorted(set(ranks)),
                    events=sum(counts),
                    first_iteration=min(firsts),
                    last_iteration=max(lasts),
                )
            )
        return SeriesList(series=found)

    def _draw(
        self, job_id: str, curves: Curves, rank: int | None, span: Span, points: int
    ) -> tuple[int, Records]:
        """The width of a point, and the points."""
        width, level = _choose_width(span, points)
        # Whatever changes a curve changes the row of one of its tracks.
        cached = self._cached(job_id, tuple(map(astuple, curves.tracks)), rank, span, level)
        parts = cached.get(lambda: curves.read(rank, span, level))
        if parts["count"].sum() <= points:
            return 1, parts if level < 0 else curves.read_iterations(rank, span)
        if points == 1:
            return span[1] - span[0], buckets.merge(parts, np.zeros(1, np.intp))
        return width, buckets.widen(parts, width)


def latest_values(
    connection: Connection, keys: Sequence[int]
) -> dict[int, dict[Operation, dict[str, float]]]:
    """The last point of each curve of these jobs. A job without events has an empty entry."""
    latest: dict[int, dict[Operation, dict[str, float]]] = {key: {} for key in keys}
    with index_scans(connection):
        rows = fetch_tuples(connection, _LATEST, {"jobs": list(keys)})
    for (key, operation, name), value in _newest(rows):
        latest[key].setdefault(Operation(operation), {})[name] = value
    return latest


def _newest(rows: list[tuple[Any, ...]]) -> Iterator[tuple[tuple[Any, ...], float]]:
    """Each curve's value at its last iteration, from rows of three labels and `_MEASURES`."""
    labels, starts = [], []
    measures: list[tuple[Any, ...]] = []
    for label, grouped in groupby(sorted(rows, key=lambda row: row[:5]), lambda row: row[:3]):
        group = list(grouped)
        labels.append(label)
        starts.append(len(measures))
        measures += [row[5:] for row in group if row[3] == group[-1][3]]
    values, weights = np.array(measures, np.float64).reshape(-1, 2).T
    means = buckets.weighted_means(values, np.minimum(weights, buckets.HEAVIEST), np.array(starts))
    return zip(labels, means.tolist(), strict=True)


def _clamp(curves: Curves, rank: int | None, start: int | None, end: int | None) -> Span | None:
    """The part of the range that the curve reaches."""
    own = [track for track in curves.tracks if track.events and rank in (None, track.rank)]
    if not own:
        return None
    first, last = min(t.first_iteration for t in own), max(t.last_iteration for t in own)
    first = first if start is None else max(first, start)
    last = last if end is None else min(last, end)
    return (first, last + 1) if first <= last else None


def _choose_width(span: Span, points: int) -> tuple[int, int]:
    """The narrowest width for `points` buckets that is a multiple of a level's, and that level.

    Buckets begin at multiples of their width, so that they hold still while a run grows.
    """
    start, stop = span
    width = -(-(stop - start) // points)
    while True:
        # Below the first level each iteration is read from the events, so rounding up pays.
        width = WIDTHS[0] if WIDTHS[0] // 2 < width < WIDTHS[0] else width
        level = bisect_right(WIDTHS, width) - 1
        unit = WIDTHS[level] if level >= 0 else 1
        width = -(-width // unit) * unit
        if points == 1 or (stop - 1) // width - start // width < points:
            return width, bisect_right(WIDTHS, width) - 1
        width += max(1, width // 16)
