"""Connections and transactions, alike on SQLite and PostgreSQL."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Table, create_engine, event, exc
from sqlalchemy.dialects import postgresql, sqlite

from trainshed_core.file_lock import is_network_folder
from trainshed_service.errors import DiskFull, ServiceError, Unavailable
from trainshed_service.store.urls import parse_url

_SQLITE_SETUP = (
    "PRAGMA foreign_keys = ON",
    "PRAGMA journal_size_limit = 67108864",
    "PRAGMA secure_delete = FAST",
    # Otherwise a large DELETE needs room in TMPDIR, and reports its lack as a full database.
    "PRAGMA temp_store = MEMORY",
)
# So that the locks of a service whose machine vanished are freed within a minute.
_POSTGRESQL_KEEPALIVES = (
    "SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4"
)
_BUSY_SECONDS = 60
_RESERVE_BYTES = 8 * 2**20
_SQLITE_UNAVAILABLE = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR)
_POSTGRESQL_DISK_FULL = "53100"
_POSTGRESQL_READ_ONLY = "25006"
# Lost connections, deadlocks, exhausted resources, and a server that is starting or stopping.
_POSTGRESQL_UNAVAILABLE = ("08", "40", "53", "57")


class Database:
    """One process's pools of connections. Any thread may use it."""

    def __init__(self, url: str) -> None:
        self._url = parse_url(url)
        self.is_sqlite = self._url.get_backend_name() == "sqlite"
        # Readers have a pool of their own, so that writers waiting for a lock cannot starve them.
        self._reader = self._create_engine(pool_size=10, isolation_level="REPEATABLE READ")
        self._writer = self._create_engine(pool_size=4, isolation_level="READ COMMITTED")
        self.driver_error: type[Exception] = self._writer.dialect.loaded_dbapi.Error

    def __str__(self) -> str:
        """Where the database is, without any secret."""
        if self.is_sqlite:
            return str(self.path)
        host = self._url.host or self._url.query.get("host", "localhost")
        port = f":{self._url.port}" if self._url.port else ""
        return f"PostgreSQL database {self._url.database!r} on {host}{port}"

    @property
    def path(self) -> Path:
        """The file of an SQLite database."""
        return Path(str(self._url.database))

    @cached_property
    def is_on_network(self) -> bool:
        """Whether it is an SQLite file that other machines may open too, as on NFS."""
        return self.is_sqlite and is_network_folder(self.path.resolve().parent)

    def read(self) -> AbstractContextManager[Connection]:
        """A transaction that sees one snapshot. It blocks writers only if `is_on_network`."""
        return self._transaction(self._reader, "BEGIN")

    def write(self) -> AbstractContextManager[Connection]:
        """A transaction that commits unless its block raises. SQLite runs one at a time."""
        return self._transaction(self._writer, "BEGIN IMMEDIATE")

    def ping(self) -> None:
        """Raise `Unavailable` if the database does not answer, or is a read-only PostgreSQL."""
        with self.read() as connection:
            if not self.is_sqlite:
                connection.exec_driver_sql("SELECT FROM jobs WHERE false FOR UPDATE")

    def connect(self) -> Connection:
        """A connection outside the pools, in autocommit mode, which the caller closes."""
        with self.explaining_errors():
            connection = self._writer.connect().execution_options(isolation_level="AUTOCOMMIT")
            connection.detach()
            return connection

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An INSERT that has this database's `on_conflict_*` methods."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def keep_reserve(self) -> None:
        """Set some of SQLite's disk aside, which the first write to find it full gives back.

        That leaves room to record why jobs failed, and to delete some.
        """
        wanted = self.is_sqlite and not self._reserve.exists()
        if wanted and shutil.disk_usage(self.path.parent).free > 4 * _RESERVE_BYTES:
            with self._reserve.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)

    @property
    def _reserve(self) -> Path:
        return Path(f"{self.path}.reserve")

    def close(self) -> None:
        """Drop the pooled connections. A later transaction opens a new one."""
        self._reader.dispose()
        self._writer.dispose()

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Raise `Unavailable` or `DiskFull` where the fault is not the statement's."""
        try:
            yield
        except exc.TimeoutError:
            raise Unavailable(f"All connections to {self} are busy; try again.") from None
        except (exc.DBAPIError, self.driver_error) as error:
            if explained := self._explain(error):
                raise explained from None
            raise

    def _explain(self, error: Exception) -> ServiceError | None:
        cause = getattr(error, "orig", error)
        if self.is_sqlite:
            code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
            full, unavailable = code == sqlite3.SQLITE_FULL, code in _SQLITE_UNAVAILABLE
            read_only = code == sqlite3.SQLITE_READONLY
        else:
            state = cause.sqlstate  # type: ignore[union-attr]
            full, read_only = state == _POSTGRESQL_DISK_FULL, state == _POSTGRESQL_READ_ONLY
            unavailable = getattr(error, "connection_invalidated", False) or (
                state.startswith(_POSTGRESQL_UNAVAILABLE)
                if state
                else isinstance(cause, self._writer.dialect.loaded_dbapi.OperationalError)
            )
        if full:
            if self.is_sqlite:
                self._reserve.unlink(missing_ok=True)
            return DiskFull(f"The disk of {self} is full; free some space or delete old jobs.")
        if read_only:
            self.close()  # After a failover, only a new connection finds the new primary.
            return Unavailable(
                f"Cannot write to {self}: it is read-only; try again once it is not."
            )
        if unavailable:
            reason = str(cause).strip().partition("\n")[0]
            return Unavailable(f"Cannot reach {self}: {reason}")
        return None

    @contextmanager
    def _transaction(self, engine: Engine, sqlite_begin: str) -> Iterator[Connection]:
        with self.explaining_errors(), engine.begin() as connection:
            if self.is_sqlite:
                driver: Any = connection.connection.driver_connection
                driver.execute(sqlite_begin)
            yield connection

    def _create_engine(self, pool_size: int, isolation_level: str) -> Engine:
        options: dict[str, Any] = (
            # sqlite3 would begin no transaction before a SELECT or DDL, so we begin them all.
            {"connect_args": {"timeout": _BUSY_SECONDS, "isolation_level": None}}
            if self.is_sqlite
            else {"pool_pre_ping": True, "isolation_level": isolation_level}
        )
        engine = create_engine(
            self._url, pool_size=pool_size, max_overflow=8, hide_parameters=True, **options
        )
        event.listen(
            engine, "connect", self._set_up_sqlite if self.is_sqlite else _set_up_postgresql
        )
        return engine

    def _set_up_sqlite(self, connection: sqlite3.Connection, _record: object) -> None:
        for statement in _SQLITE_SETUP:
            connection.execute(statement)
        # With a write-ahead log, a killed process loses no commit, and a power cut only the last
        # ones. A rollback journal needs every sync to stay whole.
        connection.execute(f"PRAGMA synchronous = {'FULL' if self.is_on_network else 'NORMAL'}")


def _set_up_postgresql(connection: Any, _record: object) -> None:
    """Leave no session state behind a pooler, whose sessions pass from client to client."""
    [server_pid] = connection.execute("SELECT pg_backend_pid()").fetchone()
    if server_pid == connection.info.backend_pid:  # A pooler makes up the number that it announces.
        connection.execute(_POSTGRESQL_KEEPALIVES)
    else:
        connection.prepare_threshold = None
    connection.commit()
