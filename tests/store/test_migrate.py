import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

from tests.support.released import RELEASED, rows_of
from trainshed_core.errors import CannotStart
from trainshed_service.store.database import Database
from trainshed_service.store.migrate import (
    HEAD,
    VERSION_TABLE,
    alembic_config,
    schema_transaction,
    upgrade,
)
from trainshed_service.store.store import Store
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


@pytest.mark.parametrize("release", RELEASED, ids=str)
def test_an_upgrade_keeps_all_that_a_release_stored(release, empty):
    release.load(empty)
    before = rows_of(empty)
    assert before["events"]
    for job in before["jobs"]:
        job.pop("prefer_best", None)  # The job's config now says which checkpoint is its model.
    upgrade(empty)
    for table, rows in rows_of(empty, like=before).items():
        assert [row for row in before[table] if row not in rows] == [], table

    store = Store(empty)
    paused, finished = store.jobs.page().jobs
    assert (paused.state, finished.state) == ("paused", "succeeded")
    assert store.history.history(finished.id).iteration == list(range(120))
    assert store.logs.page(finished.id).lines
    assert store.checkpoints.of(paused.id)
    last = store.checkpoints.of(finished.id)[-1].iteration
    artifacts = store.files.of(finished.id, "artifacts")
    assert store.files.of_checkpoint(finished.id, last) == artifacts != []
    assert store.jobs.resume(paused.id).state == "queued"


@pytest.mark.parametrize("release", RELEASED, ids=str)
def test_a_deleted_jobs_key_is_not_used_again_after_an_upgrade(release, empty):
    """A rebuild of `jobs` on SQLite drops AUTOINCREMENT unless it is given as a table option."""
    release.load(empty)
    upgrade(empty)
    jobs, newest_key = Store(empty).jobs, text("SELECT max(key) FROM jobs")
    newest = jobs.page().jobs[0]
    with empty.read() as connection:
        key = connection.scalar(newest_key)
    jobs.cancel(newest.id)
    jobs.delete(newest.id)
    jobs.create("jnew", newest.config)
    with empty.read() as connection:
        assert connection.scalar(newest_key) > key


def test_a_migration_may_rebuild_a_table_that_others_refer_to(tmp_path):
    with closing(Database(f"sqlite:///{tmp_path}/db")) as database:
        RELEASED[0].load(database)
        before = rows_of(database)
        with schema_transaction(database) as connection:
            operations = Operations(MigrationContext.configure(connection))
            with operations.batch_alter_table("jobs", recreate="always") as batch:
                batch.alter_column("reason", nullable=True)
        assert rows_of(database) == before

        with pytest.raises(CannotStart, match="nothing was"), schema_transaction(database) as c:
            c.execute(text("DELETE FROM jobs"))
        assert rows_of(database) == before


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
