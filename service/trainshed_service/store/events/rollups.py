"""A series' curves, kept in buckets of several widths so that any range is cheap to read.

There is the job's own curve and, once a second rank has logged the series, one for each rank.
Rollups trail the events: a track's newest few hundred are `pending`, and a reader takes their
iterations from the events themselves. So most appends do no work here.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import (
    Connection,
    Executable,
    bindparam,
    delete,
    insert,
    literal,
    literal_column,
    select,
    union_all,
)

from trainshed_service.store.bulk import fetch_records, fetch_tuples, upsert
from trainshed_service.store.events import buckets
from trainshed_service.store.events.buckets import BUCKET, POINT, Records
from trainshed_service.store.events.state import TRACKS, Track, load_tracks
from trainshed_service.store.tables.events import events, rollups, tracks

WIDTHS = (8, 128, 2048, 32_768, 524_288)
"""The iterations in a bucket of each level."""

Span = tuple[int, int]
"""Iterations from the first up to, but without, the second."""

_PAGE_BUCKETS = 256  # in one row; a multiple of 16, so that a bucket's parts share a row
_LEVEL_PAGES = 2**56  # each level's page numbers start at a multiple of this
_WHOLE_JOB = -1  # the `rank` of the curve over all ranks
_STATEMENT_PIECES = 16  # SQLite limits the terms of a UNION

_SERIES = ("job", "name", "operation")
_OF_SERIES = [tracks.c[column] == bindparam(column) for column in _SERIES]
_TRACKS = TRACKS.where(*_OF_SERIES[1:])
_POINTS = (
    select(events.c.iteration, tracks.c.rank, events.c.time, events.c.value, events.c.weight)
    .join_from(tracks, events, events.c.track == tracks.c.id)
    .where(
        *_OF_SERIES,
        tracks.c.events > 0,
        tracks.c.last_iteration >= bindparam("start"),
        events.c.iteration >= bindparam("start"),
        events.c.iteration < bindparam("stop"),
        events.c.number < tracks.c.cut,
    )
)
_RANK_POINTS = _POINTS.where(tracks.c.rank == bindparam("rank"))
_OF_CURVE = [rollups.c[column] == bindparam(column) for column in (*_SERIES, "rank")]
_DELETE_PAGE = delete(rollups).where(*_OF_CURVE, rollups.c.page == bindparam("page"))


@dataclass(frozen=True)
class Curves:
    """The curves of one series, within one transaction."""

    connection: Connection
    series: dict[str, Any]
    """Its `job`, `name` and `operation`."""
    tracks: Sequence[Track]

    @classmethod
    def load(cls, connection: Connection, key: int, name: str, operation: str) -> "Curves":
        series = {"job": key, "name": name, "operation": operation}
        return cls(connection, series, load_tracks(connection, _TRACKS, series))

    @property
    def ranks(self) -> set[int]:
        return {track.rank for track in self.tracks}

    @property
    def pending(self) -> list[tuple[int, Span]]:
        """For which ranks and iterations the rollups are not up to date."""
        return [
            (track.rank, (track.bounds.min_iteration, track.bounds.max_iteration + 1))
            for track in self.tracks
            if track.pending
        ]

    def read_iterations(self, rank: int | None, span: Span) -> Records:
        """A bucket for each iteration, from the events."""
        return buckets.by_iteration(self._points(rank, span))

    def read(self, rank: int | None, span: Span, level: int) -> Records:
        """Exactly `span`, in buckets of `level` where they fit and narrower ones around them."""
        curve = rank if rank is not None and len(self.ranks) > 1 else _WHOLE_JOB
        pending = _align(stale for owner, stale in self.pending if rank in (None, owner))
        pieces = list(_cover(span, level, pending))
        pages = iter(self._pages(curve, [piece for piece in pieces if piece[0] >= 0]))
        parts = []
        for piece_level, piece in pieces:
            if piece_level < 0:
                parts.append(self.read_iterations(rank, piece))
            else:
                stored = np.frombuffer(b"".join(next(pages).values()), BUCKET)
                parts.append(stored[slice(*np.searchsorted(stored["iteration"], piece))])
        return buckets.join(parts, BUCKET)

    def add_rank(self, rank: int) -> None:
        """Call it before adding a track for `rank`.

        While one rank logs a series, the job's curve serves as that rank's too. With a second
        rank they differ, so the first gets a copy.
        """
        if len(self.ranks) == 1 and rank not in self.ranks:
            [lone] = self.ranks
            columns = [literal(lone) if c.name == "rank" else c for c in rollups.c]
            copy = select(*columns).where(*_OF_CURVE).params(**self.series, rank=_WHOLE_JOB)
            self.connection.execute(insert(rollups).from_select(list(rollups.c), copy))

    def refresh(self, changes: Sequence[tuple[int, Span]], unstored: Records | None = None) -> None:
        """Recompute the rollups of each rank and span in `changes`, and the job's there too.

        `unstored` are the points of events that the caller has yet to insert.
        """
        ranks = {rank for rank, _ in changes} if len(self.ranks) > 1 else set()
        for span in _align(span for _, span in changes):
            points = self._points(None, span)
            if unstored is not None:
                points = buckets.join([points, unstored.compress(_within(unstored, span))], POINT)
            self._replace(_WHOLE_JOB, span, points)
            for rank in ranks:
                self._replace(rank, span, points.compress(points["rank"] == rank))

    def _points(self, rank: int | None, span: Span) -> Records:
        statement = _POINTS if rank is None else _RANK_POINTS
        values = {**self.series, "rank": rank, "start": span[0], "stop": span[1]}
        return fetch_records(self.connection, statement, values, POINT)

    def _pages(self, curve: int, pieces: Sequence[tuple[int, Span]]) -> list[dict[int, bytes]]:
        """For each level and span, the stored pages that it touches, in order."""
        if not pieces:
            return []
        if rest := pieces[_STATEMENT_PIECES:]:
            return self._pages(curve, pieces[:_STATEMENT_PIECES]) + self._pages(curve, rest)
        values = {**self.series, "rank": curve}
        for index, (level, (start, stop)) in enumerate(pieces):
            values |= {f"first{index}": _page(level, start), f"last{index}": _page(level, stop - 1)}
        found: list[dict[int, bytes]] = [{} for _ in pieces]
        rows = fetch_tuples(self.connection, _pages_statement(len(pieces)), values)
        for index, page, data in sorted(rows):
            found[index][page] = data
        return found

    def _replace(self, curve: int, span: Span, points: Records) -> None:
        """Replace a curve's buckets within `span` by those of `points`, at every level."""
        changed: list[tuple[int, bytes]] = []
        emptied: list[int] = []
        below = buckets.by_iteration(points)
        pages = self._pages(curve, [(level, span) for level in range(len(WIDTHS))])
        for level, (width, old) in enumerate(zip(WIDTHS, pages, strict=True)):
            span = _round_out(span, width)
            stored = np.frombuffer(b"".join(old.values()), BUCKET)
            before, after = np.searchsorted(stored["iteration"], span)
            fresh = buckets.widen(below[slice(*np.searchsorted(below["iteration"], span))], width)
            below = buckets.join([stored[:before], fresh, stored[after:]], BUCKET)
            new = _paginate(level, below)
            changed += [(page, data) for page, data in new.items() if data != old.get(page)]
            emptied += old.keys() - new.keys()
        row = {**self.series, "rank": curve}
        if changed:
            upsert(self.connection, rollups, [{**row, "page": p, "buckets": b} for p, b in changed])
        if emptied:
            self.connection.execute(_DELETE_PAGE, [{**row, "page": page} for page in emptied])


