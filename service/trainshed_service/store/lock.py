"""The lock that lets only one service use a database."""

import fcntl
import os
import time
import weakref
from contextlib import suppress

from sqlalchemy import Connection, text

from trainshed_core.errors import CannotStart
from trainshed_service.errors import Unavailable
from trainshed_service.store.database import Database

_ADVISORY_KEY = int.from_bytes(b"trnshed0")
_SESSION = text("SELECT pid, backend_start FROM pg_stat_activity WHERE pid = pg_backend_pid()")
_END_SESSION = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    " WHERE pid = :pid AND backend_start = :backend_start"
)


class ServiceLock:
    """A lock on a file beside an SQLite database, or an advisory lock in PostgreSQL.

    The system frees either when the process dies. `patience_seconds` gives it time to do so for a
    service that has just been killed.
    """

    def __init__(self, database: Database, patience_seconds: float = 2) -> None:
        self._database = database
        self._patience_seconds = patience_seconds
        self._descriptor: int | None = None
        self._connection: Connection | None = None
        self._session: dict[str, object] | None = None
        _locks.add(self)

    def acquire(self) -> None:
        try:
            self._take()
        except (Unavailable, OSError) as error:
            raise CannotStart(f"{error}. Check the database URL and the home folder.") from None

    def check(self) -> None:
        """Call it every few seconds: PostgreSQL forgets the lock when it restarts."""
        if self._database.is_sqlite:
            return
        if self._connection is not None:
            with suppress(Unavailable), self._database.explaining_errors():
                self._connection.exec_driver_sql("SELECT 1")
                return
        self.release()
        with suppress(Unavailable):
            self._take()

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.invalidate()  # closes it without a word to a server that may be gone
            connection.close()
        elif descriptor is not None:
            os.close(descriptor)

    def _take(self) -> None:
        try_once = self._try_file if self._database.is_sqlite else self._try_advisory
        deadline = time.monotonic() + self._patience_seconds
        try:
            while not try_once():
                if time.monotonic() >= deadline:
                    raise CannotStart(
                        f"Another service already uses {self._database}. Stop it first, or give "
                        "this one its own --home or --database-url."
                    )
                time.sleep(0.05)
        except BaseException:
            self.release()
            raise

    def _try_file(self) -> bool:
        if self._descriptor is None:
            path = self._database.path.resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _try_advisory(self) -> bool:
        with self._database.explaining_errors():
            if self._connection is None:
                self._connection = self._database.connect()
                self._descriptor = self._connection.connection.fileno()
                if self._session:
                    # After a network fault, our own last session may still hold the lock.
                    self._connection.execute(_END_SESSION, self._session)
                self._session = self._connection.execute(_SESSION).one()._asdict()
            return bool(
                self._connection.scalar(text(f"SELECT pg_try_advisory_lock({_ADVISORY_KEY})"))
            )

    def _disown(self) -> None:
        """Let go of a forked child's copy of the descriptor, which would outlive its parent's."""
        if self._descriptor is not None:
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, self._descriptor, inheritable=False)
            os.close(nothing)


_locks: weakref.WeakSet[ServiceLock] = weakref.WeakSet()


def _disown_all() -> None:
    for lock in _locks:
        lock._disown()


os.register_at_fork(after_in_child=_disown_all)
