"""The lock that lets only one service use a database."""

import os
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, text

from trainshed_core.errors import CannotStart
from trainshed_core.file_lock import FileLock
from trainshed_service.errors import Unavailable
from trainshed_service.store.database import Database

_ADVISORY_KEY = int.from_bytes(b"trnshed0")
# Statements without parameters leave no snapshot behind, so the transaction holds up no vacuum.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_LIFT_TIMEOUTS = (
    "SELECT set_config(name, '0', true) FROM pg_settings"
    " WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')"
)
_TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({_ADVISORY_KEY})"
_IS_READ_ONLY = (
    "SELECT pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean"
)
_TRANSACTION = text("SELECT pid, xact_start FROM pg_stat_activity WHERE pid = pg_backend_pid()")
_END_TRANSACTION = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    " WHERE pid = :pid AND xact_start = :xact_start"
)


class ServiceLock:
    """A lock on a file beside an SQLite database, or an advisory lock in PostgreSQL.

    The latter belongs to a transaction that stays open. A session's lock would not do: a pooler
    lends one session to many clients, and each of them would have it.

    The system frees either when the process dies. `patience_seconds` gives it time to do so for a
    service that has just been killed.
    """

    def __init__(self, database: Database, patience_seconds: float = 2) -> None:
        self._database = database
        self._patience_seconds = patience_seconds
        self._file = (
            FileLock(Path(f"{database.path.resolve()}.lock")) if database.is_sqlite else None
        )
        self._connection: Connection | None = None
        self._socket: int | None = None
        self._transaction: dict[str, object] | None = None
        _locks.add(self)

    def acquire(self) -> None:
        """Raises `CannotStart` if another service has the database, or it cannot be reached."""
        try:
            if self._file is None:
                return self._take_advisory()
            self._database.path.resolve().parent.mkdir(parents=True, exist_ok=True)
            if not self._file.acquire(self._patience_seconds):
                raise self._taken()
        except (Unavailable, OSError) as error:
            raise CannotStart(f"{error}. Check the database URL and the home folder.") from None

    def check(self) -> None:
        """Call it every few seconds. Raises `CannotStart` if another service has taken over.

        It takes the lock again after PostgreSQL has restarted, or on a new primary.
        """
        if self._file:
            if self._file.is_lost():
                raise self._taken()
            return
        if self._connection is not None:
            with suppress(Unavailable), self._database.explaining_errors():
                if not self._connection.exec_driver_sql(_IS_READ_ONLY).scalar():
                    return
        self.release()
        with suppress(Unavailable):
            self._take_advisory()

    def release(self) -> None:
        connection, self._connection, self._socket = self._connection, None, None
        if connection is not None:
            connection.invalidate()  # closes it without a word to a server that may be gone
            connection.close()
        if self._file:
            self._file.release()

    def _take_advisory(self) -> None:
        deadline = time.monotonic() + self._patience_seconds
        try:
            with self._database.explaining_errors():
                connection = self._begin()
                while not connection.exec_driver_sql(_TRY_LOCK).scalar():
                    if time.monotonic() >= deadline:
                        raise self._taken()
                    time.sleep(0.05)
        except BaseException:
            self.release()
            raise

    def _begin(self) -> Connection:
        connection = self._connection = self._database.connect()
        driver: Any = connection.connection.dbapi_connection
        driver.prepare_threshold, self._socket = None, driver.fileno()
        connection.exec_driver_sql(_BEGIN)
        connection.exec_driver_sql(_LIFT_TIMEOUTS)
        if self._transaction:  # After a network fault, our own last one may still hold the lock.
            connection.execute(_END_TRANSACTION, self._transaction)
        self._transaction = connection.execute(_TRANSACTION).one()._asdict()
        return connection

    def _taken(self) -> CannotStart:
        host = self._file and self._file.other_host()
        return CannotStart(
            f"Another service{f', on {host},' if host else ''} already uses {self._database}. Stop "
            "it first, or give this one its own --home or --database-url."
        )

    def _close_in_child(self) -> None:
        """Drop a forked child's copy of the descriptor, which would keep the lock held."""
        descriptor = self._file.descriptor if self._file else self._socket
        if descriptor is not None:
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, descriptor, inheritable=False)
            os.close(nothing)


_locks: weakref.WeakSet[ServiceLock] = weakref.WeakSet()


def _close_all_in_child() -> None:
    for lock in _locks:
        lock._close_in_child()


os.register_at_fork(after_in_child=_close_all_in_child)
