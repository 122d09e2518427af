import json
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from sqlalchemy import func, select, text

from tests.support.events import Logged, LoggingJob, Poller, pack, pack_losses
from trainshed_core.at import Frame, Operation
from trainshed_core.events import LogBatch
from trainshed_core.schemas.events import EventPage
from trainshed_service.errors import Conflict, Invalid, NotFound, Superseded, TooLarge
from trainshed_service.store.database import Database
from trainshed_service.store.events import ingest
from trainshed_service.store.events import store as events
from trainshed_service.store.logs import LogStore
from trainshed_service.store.migrate import upgrade
from trainshed_service.store.tables import metadata

VALIDATION = Operation.TRAINING_VALIDATION


@pytest.fixture
def job(logging_job):
    return logging_job


def losses(*span):
    return [Logged(iteration, value=iteration) for iteration in range(*span)]


def places(found):
    return [(event["attempt"], event["at"]["iteration"]) for event in found]


def test_an_event_comes_back_as_it_was_logged(job):
    frame = Frame("micro_batch", 3, Frame("validation", 1))
    job.log(
        [Logged(12, 0.31, 64, epoch=2), Logged(12, 1e-300, 0, "é/<b>", VALIDATION, 2, frame)], 1
    )
    page = job.events.page(job.id).json()
    at = {"epoch": 2, "iteration": 12, "rank": 1, "thread": 9640}
    assert json.loads(page)["events"][0] == {
        "name": "loss",
        "value": 0.31,
        "weight": 64,
        "attempt": 0,
        "time": "2027-01-02T15:04:00.135Z",
        "at": {**at, "frame": None, "operation": "training"},
    }
    parsed = EventPage.model_validate_json(page)
    assert json.loads(parsed.model_dump_json()) == json.loads(page)
    second = parsed.events[1]
    assert (second.name, second.value, second.at.frame) == ("é/<b>", 1e-300, frame)


def test_values_that_are_not_finite_travel_as_text(job):
    job.log(Logged(0, value) for value in (math.nan, math.inf, -math.inf))
    assert [event["value"] for event in job.all_events()] == ["NaN", "Infinity", "-Infinity"]


def test_a_name_that_sql_cannot_hold_is_cleaned(job):
    job.log([Logged(0, name="a\0"), Logged(1, name="a\ud800")])
    assert [event["name"] for event in job.all_events(name="a\0")] == ["a\ufffd"] * 2


def test_repeated_and_regrouped_batches_are_stored_once(job):
    for spans in ([(0, 3)], [(0, 3)], [(0, 2), (2, 5), (4, 6)], [(1, 2)], [], [(6, 6)], [(0, 8)]):
        job.events.append(job.id, 0, 0, [pack(span[0], losses(*span)) for span in spans])
    assert [event["value"] for event in job.all_events()] == list(range(8))


def test_ranks_that_append_at_once_lose_nothing_to_a_poller(job):
    def send(rank):
        for first in range(0, 600, 40):
            job.events.append(job.id, 0, rank, [pack(first, losses(first, first + 40))])

    poller = Poller(job)
    with ThreadPoolExecutor() as pool:
        sending = [pool.submit(send, rank) for rank in range(3)]
        while not all(future.done() for future in sending):
            poller.poll()
    for rank, future in enumerate(sending):
        future.result()
        own = [event["value"] for event in poller.catch_up() if event["at"]["rank"] == rank]
        assert own == list(range(600))


@pytest.mark.parametrize("change", [{"attempt": 1}, {"state": "cancelled"}])
def test_an_attempt_that_lost_its_job_stores_nothing(job, change):
    job.set(**change)
    with pytest.raises(Superseded):
        job.log(losses(3))
    assert job.all_events(attempt=0) == []


def test_one_series_too_many_is_refused_with_its_whole_batch(job, monkeypatch):
    monkeypatch.setattr(ingest, "MAX_SERIES", 2)
    job.log([Logged(0, name="a"), Logged(0, name="b")])
    job.log([Logged(0, name="a")], rank=1)
    with pytest.raises(TooLarge, match="more than 2 series"):
        job.log([Logged(1, name="a"), Logged(1, name="c")])
    assert len(job.all_events()) == 3


