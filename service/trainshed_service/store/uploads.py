"""Uploads, and which jobs use them."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, exists, insert, select

from trainshed_core.config.uploads import find_uploads
from trainshed_service.errors import Invalid
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.tables.jobs import job_uploads, uploads

MAX_NAMES = 20


@dataclass(frozen=True)
class StoredUpload:
    sha256: str
    size: int
    names: list[str]
    """The file names that it came with, the newest first."""


def _held(connection: Connection, config: dict[str, Any], *, hold: bool) -> list[StoredUpload]:
    wanted = find_uploads(config)
    if not wanted:
        return []
    query = select(uploads).where(uploads.c.sha256.in_(set(wanted.values())))
    rows = connection.execute(query.with_for_update(read=True) if hold else query)
    found = {row.sha256: StoredUpload(row.sha256, row.size, row.names) for row in rows}
    missing = "no such upload; send the file to POST /v1/uploads and use the ref that comes back"
    if problems := {field: missing for field, sha256 in wanted.items() if sha256 not in found}:
        raise Invalid(problems)
    return list(found.values())


def use_uploads(connection: Connection, key: int, config: dict[str, Any]) -> None:
    """Keep the uploads that `config` names for as long as the job is there."""
    if held := _held(connection, config, hold=True):
        connection.execute(insert(job_uploads), [{"job": key, "sha256": u.sha256} for u in held])


class UploadStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, sha256: str, size: int, name: str) -> None:
        with self._database.write() as connection:
            earlier = connection.scalar(select(uploads.c.names).where(uploads.c.sha256 == sha256))
            names = list(dict.fromkeys([name, *(earlier or [])]))[:MAX_NAMES]
            fresh = {"names": names, "time": clock.now()}
            connection.execute(
                self._database.insert(uploads)
                .values(sha256=sha256, size=size, **fresh)
                .on_conflict_do_update(index_elements=[uploads.c.sha256], set_=fresh)
            )

    def size(self, sha256: str) -> int | None:
        with self._database.read() as connection:
            row = connection.execute(select(uploads).where(uploads.c.sha256 == sha256)).first()
        return int(row.size) if row else None

    def of(self, config: dict[str, Any]) -> list[StoredUpload]:
        """The uploads that `config` names. Invalid, with the field, where one is not there."""
        with self._database.read() as connection:
            return _held(connection, config, hold=False)

    def forget_unused(self, seconds: float) -> list[str]:
        """Drop the rows of uploads older than `seconds` that no job uses; give their hashes."""
        unused = (
            select(uploads.c.sha256)
            .where(uploads.c.time < clock.now() - seconds * 1000)
            .where(~exists().where(job_uploads.c.sha256 == uploads.c.sha256))
            .with_for_update(skip_locked=True)
        )
        with self._database.write() as connection:
            statement = delete(uploads).where(uploads.c.sha256.in_(unused))
            return list(connection.scalars(statement.returning(uploads.c.sha256)))
