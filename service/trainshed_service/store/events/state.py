"""The rows that describe a job's events: its counts, its ranks' deliveries, and its tracks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from msgspec import Struct
from sqlalchemy import Connection, bindparam, select, update

from trainshed_service.store.bulk import Query, fetch_tuples
from trainshed_service.store.tables.events import deliveries, event_counts, tracks


class Sender(TypedDict):
    """One rank in one attempt of the job that has this key."""

    job: int
    attempt: int
    rank: int


class Counts(NamedTuple):
    events: int
    """All that the job has stored, superseded ones too."""
    rewinds: int


class Delivery(Struct):
    """The `length` events that a sender logged from its `first` on, numbered from `number` on."""

    first: int
    length: int
    number: int


class Bounds(NamedTuple):
    """What consecutive events of a track span. Both ends are inclusive."""

    first_number: int
    last_number: int
    min_iteration: int
    max_iteration: int
    min_epoch: int
    max_epoch: int

    def followed_by(self, later: "Bounds") -> "Bounds":
        return Bounds(
            self.first_number,
            later.last_number,
            min(self.min_iteration, later.min_iteration),
            max(self.max_iteration, later.max_iteration),
            min(self.min_epoch, later.min_epoch),
            max(self.max_epoch, later.max_epoch),
        )


class Track(Struct, gc=False):
    """What one sender logged to one series."""

    id: int
    name: str
    operation: str
    rank: int
    attempt: int
    cut: int
    events: int
    first_iteration: int
    last_iteration: int
    pending: int
    bounds: Bounds
    """Of the pending events. Even without any, `last_number` is that of the newest event."""

    def add_pending(self, count: int, bounds: Bounds) -> None:
        self.bounds = self.bounds.followed_by(bounds) if self.pending else bounds
        self.pending += count

    def add_to_totals(self, count: int, bounds: Bounds) -> None:
        first, last = bounds.min_iteration, bounds.max_iteration
        if self.events:
            first, last = min(first, self.first_iteration), max(last, self.last_iteration)
        self.first_iteration, self.last_iteration = first, last
        self.events += count


_SCALARS = Track.__struct_fields__[:-1]
_CHANGING = ("cut", "events", "first_iteration", "last_iteration", "pending")
TRACKS = select(*tracks.c[(*_SCALARS, *Bounds._fields)]).where(tracks.c.job == bindparam("job"))
"""A job's tracks. Narrow it with `where`, and pass it to `load_tracks`."""
_UPDATE_TRACK = update(tracks).where(tracks.c.id == bindparam("track"))
_COUNTS = select(*event_counts.c[Counts._fields]).where(event_counts.c.job == bindparam("job"))
_DELIVERY = (
    select(*deliveries.c[Delivery.__struct_fields__])
    .where(
        *(deliveries.c[column] == bindparam(column) for column in Sender.__annotations__),
        deliveries.c.first <= bindparam("position"),
    )
    .order_by(deliveries.c.first.desc())
    .limit(1)
)


def load_tracks(connection: Connection, query: Query, values: Mapping[str, Any]) -> list[Track]:
    found, split = [], len(_SCALARS)
    for row in fetch_tuples(connection, query, values):
        fields: list[Any] = [*row[:split], Bounds(*row[split:])]
        found.append(Track(*fields))
    return found


def save_tracks(connection: Connection, changed: Iterable[Track]) -> None:
    rows = [
        {"track": t.id, **{name: getattr(t, name) for name in _CHANGING}, **t.bounds._asdict()}
        for t in changed
    ]
    if rows:
        connection.execute(_UPDATE_TRACK, rows)


def read_counts(connection: Connection, key: int) -> Counts:
    return Counts(*connection.execute(_COUNTS, {"job": key}).first() or (0, 0))


def find_delivery(connection: Connection, sender: Sender, position: int) -> Delivery | None:
    """The sender's last delivery that begins at or before its event `position`."""
    row = connection.execute(_DELIVERY, {**sender, "position": position}).first()
    return Delivery(*row) if row else None
