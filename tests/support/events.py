"""Jobs that log made-up events straight into the stores, and what plain Python makes of them."""

import json
import math
import uuid
from collections import Counter, defaultdict
from contextlib import closing
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
from sqlalchemy import delete, insert, update

from trainshed_core.at import Frame, Operation
from trainshed_core.events import EVENT_ROW, EventBatch
from trainshed_service.store.database import Database
from trainshed_service.store.events.history import HistoryStore, latest_values
from trainshed_service.store.events.store import EventStore
from trainshed_service.store.migrate import upgrade
from trainshed_service.store.tables.jobs import jobs

START = 1_798_902_240_123  # 2027-01-02T15:04:00.123Z


class Logged(NamedTuple):
    iteration: int
    value: float = 1.0
    weight: float = 1.0
    name: str = "loss"
    operation: Operation = Operation.TRAINING
    epoch: int = 0
    frame: Frame | None = None


def pack(first, logged):
    """A batch of `Logged`, each timed a millisecond an iteration after `START`."""
    series = list(dict.fromkeys((event.name, event.operation) for event in logged))
    frames = list(dict.fromkeys(event.frame for event in logged))
    series_index = {key: index for index, key in enumerate(series)}
    rows = [
        (
            series_index[e.name, e.operation],
            frames.index(e.frame),
            *(e.epoch, e.iteration, 9640, START + e.iteration, e.value, e.weight),
        )
        for e in logged
    ]
    return EventBatch(first, series, frames, np.array(rows, EVENT_ROW).tobytes())


def pack_losses(first, iterations, values):
    """A batch of any size of the series `loss`, with a thousand iterations in an epoch."""
    rows = np.zeros(len(values), EVENT_ROW)
    rows["iteration"], rows["epoch"], rows["time"] = (
        iterations,
        iterations // 1000,
        START + iterations,
    )
    rows["value"], rows["weight"], rows["thread"] = values, 64, 1_234_567
    return EventBatch(first, [("loss", Operation.TRAINING)], [None], rows.tobytes())


class LoggingJob:
    """A running job's row, and a record of the events that should be visible."""

    def __init__(self, database):
        self.database = database
        self.events, self.history = EventStore(database), HistoryStore(database)
        self.id, self.attempt = uuid.uuid4().hex, 0
        self.sent = Counter()
        self.record = []  # (attempt, rank, position, Logged)
        row = {
            column.name: {str: "", bool: False, int: 0, float: 1.0}.get(column.type.python_type, {})
            for column in jobs.c
            if not column.nullable and not column.primary_key
        }
        with database.write() as connection:
            added = connection.execute(insert(jobs), {**row, "id": self.id, "state": "running"})
            self.key = added.inserted_primary_key.key

    def log(self, logged, rank=0):
        logged = list(logged)
        self.events.append(self.id, self.attempt, rank, [pack(self.sent[rank], logged)])
        self.record += [(self.attempt, rank, n, e) for n, e in enumerate(logged, self.sent[rank])]
        self.sent[rank] += len(logged)

    def checkpoint(self):
        return self.attempt, [self.sent[rank] for rank in range(max(self.sent, default=0) + 1)]

    def restart(self, keep):
        self.attempt, self.sent = self.attempt + 1, Counter()
        self.set(attempt=self.attempt)
        self.events.rewind(self.id, self.attempt, keep)
        kept, counts = keep or (-1, [])
        counts = Counter(dict(enumerate(counts)))
        self.record = [
            (attempt, rank, position, event)
            for attempt, rank, position, event in self.record
            if attempt < kept or (attempt == kept and position < counts[rank])
        ]

    def set(self, **columns):
        with self.database.write() as connection:
            connection.execute(update(jobs).where(jobs.c.key == self.key).values(columns))

    def delete(self):
        with self.database.write() as connection:
            connection.execute(delete(jobs).where(jobs.c.key == self.key))

    def page(self, **arguments):
        return json.loads(self.events.page(self.id, **arguments).json())

    def all_events(self, **filters):
        return Poller(self, **filters).catch_up()

    def latest(self):
        with self.database.read() as connection:
            return latest_values(connection, [self.key])[self.key]

    def expected_curve(self, name="loss", rank=None):
        """Each iteration's value and weight."""
        logged = defaultdict(list)
        for _, event_rank, _, event in self.record:
            if event.name == name and rank in (None, event_rank):
                logged[event.iteration].append((event.value, event.weight))
        return {i: (mean(logged[i]), sum(w for _, w in logged[i])) for i in sorted(logged)}


def mean(pairs):
    """The exact weighted mean of (value, weight), or the plain one if nothing has weight."""
    pairs = [pair for pair in pairs if pair[1] > 0] or [(value, 1) for value, _ in pairs]
    if not_finite := [value for value, _ in pairs if not math.isfinite(value)]:
        return sum(not_finite)
    if len(pairs) == 1:
        return pairs[0][0]
    total = sum(Fraction(value) * Fraction(weight) for value, weight in pairs)
    return float(total / sum(Fraction(weight) for _, weight in pairs))


class Poller:
    """A caller that follows the cursor and does as rewinds tell it."""

    def __init__(self, job, **arguments):
        self.job, self.arguments = job, arguments
        self.cursor, self.held = None, []

    def poll(self):
        page = self.job.page(after=self.cursor, **self.arguments)
        if rewind := page["rewind"]:
            self.held = [e for e in self.held if e["at"]["iteration"] < rewind["iteration"]]
        self.held += page["events"]
        self.cursor = page["cursor"]
        return page

    def catch_up(self):
        while self.poll()["more"]:
            pass
        return self.held


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def shared_database(request, tmp_path_factory):
    """One migrated database of each kind, for tests that keep to jobs of their own."""
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path_factory.mktemp('events')}/trainshed.db"
    else:
        url = request.getfixturevalue("postgres").create_database()
    with closing(Database(url)) as database:
        upgrade(database)
        yield database


@pytest.fixture
def logging_job(shared_database):
    return LoggingJob(shared_database)
