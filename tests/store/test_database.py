import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import exc, text

from tests.support.events import Logged, LoggingJob
from trainshed_core.errors import CannotStart
from trainshed_service.errors import DiskFull, Unavailable
from trainshed_service.store.database import Database
from trainshed_service.store.events import ingest
from trainshed_service.store.events.history import latest_values
from trainshed_service.store.events.planner import IndexedDatabase
from trainshed_service.store.migrate import upgrade

COUNT = text("SELECT count(*) FROM numbers")
ADD = text("INSERT INTO numbers VALUES (1)")


@pytest.fixture
def database(shared_database):
    with shared_database.write() as connection:
        connection.execute(text("CREATE TABLE numbers (n INTEGER)"))
    yield shared_database
    with shared_database.write() as connection:
        connection.execute(text("DROP TABLE numbers"))


def test_a_read_sees_one_snapshot_and_blocks_no_write(database):
    with database.read() as reader:
        assert reader.scalar(COUNT) == 0
        with database.write() as writer:
            writer.execute(ADD)
        assert reader.scalar(COUNT) == 0
    with database.read() as reader:
        assert reader.scalar(COUNT) == 1


def test_a_faulty_statement_is_no_outage_and_undoes_its_transaction(database):
    def write():
        with database.write() as connection:
            connection.execute(ADD)
            connection.execute(text("SELECT * FROM missing"))

    with pytest.raises(exc.DBAPIError):
        write()
    with database.read() as connection:
        assert connection.scalar(COUNT) == 0


def test_writers_that_read_first_wait_their_turn(database):
    def write(_):
        with database.write() as connection:
            connection.scalar(COUNT)
            connection.execute(ADD)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(40)))
    with database.read() as connection:
        assert connection.scalar(COUNT) == 40


def test_an_sqlite_path_is_taken_literally(tmp_path):
    path = tmp_path / "my home? 100%20 #1" / "trainshed.db"
    with closing(Database(f"sqlite:///{path}")) as database:
        upgrade(database)
    assert path.exists()


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@localhost/runs",
        "postgresql://me:hunter2@localhost:port/runs",
        "me:hunter2@localhost",
        "sqlite:///:memory:",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(CannotStart, match="sqlite:////") as refusal:
        Database(url)
    assert "hunter2" not in str(refusal.value)


def test_a_full_disk_is_named_and_harms_nothing(tmp_path):
    with closing(Database(f"sqlite:///{tmp_path}/db")) as database:
        upgrade(database)
        job = LoggingJob(database)
        job.log([Logged(0)])
        with database.write() as connection:  # the pool's only connection, so the cap holds
            connection.exec_driver_sql("PRAGMA max_page_count = 1")
        with pytest.raises(DiskFull):
            job.log(Logged(iteration) for iteration in range(1, 5000))
        assert len(job.all_events()) == 1


def test_postgresql_may_go_away_and_come_back(postgres, monkeypatch):
    with closing(Database(postgres.create_database())) as database:
        upgrade(database)
        job = LoggingJob(database)
        copy = ingest.insert_columns
        try:
            with monkeypatch.context() as patch:
                patch.setattr(
                    ingest, "insert_columns", lambda *rows: postgres.stop() or copy(*rows)
                )
                with pytest.raises(Unavailable):
                    job.log([Logged(0)])
            with pytest.raises(Unavailable):
                job.page()
        finally:
            postgres.start()
        job.log([Logged(0)])
        assert len(job.all_events()) == 1


def test_the_event_stores_planner_settings_reach_no_other_query(postgres):
    show = text("SHOW enable_seqscan")
    with closing(Database(postgres.create_database())) as database:
        upgrade(database)
        job = LoggingJob(database)
        with IndexedDatabase(database).read() as connection:
            assert connection.scalar(show) == "off"
        with database.read() as connection:
            assert connection.scalar(show) == "on"
            latest_values(connection, [job.key])
            assert connection.scalar(show) == "on"


DELETE_WITH_A_FULL_TMPDIR = """
import pathlib, sys
from tests.support.api import serve_api
with serve_api(pathlib.Path(sys.argv[1])) as api:
    job = api.start()
    job.log_losses([1.0] * 20_000)
    job.print(*["a line of some length" * 5] * 20_000)
    job.finish()
    print(api.http.delete(job.path).status_code)
"""


def test_a_full_temporary_folder_is_no_concern_of_the_database(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mounting a small disk takes root")
    (tmp_path / "tmp").mkdir()
    mount = 'mount -t tmpfs -o size=4k tmpfs "$0" && TMPDIR="$0" exec "$@"'
    python = [sys.executable, "-c", DELETE_WITH_A_FULL_TMPDIR, tmp_path]
    command = ["unshare", "--mount", "sh", "-c", mount, tmp_path / "tmp", *python]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]) == "204\n"
