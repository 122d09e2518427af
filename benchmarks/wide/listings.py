"""Long lists, and starting up."""

import sqlite3
from contextlib import closing
from pathlib import Path

from benchmarks.options import ROOT
from benchmarks.wide.bench import Bench, expect
from benchmarks.workloads import CODE, ONE_DEVICE, TINY, factory
from trainshed_service.store.jobs import new_job_id

LINES_PER_UPDATE = 1000


def logs(bench: Bench) -> None:
    lines = bench.size(100_000)
    listeners = [
        {"type": "loss_monitor", "print_every": 0},
        factory("Chatter", lines=LINES_PER_UPDATE),
    ]
    job = {"iterations": lines // LINES_PER_UPDATE, "listeners": listeners}
    with bench.measure("log: a job prints", f"{lines:,} lines", bench.http):
        job_id = bench.http.finish(TINY | ONE_DEVICE | CODE | job)
    for way in bench.ways:
        with bench.measure("log: read it all", f"{lines:,} lines", way):
            found = way.count_log_lines(job_id)
        expect("log lines", found, lines + 1)  # The job also prints the task that it infers.


def jobs(bench: Bench) -> None:
    """One job really runs. While the service is stopped, its rows are copied to make the rest."""
    service, count = bench.service, bench.size(1000)
    label, size = f"list-of-{count}", f"{count:,} jobs"
    job_id = bench.http.finish(TINY | {"iterations": 2, "labels": {label: "yes"}})
    service.stop()
    try:
        _copy_job(service.home / "trainshed.db", job_id, count - 1)
    finally:
        with bench.measure("service start-up, until ready", size, None):
            service.start()
    for way in bench.ways:
        with bench.measure("list every job", size, way):
            found = way.count_jobs(label)
        expect("jobs", found, count)
    with bench.measure("list the newest page", size, bench.http):
        service.get("/v1/jobs")
    with bench.measure("search for a name that no job has", size, bench.http):
        service.get("/v1/jobs", search="no such name")


def _copy_job(file: Path, job_id: str, copies: int) -> None:
    """With all that a listing reads: the labels, and the events that give the latest values."""
    with closing(sqlite3.connect(file)) as database, database:
        database.row_factory = sqlite3.Row

        def rows(table: str, column: str, value: object) -> list[sqlite3.Row]:
            query = f'SELECT * FROM {table} WHERE "{column}" = ?'
            return database.execute(query, [value]).fetchall()

        def copy(table: str, row: sqlite3.Row, **changes: object) -> int | None:
            values = list((dict(row) | changes).values())
            statement = f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})"
            return database.execute(statement, values).lastrowid

        (job,) = rows("jobs", "id", job_id)
        for _ in range(copies):
            key = copy("jobs", job, key=None, id=new_job_id())
            for label in rows("job_labels", "job", job["key"]):
                copy("job_labels", label, job=key)
            for track in rows("tracks", "job", job["key"]):
                track_id = copy("tracks", track, id=None, job=key)
                for event in rows("track_events", "track", track["id"]):
                    copy("track_events", event, track=track_id)


def cold_run(bench: Bench) -> None:
    """It starts a service of its own in a new home, and stops it."""
    epochs = 1 if bench.quick else 20 * bench.scale
    config = ROOT / "examples" / "digits" / "config.yaml"
    with bench.measure("`trainshed run` of digits, cold", f"{epochs} epochs", bench.command_line):
        bench.command_line.call("run", config, "--set", f"epochs={epochs}", alone=True)
