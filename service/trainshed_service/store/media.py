"""Logged images and texts: stored once each, and dropped by restarts as events are superseded."""

from collections.abc import Sequence

from msgspec import to_builtins
from sqlalchemy import Connection, delete, exists, func, insert, select

from trainshed_core.at import Operation
from trainshed_core.events import Media
from trainshed_core.schemas.media import MediaItem, MediaKind, MediaPage, MediaSeries
from trainshed_service.errors import NotFound
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.ownership import hold_attempt, job_key
from trainshed_service.store.tables.jobs import timeline
from trainshed_service.store.tables.media import media
from trainshed_service.store.timeline import record
from trainshed_service.store.values import (
    bad_cursor,
    read_cursor,
    storable,
    storable_filters,
    write_cursor,
)

MAX_ITEMS = 20_000
MAX_BYTES = 512 * 2**20
"""Of one job. Past either limit the job goes on, and what it logs is left out."""
MAX_ID = 2**31 - 1


class MediaStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def append(self, job_id: str, attempt: int, rank: int, items: Sequence[Media]) -> None:
        """Store those of `items` that are new."""
        with self._database.write() as connection:
            sender = {"job": hold_attempt(connection, job_id, attempt), "attempt": attempt}
            sender["rank"] = rank
            last = connection.scalar(select(func.max(media.c.number)).filter_by(**sender))
            totals = select(func.count(), func.coalesce(func.sum(media.c.size), 0))
            count, size = connection.execute(totals.where(media.c.job == sender["job"])).one()
            for item in items:
                if last is not None and item.number <= last:
                    continue
                count, size = count + 1, size + len(item.data)
                if count > MAX_ITEMS or size > MAX_BYTES:
                    _note_the_limit(connection, sender["job"], attempt, item)
                    return
                row = {
                    "number": item.number,
                    "name": storable(item.name),
                    "operation": item.at.operation,
                    "kind": item.kind,
                    "iteration": item.at.iteration,
                    "at": to_builtins(item.at),
                    "time": item.time,
                    "caption": storable(item.caption),
                    "size": len(item.data),
                    "data": item.data,
                }
                connection.execute(insert(media), sender | row)

    def rewind(self, job_id: str, attempt: int, keep: tuple[int, Sequence[int]] | None) -> None:
        """Drop what earlier attempts logged after a checkpoint, or without one, all of it.

        `keep` is the attempt that took the checkpoint, and how many items each rank had logged.
        """
        kept_attempt, counts = keep or (-1, ())
        with self._database.write() as connection:
            mine = delete(media).where(media.c.job == hold_attempt(connection, job_id, attempt))
            connection.execute(mine.where(media.c.attempt.between(kept_attempt + 1, attempt - 1)))
            for rank, count in enumerate(counts):
                of_rank = mine.filter_by(attempt=kept_attempt, rank=rank)
                connection.execute(of_rank.where(media.c.number >= count))

    def series(self, job_id: str) -> list[MediaSeries]:
        keys = media.c["name", "operation", "kind"]
        query = select(
            *keys, func.count().label("count"), func.max(media.c.iteration).label("last_iteration")
        )
        with self._database.read() as connection:
            query = query.where(media.c.job == job_key(connection, job_id))
            rows = connection.execute(query.group_by(*keys).order_by(*keys))
            return [MediaSeries.model_validate(row._asdict()) for row in rows]

    def page(
        self,
        job_id: str,
        name: str | None = None,
        operation: Operation | None = None,
        rank: int | None = None,
        after: str | None = None,
        limit: int = 1000,
    ) -> MediaPage:
        filters = storable_filters(name=name, operation=operation, rank=rank)
        with self._database.read() as connection:
            key = job_key(connection, job_id)
            [last] = read_cursor(after, "m", key, 1) if after else [0]
            if not 0 <= last <= MAX_ID:
                raise bad_cursor()
            query = select(*(media.c[field] for field in MediaItem.model_fields))
            query = query.filter_by(job=key, **filters).where(media.c.id > last)
            rows = connection.execute(query.order_by(media.c.id).limit(limit + 1)).all()
        items = [
            MediaItem.model_validate(row._asdict() | {"time": clock.to_datetime(row.time)})
            for row in rows[:limit]
        ]
        cursor = write_cursor("m", key, [items[-1].id if items else last])
        return MediaPage(items=items, cursor=cursor, more=len(rows) > limit)

    def content(self, job_id: str, item_id: int) -> tuple[MediaKind, bytes]:
        with self._database.read() as connection:
            query = select(media.c.kind, media.c.data)
            query = query.filter_by(job=job_key(connection, job_id), id=item_id)
            row = connection.execute(query).first()
        if row is None:
            raise NotFound(f"job {job_id} has no item {item_id}; a restart may have dropped it")
        return row.kind, row.data


def _note_the_limit(connection: Connection, key: int, attempt: int, item: Media) -> None:
    reason = (
        f"a job keeps {MAX_ITEMS:,} images and texts, or {MAX_BYTES // 2**20} MiB of them; "
        "later ones are left out"
    )
    said = exists().where(timeline.c.job == key, timeline.c.reason == reason)
    if not connection.scalar(select(said)):
        record(connection, key, attempt, "change", reason, at=item.at)
