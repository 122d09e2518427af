import math
import queue
import threading

import numpy as np
import pytest
import torch

from trainshed.training import reporter as module
from trainshed.training.reporter import Reporter
from trainshed_core.at import At, Frame
from trainshed_core.errors import JobError
from trainshed_core.limits import MAX_SERIES


class SlowLink:
    def __init__(self):
        self.sent = queue.Queue()
        self.open = threading.Event()
        self.open.set()

    def send(self, message):
        self.open.wait()
        self.sent.put(message)


@pytest.fixture
def reporter():
    reporter = Reporter(SlowLink())
    yield reporter
    reporter.link.open.set()
    reporter.close()


def rows(reporter):
    reporter.flush()
    return np.concatenate([batch.rows for batch in reporter.link.sent.queue])


def test_an_event_is_sent_unasked_with_its_at(reporter):
    at = At(epoch=1, iteration=2, thread=3, frame=Frame("validation", 4))
    reporter.log("x", 0.5, 6, at)
    batch = reporter.link.sent.get(timeout=60)
    [row] = batch.rows
    assert (batch.series, batch.frames) == ([("x", at.operation)], [at.frame])
    fields = ("epoch", "iteration", "thread", "value", "weight")
    assert [row[field] for field in fields] == [1, 2, 3, 0.5, 6]


def test_values_are_taken_as_they_are_when_logged(reporter):
    tensor = torch.ones(1, requires_grad=True)
    for value in (tensor, np.float32(2), np.array([3]), True, math.inf):
        reporter.log("x", value, 1, At())
    tensor.data.zero_()
    assert rows(reporter)["value"].tolist() == [1, 2, 3, 1, math.inf]


@pytest.mark.parametrize(
    ("name", "value", "weight", "words"),
    [
        ("", 1, 1, "cannot name a series"),
        ("a\nb", 1, 1, "cannot name a series"),
        ("a\ud800", 1, 1, "cannot name a series"),
        ("a" * 201, 1, 1, "cannot name a series"),
        (["a"], 1, 1, "cannot name a series"),
        ("x", torch.zeros(2), 1, r"shape \(2,\)"),
        ("x", "1", 1, "must be one number"),
        ("x", None, 1, "must be one number"),
        ("x", 1, -1, "weight is -1"),
        ("x", 1, math.nan, "weight is nan"),
    ],
)
def test_bad_calls_are_refused(reporter, name, value, weight, words):
    with pytest.raises(JobError, match=words):
        reporter.log(name, value, weight, At())
    assert reporter.logged == 0


def test_the_number_of_series_is_limited(reporter):
    for index in range(MAX_SERIES):
        reporter.log(f"x{index}", 1, 1, At())
    with pytest.raises(JobError, match="10,000 series"):
        reporter.log("one more", 1, 1, At())


def test_logging_waits_for_a_stalled_link_and_drops_nothing(reporter, monkeypatch):
    monkeypatch.setattr(module, "MAX_BATCH", 10)
    reporter.link.open.clear()
    waiting, flush = threading.Event(), reporter.flush

    def watched_flush():
        if threading.current_thread() is logger:
            waiting.set()
        flush()

    logger = threading.Thread(target=lambda: [reporter.log("x", i, 1, At()) for i in range(100)])
    monkeypatch.setattr(reporter, "flush", watched_flush)
    logger.start()
    assert waiting.wait(60)
    assert reporter.logged < 100
    reporter.link.open.set()
    logger.join()
    assert rows(reporter)["value"].tolist() == list(range(100))
