"""PostgreSQL as it is deployed: behind a pooler, and with a standby that takes over."""

from contextlib import closing

import psycopg
import pytest

from tests.support.api import problem, serve_api, until
from tests.support.databases import Postgres, find_postgres
from tests.support.events import Logged, LoggingJob
from trainshed_core.errors import CannotStart
from trainshed_service.store.database import Database
from trainshed_service.store.lock import ServiceLock
from trainshed_service.store.migrate import upgrade
from trainshed_service.store.urls import parse_url


@pytest.fixture
def pooled_url(postgres):
    with postgres.pooled(postgres.create_database()) as url:
        yield url


def ask(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else None


def set_read_only(url, value):
    ask(url, f"ALTER SYSTEM SET default_transaction_read_only = {value}")
    ask(url, "SELECT pg_reload_conf()")
    until(lambda: ask(url, "SHOW transaction_read_only") == [(value,)])


def test_a_pooler_lets_only_one_service_have_the_lock(pooled_url):
    first = ServiceLock(Database(pooled_url))
    first.acquire()
    for _ in range(3):
        with pytest.raises(CannotStart, match="Another service"):
            ServiceLock(Database(pooled_url), 0).acquire()
        first.check()
    first.release()
    second = ServiceLock(Database(pooled_url), 30)
    second.acquire()
    second.release()


def test_a_poolers_other_clients_inherit_nothing(pooled_url):
    with closing(Database(pooled_url)) as database:
        upgrade(database)
        job = LoggingJob(database)
        for iteration in range(12):  # psycopg prepares a statement that it has run five times
            job.log([Logged(iteration)])
            assert len(job.all_events()) == iteration + 1
    ours = "SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'enable|jit|tcp'"
    assert ask(pooled_url, ours) == []
    assert ask(pooled_url, "SELECT name FROM pg_prepared_statements") == []


def test_the_lock_holds_up_no_vacuum_and_outlasts_idle_timeouts(postgres):
    url = postgres.create_database()
    lock = ServiceLock(Database(f"{url}&options=-cidle_in_transaction_session_timeout%3D1000"))
    lock.acquire()
    holder = (
        "SELECT backend_xmin, backend_xid, now() - state_change > '1.1 s' FROM pg_stat_activity"
        " JOIN pg_locks USING (pid) WHERE locktype = 'advisory' AND datname = current_database()"
    )
    for _ in range(10):
        lock.check()
    assert until(lambda: [row for row in ask(url, holder) if row[2]]) == [(None, None, True)]
    lock.release()


def test_a_read_only_primary_is_an_outage_until_a_listed_host_takes_over(postgres, tmp_path):
    old = Postgres(find_postgres())
    try:
        new_url = postgres.create_database()
        name = parse_url(new_url).database
        old.create_database()
        admin_url = f"postgresql://postgres@/postgres?host={old.folder}"
        if name != "test0":
            ask(admin_url, f"CREATE DATABASE {name}")
        with closing(Database(new_url)) as replica:
            upgrade(replica)
        hosts = ",".join(f"{server.folder}:5432".replace("/", "%2F") for server in (old, postgres))
        with serve_api(tmp_path, database_url=f"postgresql://postgres@{hosts}/{name}") as api:
            lock = ServiceLock(api.store.database)
            lock.acquire()
            job_id = api.submit()
            assert ask(new_url, "SELECT id FROM jobs") == []

            set_read_only(admin_url, "on")
            refusal = problem(api.http.post(f"/v1/jobs/{job_id}/cancel"), 503)
            assert "read-only" in refusal["detail"]
            job_id = api.submit()
            assert ask(new_url, "SELECT id FROM jobs") == [(job_id,)]
            lock.check()
            with pytest.raises(CannotStart, match="Another service"):
                ServiceLock(Database(new_url), 0).acquire()
            lock.release()
    finally:
        old.remove()


def test_a_service_whose_database_is_read_only_still_reads_but_is_not_ready(postgres, tmp_path):
    url = postgres.create_database()
    with serve_api(tmp_path, database_url=url) as api:
        job_id = api.submit()
        assert api.http.get("/readyz").status_code == 200
    read_only = f"{url}&options=-cdefault_transaction_read_only%3Don"
    with serve_api(tmp_path, database_url=read_only) as api:
        assert "read-only" in problem(api.http.get("/readyz"), 503)["detail"]
        problem(api.http.post("/v1/uploads", content=b"rows"), 503)
        assert api.http.get(f"/v1/jobs/{job_id}").json()["state"] == "queued"
        assert api.stored_files() == []


@pytest.mark.parametrize(
    ("url", "hosts", "ports"),
    [
        ("postgresql://me:p,w@one:5432,two:5433/runs", "one,two", "5432,5433"),
        ("postgres://me:p,w@one,[::1]:5433/runs?sslmode=require", "one,::1", ",5433"),
        ("postgresql://me:p,w@/runs?host=one,two&port=1,2", "one,two", "1,2"),
    ],
)
def test_a_url_may_list_hosts_as_libpq_does(url, hosts, ports):
    parsed = parse_url(url)
    assert (parsed.password, parsed.database) == ("p,w", "runs")
    assert (parsed.query["host"], parsed.query["port"]) == (hosts, ports)
    assert parsed.query["target_session_attrs"] == "read-write"
    assert "p,w" not in str(Database(url))
