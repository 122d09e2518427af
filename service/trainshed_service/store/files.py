"""The rows of a job's artifacts and of the checkpoint that it starts from; and the trash."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import convert, structs
from sqlalchemy import Connection, Table, delete, insert, select

from trainshed_core.protocol import FileInfo
from trainshed_core.schemas.jobs import ACTIVE, State
from trainshed_core.tensor_files import is_shard
from trainshed_service.store.database import Database
from trainshed_service.store.ownership import hold_attempt, job_key
from trainshed_service.store.tables.jobs import (
    checkpoint_artifacts,
    checkpoints,
    job_files,
    jobs,
    trash,
)
from trainshed_service.store.timeline import record

FileKind = Literal["artifacts", "init"]
_MAX_LOST_LISTED = 20


def put_files(connection: Connection, key: int, kind: FileKind, files: Sequence[FileInfo]) -> None:
    _insert(connection, job_files, files, job=key, kind=kind)


def put_checkpoint_artifacts(
    connection: Connection, key: int, iteration: int, files: Sequence[FileInfo]
) -> None:
    """Record a new checkpoint's artifacts, which the job shows from now on."""
    _insert(connection, checkpoint_artifacts, files, job=key, iteration=iteration)
    _show_artifacts(connection, key, files)


def drop_checkpoint_artifacts(connection: Connection, key: int, iteration: int) -> None:
    connection.execute(delete(checkpoint_artifacts).filter_by(job=key, iteration=iteration))


def discard(connection: Connection, paths: Sequence[str]) -> None:
    """Note stored paths for removal, in the transaction that drops their rows."""
    if paths:
        connection.execute(delete(trash).where(trash.c.path.in_(paths)))
        connection.execute(insert(trash), [{"path": path} for path in paths])


class FileStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of(self, job_id: str, kind: FileKind) -> list[FileInfo]:
        with self._database.read() as connection:
            return _files(connection, job_files, job=job_key(connection, job_id), kind=kind)

    def forks_of(self, job_id: str) -> list[tuple[str, dict[str, Any]]]:
        """The id and config of each job that started from this one, which may be deleted."""
        forks = select(job_files.c.job).where(job_files.c.kind == "init")
        is_its_own = jobs.c.config["init_from"]["job"].as_string() == job_id
        query = select(jobs.c.id, jobs.c.config).where(jobs.c.key.in_(forks), is_its_own)
        with self._database.read() as connection:
            return [(row.id, row.config) for row in connection.execute(query.order_by(jobs.c.key))]

    def of_checkpoint(self, job_id: str, iteration: int) -> list[FileInfo]:
        """The artifacts as they were at that checkpoint."""
        with self._database.read() as connection:
            key = job_key(connection, job_id)
            return _files(connection, checkpoint_artifacts, job=key, iteration=iteration)

    def artifact_hashes(self, job_id: str) -> set[str]:
        """Of every artifact that the job shows or that a kept checkpoint has."""
        with self._database.read() as connection:
            key = job_key(connection, job_id)
            shown = select(job_files.c.sha256).filter_by(job=key, kind="artifacts")
            kept = select(checkpoint_artifacts.c.sha256).filter_by(job=key)
            return set(connection.scalars(shown.union(kept)))

    def shard_hashes(self, job_id: str) -> set[str]:
        """Of every shard of a kept checkpoint, and of the one that the job starts from."""
        with self._database.read() as connection:
            key = job_key(connection, job_id)
            files = _files(connection, job_files, job=key, kind="init")
            for listed in connection.scalars(select(checkpoints.c.files).filter_by(job=key)):
                files += convert(listed, list[FileInfo])
        return {file.sha256 for file in files if is_shard(file.name)}

    def put_artifacts(
        self,
        job_id: str,
        attempt: int,
        files: Sequence[FileInfo],
        lost: Sequence[str] = (),
        *,
        cancelled: bool = False,
    ) -> None:
        """Show these artifacts and no others. `lost` says why some are left out."""
        states = {State.CANCELLED} if cancelled else ACTIVE
        with self._database.write() as connection:
            key = hold_attempt(connection, job_id, attempt, states)
            _show_artifacts(connection, key, files)
            for why in lost[:_MAX_LOST_LISTED]:
                record(connection, key, attempt, "failure", f"going on without an artifact: {why}")
            if more := len(lost[_MAX_LOST_LISTED:]):
                record(connection, key, attempt, "failure", f"and without {more:,} more")

    def trash(self) -> list[str]:
        with self._database.read() as connection:
            return list(connection.scalars(select(trash.c.path)))

    def forget_trash(self, path: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(trash).where(trash.c.path == path))


def _show_artifacts(connection: Connection, key: int, files: Sequence[FileInfo]) -> None:
    if set(files) != set(_files(connection, job_files, job=key, kind="artifacts")):
        connection.execute(delete(job_files).filter_by(job=key, kind="artifacts"))
        put_files(connection, key, "artifacts", files)


def _insert(connection: Connection, table: Table, files: Sequence[FileInfo], **owner: Any) -> None:
    if files:
        connection.execute(insert(table), [structs.asdict(file) | owner for file in files])


def _files(connection: Connection, table: Table, **owner: Any) -> list[FileInfo]:
    query = select(table.c.name, table.c.size, table.c.sha256).filter_by(**owner)
    return [FileInfo(*row) for row in connection.execute(query.order_by(table.c.name))]
