"""Uploads, and which jobs use them under which names."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, exists, insert, select, update

from trainshed_core.config.uploads import find_uploads
from trainshed_core.schemas.users import SERVICE_USER
from trainshed_service import layout
from trainshed_service.errors import Invalid
from trainshed_service.store import clock
from trainshed_service.store.database import Database
from trainshed_service.store.leftovers import note_paths
from trainshed_service.store.ownership import job_key
from trainshed_service.store.tables.jobs import job_uploads, jobs, uploads
from trainshed_service.store.tables.sweeps import sweep_uploads
from trainshed_service.store.tables.users import upload_senders

MAX_NAMES = 20
NO_SUCH_UPLOAD = "no such upload; send the file to POST /v1/uploads and use the ref that comes back"

_UNUSED = [~exists().where(t.c.sha256 == uploads.c.sha256) for t in (job_uploads, sweep_uploads)]


@dataclass(frozen=True)
class StoredUpload:
    sha256: str
    size: int
    names: list[str]
    """Its file names. A config's ref stands for the first; the others lie beside it."""


def use_uploads(
    connection: Connection,
    key: int,
    config: dict[str, Any],
    owner: str,
    sweep_key: int | None = None,
) -> None:
    """Keep the uploads that `config` names for as long as the job is there, and pin their names.

    A trial takes the names that its sweep has pinned.
    """
    names = _names_for(connection, config, owner)
    if names and sweep_key is not None:
        pinned = select(sweep_uploads).where(sweep_uploads.c.sweep == sweep_key)
        names |= {r.sha256: r.names for r in connection.execute(pinned) if r.sha256 in names}
    if rows := [{"job": key, "sha256": sha256, "names": its} for sha256, its in names.items()]:
        connection.execute(insert(job_uploads), rows)


def keep_for_sweep(connection: Connection, key: int, config: dict[str, Any], owner: str) -> None:
    """Keep a sweep's uploads for the trials to come, and pin their names."""
    names = _names_for(connection, config, owner)
    if rows := [{"sweep": key, "sha256": sha256, "names": its} for sha256, its in names.items()]:
        connection.execute(insert(sweep_uploads), rows)


def _names_for(connection: Connection, config: dict[str, Any], owner: str) -> dict[str, list[str]]:
    """The names of each upload in `config`, whose rows it holds.

    A name decides how a file is read or imported. So where the job in `init_from` has the same
    upload, its names come first. Other users' names count only if the owner has given it none.
    """
    named = _named_in(connection, config, hold=True)
    if not named:
        return {}
    sent = select(upload_senders).where(
        upload_senders.c.owner == owner, upload_senders.c.sha256.in_([u.sha256 for u in named])
    )
    own = {row.sha256: row.names for row in connection.execute(sent)}
    earlier = {}
    if source := (config.get("init_from") or {}).get("job"):
        theirs = select(job_uploads).join(jobs).where(jobs.c.id == source)
        earlier = {row.sha256: row.names for row in connection.execute(theirs)}
    return {
        each.sha256: _merged(earlier.get(each.sha256, []), own.get(each.sha256, [])) or each.names
        for each in named
    }


class UploadStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self, sha256: str, size: int, name: str, borrowed: bool = False, sender: str = SERVICE_USER
    ) -> None:
        with self._database.write() as connection:
            row = {"sha256": sha256, "size": size, "names": [], "time": 0, "borrowed": borrowed}
            connection.execute(self._database.insert(uploads).on_conflict_do_nothing(), row)
            _renew(connection, sha256, name, sender)

    def renew(self, sha256: str, name: str | None = None, sender: str = SERVICE_USER) -> int | None:
        """Treat the upload as just sent, under `name` if given. Returns its size, if it exists."""
        with self._database.write() as connection:
            return _renew(connection, sha256, name, sender)

    def private(self, hashes: Collection[str]) -> dict[str, set[str]]:
        """Who has sent each of these uploads, for those that no job or sweep uses."""
        query = select(upload_senders).join(uploads).where(uploads.c.sha256.in_(hashes), *_UNUSED)
        senders = defaultdict(set)
        with self._database.read() as connection:
            for row in connection.execute(query):
                senders[row.sha256].add(row.owner)
        return dict(senders)

    def of(self, config: dict[str, Any]) -> list[StoredUpload]:
        """The uploads that `config` names. Invalid, with the field, where one is not there."""
        with self._database.read() as connection:
            return _named_in(connection, config, hold=False)

    def of_job(self, job_id: str) -> list[StoredUpload]:
        """The job's uploads, under the names that they had when it was submitted."""
        query = select(uploads.c.sha256, uploads.c.size, job_uploads.c.names).join(job_uploads)
        with self._database.read() as connection:
            rows = connection.execute(query.where(job_uploads.c.job == job_key(connection, job_id)))
            return [StoredUpload(*row) for row in rows]

    def forget_unused(self, seconds: float) -> list[str]:
        """Drop the rows of uploads older than `seconds` that nothing uses; give their hashes.

        Their files are noted as leftovers in the same transaction.
        """
        unused = (
            select(uploads.c.sha256)
            .where(uploads.c.time < clock.now() - seconds * 1000)
            .where(*_UNUSED)
            .with_for_update(skip_locked=True)
        )
        with self._database.write() as connection:
            statement = delete(uploads).where(uploads.c.sha256.in_(unused))
            rows = connection.execute(statement.returning(uploads)).all()
            paths = [layout.upload(row.sha256) for row in rows if not row.borrowed]
            note_paths(self._database, connection, paths)
        return [row.sha256 for row in rows]


def _named_in(connection: Connection, config: dict[str, Any], *, hold: bool) -> list[StoredUpload]:
    wanted = find_uploads(config)
    if not wanted:
        return []
    query = select(uploads).where(uploads.c.sha256.in_(set(wanted.values())))
    rows = connection.execute(query.with_for_update(read=True) if hold else query)
    found = {row.sha256: StoredUpload(row.sha256, row.size, row.names) for row in rows}
    if problems := {
        field: NO_SUCH_UPLOAD for field, sha256 in wanted.items() if sha256 not in found
    }:
        raise Invalid(problems)
    return list(found.values())


def _renew(connection: Connection, sha256: str, name: str | None, sender: str) -> int | None:
    this = uploads.c.sha256 == sha256
    row = connection.execute(select(uploads).where(this).with_for_update()).first()
    if row is None:
        return None
    names = _merged([name] if name else [], row.names)[:MAX_NAMES]
    connection.execute(update(uploads).where(this).values(names=names, time=clock.now()))
    if name:
        theirs = (upload_senders.c.sha256 == sha256) & (upload_senders.c.owner == sender)
        own = connection.scalar(
            delete(upload_senders).where(theirs).returning(upload_senders.c.names)
        )
        names = _merged([name], own or [])[:MAX_NAMES]
        connection.execute(
            insert(upload_senders), {"sha256": sha256, "owner": sender, "names": names}
        )
    return int(row.size)


def _merged(first: list[str], second: list[str]) -> list[str]:
    return list(dict.fromkeys([*first, *second]))