@cache
def _pages_statement(count: int) -> Executable:
    return union_all(
        *(
            select(literal_column(str(index)), rollups.c.page, rollups.c.buckets).where(
                *_OF_CURVE,
                rollups.c.page.between(bindparam(f"first{index}"), bindparam(f"last{index}")),
            )
            for index in range(count)
        )
    )


def _page(level: int, iteration: int) -> int:
    return level * _LEVEL_PAGES + iteration // (WIDTHS[level] * _PAGE_BUCKETS)


def _paginate(level: int, stretch: Records) -> dict[int, bytes]:
    starts = buckets.run_starts(stretch["iteration"] // (WIDTHS[level] * _PAGE_BUCKETS)).tolist()
    return {
        _page(level, int(stretch["iteration"][start])): stretch[start:stop].tobytes()
        for start, stop in pairwise([*starts, len(stretch)])
    }


def _within(points: Records, span: Span) -> NDArray[np.bool_]:
    return (points["iteration"] >= span[0]) & (points["iteration"] < span[1])


def _round_out(span: Span, width: int) -> Span:
    return span[0] // width * width, -(-span[1] // width) * width


def _align(spans: Iterable[Span]) -> list[Span]:
    """The narrowest buckets that touch `spans`, as spans that are in order and apart."""
    merged: list[Span] = []
    for start, stop in sorted(_round_out(span, WIDTHS[0]) for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def _cover(span: Span, level: int, pending: Sequence[Span]) -> Iterator[tuple[int, Span]]:
    """Split `span`, in order, into runs of whole buckets. Level -1 stands for the events."""
    start, stop = span
    if start >= stop:
        return
    if pending:
        low, high = (min(max(edge, start), stop) for edge in pending[0])
        yield from _cover((start, low), level, ())
        yield from _cover((low, high), -1, ())
        yield from _cover((high, stop), level, pending[1:])
    elif level < 0:
        yield level, span
    else:
        width = WIDTHS[level]
        low, high = -(-start // width) * width, stop // width * width
        if low < high:
            yield from _cover((start, low), level - 1, ())
            yield level, (low, high)
            yield from _cover((high, stop), level - 1, ())
        else:
            yield from _cover(span, level - 1, ())
