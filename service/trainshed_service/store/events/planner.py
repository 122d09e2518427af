"""Keeps PostgreSQL's planner on the indexes, for the queries of events and logs alone.

Their tables grow faster than their statistics, so the planner would scan a whole table that it
believes to be small. The settings end with the transaction: a pooler's other clients see none.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection

from trainshed_service.store.database import Database

_SETTINGS = ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit")


class IndexedDatabase:
    """The transactions of a `Database`, with the settings in force throughout."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.is_sqlite = database.is_sqlite

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self._database.read() as connection:
            _set_local(connection, "off")
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._database.write() as connection:
            _set_local(connection, "off")
            yield connection


@contextmanager
def index_scans(connection: Connection) -> Iterator[None]:
    """Apply the settings to a block within another store's transaction."""
    _set_local(connection, "off")
    yield
    _set_local(connection, "DEFAULT")


def _set_local(connection: Connection, value: str) -> None:
    if connection.dialect.name == "postgresql":
        driver: Any = connection.connection.driver_connection
        driver.execute("; ".join(f"SET LOCAL {name} = {value}" for name in _SETTINGS))
