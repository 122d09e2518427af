"""Notes of stored paths that a crash could leave without a row.

Files and rows cannot change in one transaction. So a path is noted before its files are written,
or as its row is dropped, and the note stays until the path has a row or no files. Only noted paths
are ever removed for lack of a row: any other may belong to another database, or to a newer state
of this one.
"""

from collections.abc import Sequence

from sqlalchemy import Connection, delete, insert, select

from trainshed_service import layout
from trainshed_service.store.database import Database
from trainshed_service.store.tables.jobs import jobs, leftovers, uploads

_OWNERS = {layout.JOBS: jobs.c.id, layout.UPLOADS: uploads.c.sha256}


def note_ended_job(connection: Connection, job_id: str) -> None:
    """For a job that may have files with no row, and no further attempt to remove them."""
    path = layout.job(job_id)
    connection.execute(delete(leftovers).where(leftovers.c.path == path))
    connection.execute(insert(leftovers), {"path": path})


def note_paths(database: Database, connection: Connection, paths: Sequence[str]) -> None:
    if paths:
        statement = database.insert(leftovers).on_conflict_do_nothing()
        connection.execute(statement, [{"path": path} for path in paths])


class LeftoverStore:
    """Each path is that of an upload, or lies in a job's folder."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def note(self, path: str) -> None:
        with self._database.write() as connection:
            note_paths(self._database, connection, [path])

    def forget(self, path: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(leftovers).where(leftovers.c.path == path))

    def noted(self) -> list[str]:
        with self._database.read() as connection:
            return list(connection.scalars(select(leftovers.c.path)))

    def is_owned(self, path: str) -> bool:
        """Whether the upload or job has its row."""
        with self._database.read() as connection:
            return _is_owned(connection, path)

    def is_known(self, path: str) -> bool:
        """Whether the path has a row or a note."""
        with self._database.read() as connection:
            note = connection.scalar(select(leftovers.c.path).where(leftovers.c.path == path))
            return note is not None or _is_owned(connection, path)

    def owned_names(self, folder: str) -> set[str]:
        """The names in the folder of jobs, or in that of uploads, that have a row."""
        with self._database.read() as connection:
            return set(connection.scalars(select(_OWNERS[folder])))


def _is_owned(connection: Connection, path: str) -> bool:
    folder, name, *_ = path.split("/")
    return connection.scalar(select(_OWNERS[folder]).where(_OWNERS[folder] == name)) is not None
