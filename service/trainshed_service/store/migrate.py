"""Creating and upgrading the schema."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import TYPE_CHECKING

from sqlalchemy import Connection, exc, inspect, text

from trainshed_core.errors import CannotStart
from trainshed_service.errors import DiskFull, Unavailable
from trainshed_service.store.database import Database

if TYPE_CHECKING:
    from alembic.config import Config

_SCRIPTS = files("trainshed_migrations.versions").iterdir()
HEAD = max(script.name[:4] for script in _SCRIPTS if script.name[:4].isdigit())
"""The newest revision, from the files' names, so that an ordinary start need not load Alembic."""
VERSION_TABLE = "trainshed_version"

_ADVISORY_KEY = int.from_bytes(b"trnshed1")


def upgrade(database: Database) -> None:
    """Bring the schema up to date, in one transaction. Several processes may call it at once."""
    try:
        if database.is_sqlite:
            database.path.parent.mkdir(parents=True, exist_ok=True)
            # A write-ahead log is indexed in shared memory, which no network file system shares.
            journal = "DELETE" if database.is_on_network else "WAL"
            with database.connect() as connection, database.explaining_errors():
                connection.exec_driver_sql(f"PRAGMA journal_mode = {journal}")
        with database.read() as connection:
            if _revision(connection) == HEAD:
                return
        with schema_transaction(database) as connection:
            _migrate(database, connection)
    except (Unavailable, DiskFull) as error:
        raise CannotStart(str(error)) from None
    except (exc.DBAPIError, database.driver_error, OSError) as error:
        reason = str(getattr(error, "orig", error)).partition("\n")[0]
        raise CannotStart(
            f"Cannot set up {database}: {reason}. Give Trainshed a database of its own that it "
            "may write to."
        ) from None


@contextmanager
def schema_transaction(database: Database) -> Iterator[Connection]:
    """A transaction in which migrations may rebuild tables. Only one runs at a time."""
    if not database.is_sqlite:
        with database.write() as connection:
            connection.execute(text(f"SELECT pg_advisory_xact_lock({_ADVISORY_KEY})"))
            yield connection
        return
    with database.connect() as connection, database.explaining_errors():
        # Alembic's batch mode copies a table, drops it and renames the copy. With foreign keys on,
        # the drop would delete every row that refers to it; the rename would trip over the view.
        connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
        connection.exec_driver_sql("PRAGMA legacy_alter_table = ON")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield connection  # Closing the connection rolls back.
        if orphan := connection.exec_driver_sql("PRAGMA foreign_key_check").first():
            raise CannotStart(
                f"Upgrading {database} would leave a row of {orphan.table} without its row of "
                f"{orphan.parent}, so nothing was changed. Restore the database from a backup."
            )
        connection.exec_driver_sql("COMMIT")


def alembic_config(connection: Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", "trainshed_migrations:")
    return config


def _migrate(database: Database, connection: Connection) -> None:
    from alembic import command
    from alembic.script import ScriptDirectory

    config = alembic_config(connection)
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    revision = _revision(connection)
    if revision is not None and revision not in known:
        raise CannotStart(
            f"A newer Trainshed wrote {database}: its schema is version {revision}, and this "
            f"release knows up to {HEAD}. Upgrade Trainshed, or use another database."
        )
    command.upgrade(config, "head")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return revision
