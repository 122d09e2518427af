"""The rows of a job's artifacts and of the checkpoint that it starts from; and the trash."""

from collections.abc import Sequence
from typing import Literal

from sqlalchemy import Connection, delete, insert, select

from trainshed_core.protocol import FileInfo
from trainshed_service.store.database import Database
from trainshed_service.store.ownership import hold_attempt, job_key
from trainshed_service.store.tables.jobs import job_files, trash

FileKind = Literal["artifacts", "init"]


def put_files(connection: Connection, key: int, kind: FileKind, files: Sequence[FileInfo]) -> None:
    if files:
        rows = [
            {"job": key, "kind": kind, "name": file.name, "size": file.size, "sha256": file.sha256}
            for file in files
        ]
        connection.execute(insert(job_files), rows)


def drop_artifact(connection: Connection, key: int, name: str) -> None:
    connection.execute(delete(job_files).filter_by(job=key, kind="artifacts", name=name))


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
            return _files(connection, job_key(connection, job_id), kind)

    def put_artifacts(self, job_id: str, attempt: int, files: Sequence[FileInfo]) -> set[str]:
        """Add or replace artifacts by name. Gives the hashes that no artifact has any more."""
        with self._database.write() as connection:
            key = hold_attempt(connection, job_id, attempt)
            before = _files(connection, key, "artifacts")
            after = {file.name: file for file in [*before, *files]}.values()
            connection.execute(
                delete(job_files).where(job_files.c.job == key, job_files.c.kind == "artifacts")
            )
            put_files(connection, key, "artifacts", list(after))
        return {file.sha256 for file in before} - {file.sha256 for file in after}

    def trash(self) -> list[str]:
        with self._database.read() as connection:
            return list(connection.scalars(select(trash.c.path)))

    def forget_trash(self, path: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(trash).where(trash.c.path == path))


def _files(connection: Connection, key: int, kind: FileKind) -> list[FileInfo]:
    rows = connection.execute(
        select(job_files.c.name, job_files.c.size, job_files.c.sha256)
        .where(job_files.c.job == key, job_files.c.kind == kind)
        .order_by(job_files.c.name)
    )
    return [FileInfo(*row) for row in rows]
