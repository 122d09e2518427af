"""The databases of earlier releases, from the home folders in `tests/fixtures/homes`."""

import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from alembic import command
from sqlalchemy import MetaData, inspect, text

from trainshed_service.store.database import Database
from trainshed_service.store.migrate import VERSION_TABLE, alembic_config


@dataclass(frozen=True)
class Release:
    home: Path

    def __str__(self):
        return self.home.name

    def load(self, database):
        """Give an empty database of either kind this release's schema and rows."""
        if database.is_sqlite:
            shutil.copyfile(self.home / "trainshed.db", database.path)
            return
        with TemporaryDirectory() as folder, closing(Database(f"sqlite:///{folder}/db")) as old:
            self.load(old)
            with old.read() as source, database.write() as target:
                _copy(source, target)


def _copy(source, target):
    revision = source.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    command.upgrade(alembic_config(target), revision)
    schema = MetaData()
    schema.reflect(source)
    for table in schema.sorted_tables:
        rows = source.execute(table.select()).mappings().all()
        if rows and table.name != VERSION_TABLE:
            for column in table.c:
                column.type.none_as_null = True  # Reflection forgets this of JSON columns.
            target.execute(table.delete())  # A migration may have put a first row there.
            target.execute(table.insert(), rows)
    for table, key in (("jobs", "key"), ("tracks", "id")):
        target.execute(text(f"SELECT setval('{table}_{key}_seq', max({key})) FROM {table}"))


def rows_of(database, like=None):
    """The rows of each table and view; with `like`, an earlier result, only its columns."""
    with database.read() as connection:
        schema = inspect(connection)
        names = like or {*schema.get_table_names(), *schema.get_view_names()} - {VERSION_TABLE}
        found = {}
        for name in names:
            columns = ", ".join(f'"{c}"' for c in like[name][0]) if like and like[name] else "*"
            rows = connection.execute(text(f"SELECT {columns} FROM {name}")).mappings()
            found[name] = [dict(row) for row in rows]
        return found


RELEASED = [Release(h) for h in sorted((Path(__file__).parents[1] / "fixtures/homes").iterdir())]
