"""Events: stored once each, paged by cursor, superseded by restarts."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import Connection, delete, func, select, tuple_

from trainshed_core.at import Operation
from trainshed_core.events import EventBatch
from trainshed_service.errors import Conflict
from trainshed_service.store.database import Database
from trainshed_service.store.events import ingest
from trainshed_service.store.events.formats import Page, to_page, to_record_batch
from trainshed_service.store.events.planner import IndexedDatabase
from trainshed_service.store.events.selection import Selection
from trainshed_service.store.events.state import Sender, read_counts
from trainshed_service.store.events.supersede import Keep, supersede
from trainshed_service.store.ownership import hold_attempt, job_key
from trainshed_service.store.tables.events import events, rewinds, tracks
from trainshed_service.store.values import bad_cursor, read_cursor, storable_filters, write_cursor

if TYPE_CHECKING:
    import pyarrow as pa

EXPORT_EVENTS = 8192
"""The events in one batch of an export. A download that stalls holds one batch in memory."""
SWEEP_EVENTS = 100_000
"""The most events that one transaction deletes."""

_SWEEP_PAUSE_SECONDS = 0.03


class _Cursor(NamedTuple):
    """What a caller holds: the events numbered below `position`, as of so many `rewinds`.

    While it catches up after a rewind, it also holds those below `held` and the iteration `floor`.
    """

    position: int
    rewinds: int
    held: int = 0
    floor: int = 0


class EventStore:
    def __init__(self, database: Database) -> None:
        self._database = IndexedDatabase(database)

    def append(self, job_id: str, attempt: int, rank: int, batches: Sequence[EventBatch]) -> None:
        """Store the events of `batches` that are new, all or none.

        Raises `Superseded` if the attempt has lost the job, and `TooLarge` past `MAX_SERIES`.
        """
        with self._database.write() as connection:
            key = hold_attempt(connection, job_id, attempt)
            ingest.append(connection, Sender(job=key, attempt=attempt, rank=rank), batches)

    def rewind(self, job_id: str, attempt: int, keep: Keep | None) -> None:
        """Supersede what earlier attempts logged after a checkpoint, or without one, all of it.

        A new attempt calls it before it logs. It cannot be undone, so a job must never afterwards
        resume from a checkpoint that is newer than `keep` and older than this attempt.
        """
        with self._database.write() as connection:
            supersede(connection, hold_attempt(connection, job_id, attempt), attempt, keep)

    def version(self, job_id: str) -> str:
        """A value that changes whenever the job's events do."""
        with self._database.read() as connection:
            key = job_key(connection, job_id)
            return write_cursor("v", key, read_counts(connection, key))

    def page(
        self,
        job_id: str,
        name: str | None = None,
        operation: Operation | None = None,
        rank: int | None = None,
        epoch: int | None = None,
        attempt: int | None = None,
        after: str | None = None,
        limit: int = 1000,
    ) -> Page:
        """The events that follow the cursor `after`. Only `attempt` reaches superseded ones."""
        filters = storable_filters(
            name=name, operation=operation, rank=rank, epoch=epoch, attempt=attempt
        )
        with self._database.read() as connection:
            key = job_key(connection, job_id)
            stored, rewound = read_counts(connection, key)
            cursor = _Cursor(*read_cursor(after, "e", key, 4)) if after else _Cursor(0, rewound)
            if not (
                0 <= cursor.position <= stored
                and 0 <= cursor.held <= stored
                and 0 <= cursor.rewinds <= rewound
            ):
                raise bad_cursor()
            if cursor.rewinds < rewound:
                return _announce_rewind(connection, key, cursor, rewound)
            if cursor.held:
                filters |= {"held": cursor.held, "floor": cursor.floor}
            rows = Selection(connection, key, filters).read(cursor.position, stored, limit + 1)
        more = len(rows) > limit
        position = rows.pop()[0] if more else stored
        catching_up = (cursor.held, cursor.floor) if position < cursor.held else ()
        return to_page(rows, write_cursor("e", key, _Cursor(position, rewound, *catching_up)), more)

    def export(
        self,
        job_id: str,
        name: str | None = None,
        operation: Operation | None = None,
        rank: int | None = None,
        epoch: int | None = None,
        attempt: int | None = None,
    ) -> Iterator["pa.RecordBatch"]:
        """The events stored so far, in batches of `formats.export_schema()`.

        The call itself raises `NotFound`. No transaction stays open between batches, so the
        iterator raises `Conflict` if a restart supersedes events meanwhile.
        """
        filters = storable_filters(
            name=name, operation=operation, rank=rank, epoch=epoch, attempt=attempt
        )
        with self._database.read() as connection:
            stored, rewound = read_counts(connection, job_key(connection, job_id))

        def batches() -> Iterator["pa.RecordBatch"]:
            position = 0
            while position < stored:
                with self._database.read() as connection:
                    key = job_key(connection, job_id)
                    if attempt is None and read_counts(connection, key).rewinds != rewound:
                        raise Conflict("The job restarted during the export; export it again.")
                    rows = Selection(connection, key, filters).read(position, stored, EXPORT_EVENTS)
                if not rows:
                    return
                position, batch = rows[-1][0] + 1, to_record_batch(rows)
                del rows  # They take several times the memory of the batch.
                yield batch

        return batches()

    def sweep(self) -> None:
        """Delete the events of deleted jobs. Call it after deleting one, and at start-up.

        They are too many for a cascade, which would hold SQLite's only write lock for seconds.
        """
        while True:
            with self._database.write() as connection:
                if _sweep_some(connection):
                    return
            if self._database.is_sqlite:
                time.sleep(_SWEEP_PAUSE_SECONDS)  # waiting writers only poll for the lock


def _announce_rewind(connection: Connection, key: int, cursor: _Cursor, rewound: int) -> Page:
    """An empty page whose `rewind` merges all the rewinds since the cursor was made."""
    attempt, floor = connection.execute(
        select(func.max(rewinds.c.attempt), func.min(rewinds.c.iteration)).where(
            rewinds.c.job == key, rewinds.c.number >= cursor.rewinds
        )
    ).one()
    if cursor.held:
        floor = min(floor, cursor.floor)
    # From the start again: valid events from that iteration on may have been sent long ago.
    restart = _Cursor(0, rewound, max(cursor.position, cursor.held), floor)
    return Page([], write_cursor("e", key, restart), True, {"attempt": attempt, "iteration": floor})


def _sweep_some(connection: Connection) -> bool:
    """Delete up to `SWEEP_EVENTS` events that have no job. Returns whether none are left."""
    room = SWEEP_EVENTS
    place = events.c.iteration, events.c.number
    orphans = select(tracks.c.id).where(tracks.c.job.is_(None)).order_by(tracks.c.id)
    for track in connection.scalars(orphans.with_for_update()).all():
        own = events.c.track == track
        end = connection.execute(select(*place).where(own).order_by(*place).offset(room).limit(1))
        if first_left := end.first():
            connection.execute(delete(events).where(own, tuple_(*place) < tuple(first_left)))
            return False
        room -= connection.execute(delete(events).where(own)).rowcount
        connection.execute(delete(tracks).where(tracks.c.id == track))
    return True