def test_filters_and_limits(job):
    for rank in (0, 1):
        job.log((Logged(i, i, epoch=i // 400) for i in range(1000)), rank)
    job.log([Logged(999, -1, operation=VALIDATION, epoch=2), Logged(999, -2, name="x", epoch=2)])

    def values(**filters):
        return [event["value"] for event in job.all_events(limit=150, **filters)]

    assert values(rank=1, epoch=1) == list(range(400, 800))
    assert values(operation=VALIDATION) == [-1]
    assert values(name="x") == [-2]
    assert values(name="loss", operation=Operation.TRAINING) == list(range(1000)) * 2
    assert values(rank=10**30) == values(epoch=-(10**30)) == values(name="' OR ''='") == []
    assert [job.page(rank=1, limit=limit)["more"] for limit in (999, 1000)] == [True, False]


def test_a_cursor_must_be_one_of_this_jobs(job):
    other = LoggingJob(job.database)
    for cursor in ("x", "\0", other.page()["cursor"], f"e{job.key}.1.0.0.0", f"e{job.key}.0.1.0.0"):
        with pytest.raises(Invalid, match="after"):
            job.page(after=cursor)
    with pytest.raises(NotFound):
        job.events.page("missing")


def test_a_restart_hides_what_followed_the_checkpoint(job):
    job.log(losses(3))
    keep = job.checkpoint()
    job.log(losses(3, 5))
    job.restart(keep)
    job.log(losses(3, 4))
    job.events.rewind(job.id, 1, keep)  # again, which changes nothing
    assert places(job.all_events()) == [(0, 0), (0, 1), (0, 2), (1, 3)]
    assert places(job.all_events(attempt=0)) == [(0, iteration) for iteration in range(5)]


def test_a_rewind_reaches_every_poller_and_resends_its_iteration(job):
    job.log(losses(3))
    keep = job.checkpoint()
    job.log([Logged(2, operation=VALIDATION), *losses(3, 5)])
    cursor = job.page()["cursor"]
    job.restart(keep)
    rewind = {"attempt": 1, "iteration": 2}
    assert job.page(after=cursor, name="never logged")["rewind"] == rewind
    page = job.page(after=cursor)
    assert (page["rewind"], page["events"], page["more"]) == (rewind, [], True)
    page = job.page(after=page["cursor"])
    assert (page["rewind"], places(page["events"]), page["more"]) == (None, [(0, 2)], False)
    assert job.page()["rewind"] is None


def test_several_rewinds_between_polls_are_told_as_one(job):
    job.log(losses(2))
    older = job.checkpoint()
    job.log(losses(2, 4))
    newer = job.checkpoint()
    job.log(losses(4, 6))
    cursor = job.page()["cursor"]
    job.restart(newer)
    job.log(losses(4, 7), rank=1)
    job.restart(older)
    assert job.page(after=cursor)["rewind"] == {"attempt": 2, "iteration": 2}
    assert places(job.all_events()) == [(0, 0), (0, 1)]


def test_a_poller_that_is_catching_up_survives_another_rewind(job):
    job.log([*losses(10), Logged(4, name="late"), Logged(1, name="late")])
    keep = job.checkpoint()
    job.log([Logged(2, name="late")])
    poller = Poller(job, limit=2)
    poller.catch_up()
    job.restart(keep)
    assert poller.poll()["rewind"]["iteration"] == 2
    poller.poll()
    job.log(losses(10, 12))
    job.restart(keep)
    assert sorted(places(poller.catch_up())) == sorted(places(job.all_events()))


def test_the_version_changes_with_the_events_and_only_then(job):
    versions = [job.events.version(job.id)]
    job.log(losses(3))
    versions.append(job.events.version(job.id))
    cursor = job.page()["cursor"]
    job.restart(job.checkpoint())
    assert job.events.version(job.id) == versions[-1]
    assert job.page(after=cursor)["rewind"] is None
    job.restart(None)
    assert len({*versions, job.events.version(job.id)}) == 3


def test_an_export_has_every_visible_event_in_bounded_batches(job, monkeypatch):
    monkeypatch.setattr(events, "EXPORT_EVENTS", 4)
    job.log([*losses(9), Logged(9, math.nan, frame=Frame("batch", 1))])
    batches = list(job.events.export(job.id))
    assert [len(batch) for batch in batches] == [4, 4, 2]
    table = pa.Table.from_batches(batches)
    assert table["value"].to_pylist() == pytest.approx([*range(9), math.nan], nan_ok=True)
    assert json.loads(table["frame"][9].as_py()) == {
        "name": "batch",
        "iteration": 1,
        "parent": None,
    }

    export = job.events.export(job.id)
    next(export)
    job.restart(None)
    with pytest.raises(Conflict, match="restarted"):
        next(export)


def test_the_view_shows_visible_events_to_plain_sql(job):
    job.log(Logged(i, value, 2) for i, value in enumerate([1, math.nan, 3, math.inf, -math.inf]))
    keep = job.checkpoint()
    job.log(losses(5, 9))
    job.restart(keep)
    query = text("SELECT * FROM events WHERE job_id = :id ORDER BY number")
    with job.database.read() as connection:
        rows = connection.execute(query, {"id": job.id}).all()
    assert [row.value for row in rows] == [1, None, 3, None, None]
    assert [row.nonfinite for row in rows] == [None, "NaN", None, "Infinity", "-Infinity"]
    assert (rows[2].name, rows[2].operation, rows[2].iteration) == ("loss", "training", 2)
    assert "00.125" in str(rows[2].time)


def test_deleting_a_job_frees_its_rows_and_no_others(database_url, monkeypatch):
    monkeypatch.setattr(events, "SWEEP_EVENTS", 700)
    database = Database(database_url)
    upgrade(database)

    def fill():
        job = LoggingJob(database)
        for rank in (0, 1):
            job.log(losses(1000), rank)
        LogStore(database).append(job.id, 0, 0, [LogBatch(0, 0, ["line"])])
        job.restart((0, [900, 900]))
        return job

    def count_rows():
        with database.read() as connection:
            tables = metadata.tables.values()
            return {t.name: connection.scalar(select(func.count()).select_from(t)) for t in tables}

    kept = fill()
    before = count_rows()
    fill().delete()
    kept.events.sweep()
    assert count_rows() == before
    assert len(kept.all_events()) == 1800
    database.close()


def test_an_event_takes_at_most_64_bytes_of_sqlite(tmp_path):
    database = Database(f"sqlite:///{tmp_path}/db")
    upgrade(database)
    job = LoggingJob(database)
    values = np.random.default_rng(0).random(1000)
    for first in range(0, 50_000, 1000):
        for rank in (0, 1):
            iterations = np.arange(first, first + 1000) + 1_000_000
            job.events.append(job.id, 0, rank, [pack_losses(first, iterations, values)])
    database.close()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 64 * 100_000


def test_a_stalled_export_holds_little_memory(logging_job):
    iterations = np.arange(60_000)
    logging_job.events.append(logging_job.id, 0, 0, [pack_losses(0, iterations, iterations)])
    export = logging_job.events.export(logging_job.id)
    next(export)  # Loads PyArrow.
    tracemalloc.start()
    try:
        batch = next(export)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held + batch.nbytes < 2 * 2**20
