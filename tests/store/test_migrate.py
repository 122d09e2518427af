import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

from trainshed_core.errors import CannotStart
from trainshed_service.store.database import Database
from trainshed_service.store.migrate import HEAD, VERSION_TABLE, alembic_config, upgrade
from trainshed_service.store.tables import metadata


@pytest.fixture
def empty(database_url):
    with closing(Database(database_url)) as database:
        yield database


def test_migrations_match_the_tables(empty):
    upgrade(empty)
    with empty.read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
        for table in metadata.tables.values():  # Alembic does not compare primary keys
            stored = inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert stored == [column.name for column in table.primary_key]
        assert ScriptDirectory.from_config(alembic_config(connection)).get_current_head() == HEAD


def test_upgrades_at_the_same_time_take_turns(empty):
    with ThreadPoolExecutor() as pool:
        list(pool.map(upgrade, [empty] * 4))
    with empty.read() as connection:
        assert connection.scalars(text(f"SELECT * FROM {VERSION_TABLE}")).all() == [HEAD]


def test_a_current_database_needs_no_alembic(tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    with closing(Database(url)) as database:
        upgrade(database)
    script = (
        "import sys; from trainshed_service.store import database, migrate;"
        "migrate.upgrade(database.Database(sys.argv[1])); print('alembic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, url], text=True) == "False\n"


def test_a_newer_database_is_refused(empty):
    upgrade(empty)
    with empty.write() as connection:
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(CannotStart, match=r"newer Trainshed.*9999"):
        upgrade(empty)


def test_another_programs_database_is_refused_and_left_alone(empty):
    with empty.write() as connection:
        connection.execute(text("CREATE TABLE logs (line TEXT)"))
    with pytest.raises(CannotStart, match="database of its own"):
        upgrade(empty)
    with empty.read() as connection:
        assert inspect(connection).get_table_names() == ["logs"]


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "db").write_text("some notes\n" * 100)
    with pytest.raises(CannotStart, match="not a database"):
        upgrade(Database(f"sqlite:///{tmp_path}/db"))


def test_an_unreachable_database_is_refused_without_its_password(tmp_path):
    with pytest.raises(CannotStart, match="Cannot reach PostgreSQL") as refusal:
        upgrade(Database(f"postgres://me:hunter2@/runs?host={tmp_path}"))
    assert "hunter2" not in str(refusal.value)
