import msgspec
import pytest

from tests.support.events import START
from trainshed_core.events import LogBatch
from trainshed_service.errors import Invalid, Superseded
from trainshed_service.store import logs
from trainshed_service.store.logs import LogStore


class Output:
    def __init__(self, job):
        self.job, self.store = job, LogStore(job.database)

    def write(self, *spans, rank=0):
        batches = [LogBatch(a, START, [f"{rank}:{n}" for n in range(a, b)]) for a, b in spans]
        self.store.append(self.job.id, self.job.attempt, rank, batches)

    def page(self, **arguments):
        return self.store.page(self.job.id, **arguments)

    def texts(self, **arguments):
        page = self.page(**arguments)
        texts = [line.text for line in page.lines]
        return texts + (self.texts(**arguments | {"after": page.cursor}) if page.more else [])


@pytest.fixture
def output(logging_job):
    return Output(logging_job)


def test_a_line_is_cleaned_of_what_sql_cannot_hold(output):
    output.store.append(output.job.id, 0, 2, [LogBatch(0, START, ["a\0b\udc80 \x1b[1m\\u0000 é"])])
    assert msgspec.to_builtins(output.page().lines[0]) == {
        "time": "2027-01-02T15:04:00.123Z",
        "attempt": 0,
        "rank": 2,
        "text": "a\ufffdb\ufffd \x1b[1m\\u0000 é",
    }


def test_repeated_and_regrouped_lines_are_stored_once(output):
    for spans in ([(0, 3)], [(0, 3)], [(0, 2), (2, 500), (499, 501)], [(5, 6)], [(0, 2500)]):
        output.write(*spans)
    assert output.texts(limit=333) == output.texts(limit=5000) == [f"0:{n}" for n in range(2500)]


def test_a_cursor_follows_new_lines(output):
    empty, version = output.page(), output.store.version(output.job.id)
    output.write((0, 2))
    page = output.page(after=empty.cursor, limit=2)
    assert (len(page.lines), page.more) == (2, False)
    assert output.store.version(output.job.id) != version
    output.write((2, 3))
    assert output.texts(after=page.cursor, tail=100) == ["0:2"]
    for cursor in ("x", output.job.page()["cursor"], f"l{output.job.key}.4"):
        with pytest.raises(Invalid):
            output.page(after=cursor)


def test_filters_and_tails(output):
    for first in range(0, 60, 3):
        output.write((first, first + 3), rank=0)
        output.write((first, first + 3), rank=1)
    output.job.restart(None)
    output.write((0, 1), rank=1)
    assert output.texts(tail=2) == ["1:59", "1:0"]
    assert output.texts(tail=40, rank=0) == [f"0:{n}" for n in range(20, 60)]
    assert output.texts(tail=1000, attempt=1) == ["1:0"]
    assert len(output.texts(rank=1, attempt=0)) == 60
    assert output.texts(tail=0) == output.texts(rank=10**30) == []


def test_a_lost_attempt_writes_nothing(output):
    output.job.set(attempt=1)
    with pytest.raises(Superseded):
        output.write((0, 1))
    assert output.texts() == []


def test_past_the_cap_the_oldest_lines_go(output, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 100 * logs.LINE_BYTES)
    cursor = output.page().cursor
    for first in range(0, 300, 10):
        output.write((first, first + 10))
    output.write((0, 10))
    dropped = output.page().dropped
    assert 190 <= dropped <= 220
    assert output.texts(after=cursor) == [f"0:{n}" for n in range(dropped, 300)]


def test_a_page_of_long_lines_ends_early(output, monkeypatch):
    monkeypatch.setattr(logs, "MAX_PAGE_BYTES", 10)
    output.write((0, 9))
    assert len(output.page().lines) == 4
    assert len(output.texts()) == 9
