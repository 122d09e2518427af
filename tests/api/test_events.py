import csv
import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyarrow import parquet

from tests.support.api import at_once, serve_api, until
from tests.support.events import Logged
from trainshed_core.at import Operation
from trainshed_core.schemas.jobs import State
from trainshed_service.store.events import store as events


def test_events_are_filtered_and_paged(each_api):
    job = each_api.start(devices=2)
    job.log_losses([1.0, math.nan, -math.inf])
    job.log([Logged(2, 0.9, name="accuracy", operation=Operation.TRAINING_VALIDATION, epoch=1)], 1)

    def values(**query):
        page = each_api.http.get(f"{job.path}/events", params=query).json()
        return [event["value"] for event in page["events"]]

    assert values(name="loss") == values(rank=0) == [1.0, "NaN", "-Infinity"]
    assert values(operation="training_validation") == values(epoch=1) == [0.9]
    assert values(attempt=1) == []
    page = each_api.http.get(f"{job.path}/events?limit=3").json()
    assert page["more"]
    assert values(after=page["cursor"]) == values(cursor=page["cursor"]) == [0.9]


def test_logs_are_filtered_and_tailed(each_api):
    job = each_api.start(devices=2)
    job.print("a", "b")
    job.print("c", rank=1)

    def lines(query):
        return [
            line["text"] for line in each_api.http.get(f"{job.path}/logs?{query}").json()["lines"]
        ]

    assert (lines(""), lines("rank=1"), lines("tail=2")) == (["a", "b", "c"], ["c"], ["b", "c"])
    assert (lines("limit=1"), lines("attempt=1")) == (["a"], [])


@pytest.fixture
def long_poll(monkeypatch):
    """Begins a poll of 30 seconds, and gives its answer-to-be once it has found nothing."""

    def begin(api, path):
        looks = []
        store = api.store.logs if "/logs" in path else api.store.events
        page = store.page

        def counted(*arguments):
            looks.append(page(*arguments))
            return looks[-1]

        monkeypatch.setattr(store, "page", counted)
        answer = pool.submit(api.http.get, f"{path}&wait=30")
        until(lambda: looks)
        return lambda: answer.result(timeout=20).json(), looks

    with ThreadPoolExecutor() as pool:
        yield begin


def test_a_long_poll_waits_for_an_event_that_it_wants(api, long_poll):
    job = api.start()
    answer, looks = long_poll(api, f"{job.path}/events?name=wanted")
    job.log_losses([1.0])
    until(lambda: len(looks) > 1)
    job.log([Logged(0, 7.0, name="wanted")])
    assert [event["value"] for event in answer()["events"]] == [7.0]


def test_a_long_poll_of_logs_gives_only_what_follows_its_tail(api, long_poll):
    job = api.start()
    job.print("old")
    answer, _ = long_poll(api, f"{job.path}/logs?tail=0")
    job.print("new")
    assert [line["text"] for line in answer()["lines"]] == ["new"]


def test_a_long_poll_ends_when_its_job_does(api, long_poll):
    path = f"/v1/jobs/{api.submit()}"
    answer, _ = long_poll(api, f"{path}/events?limit=1")
    api.http.post(f"{path}/cancel")
    assert answer()["events"] == []


def test_a_long_poll_ends_at_a_rewind(api, long_poll):
    job = api.start()
    job.log_losses([1.0, 2.0])
    job.checkpoint(1)
    job.log_losses([3.0], first=2)
    cursor = api.http.get(f"{job.path}/events").json()["cursor"]
    answer, _ = long_poll(api, f"{job.path}/events?after={cursor}")
    job.end(State.QUEUED)
    api.start(job.id)
    assert answer()["rewind"] == {"attempt": 1, "iteration": 2}


def test_a_long_poll_ends_when_the_service_stops(tmp_path, long_poll):
    with serve_api(tmp_path) as api:
        answer, _ = long_poll(api, f"{api.start().path}/events?limit=1")
        api.call_on_loop(api.backend.changes.close)
        assert answer()["events"] == []


def test_a_long_poll_ends_at_its_time(api):
    assert api.http.get(f"{api.start().path}/events?wait=0.05").json()["events"] == []


def test_a_csv_export_keeps_numbers_exact_and_names_as_text(each_api):
    job = each_api.start()
    names = ["=1+1", "+x", "-x", "@x", "\tx", " =x", 'a,"b"\nc', "größe"]
    job.log([Logged(0, -1 / 3, name=name) for name in names])
    job.log_losses([math.nan, math.inf, -math.inf])
    response = each_api.http.get(f"{job.path}/events/export")
    rows = list(csv.DictReader(io.StringIO(response.text)))
    assert [row["name"] for row in rows[:8]] == ["'" + name for name in names[:6]] + names[6:]
    assert float(rows[0]["value"]) == -1 / 3
    assert [row["value"] for row in rows[8:]] == ["NaN", "Infinity", "-Infinity"]
    assert rows[0]["time"] == "2027-01-02T15:04:00.123Z"
    assert response.headers["content-disposition"] == f'attachment; filename="{job.id}-events.csv"'


@pytest.mark.parametrize("count", [0, 25])
def test_a_parquet_export_holds_every_batch(each_api, monkeypatch, count):
    monkeypatch.setattr(events, "EXPORT_EVENTS", 10)
    job = each_api.start()
    job.log([Logged(0, name="other"), *(Logged(i, i / 7) for i in range(count))])
    response = each_api.http.get(f"{job.path}/events/export?format=parquet&name=loss")
    table = parquet.read_table(io.BytesIO(response.content))
    assert table["value"].to_pylist() == [i / 7 for i in range(count)]


def test_many_exports_share_two_threads(api, monkeypatch):
    job, threads, build = api.start(), set(), events.to_record_batch
    job.log_losses([1.0] * 50)
    monkeypatch.setattr(events, "EXPORT_EVENTS", 10)
    monkeypatch.setattr(
        events, "to_record_batch", lambda rows: threads.add(threading.get_ident()) or build(rows)
    )
    exports = at_once([lambda: api.http.get(f"{job.path}/events/export").text] * 12)
    assert {text.count("\n") for text in exports} == {51}
    assert 1 <= len(threads) <= 2
