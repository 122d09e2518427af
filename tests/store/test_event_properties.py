"""Random runs, with lagging ranks and restarts, against plain Python."""

import math
import random
from bisect import bisect_left
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.events import Logged, LoggingJob, Poller, mean
from trainshed_core.at import Operation
from trainshed_service.store.events import ingest

RANDOM_RUNS = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
ODD_VALUES = [math.nan, math.inf, -math.inf, 1.7e308, -1.7e308, 1e6, 5e-324]

steps = st.lists(
    st.one_of(
        st.tuples(st.just("train"), st.integers(1, 150)),
        st.tuples(st.just("train"), st.integers(1, 20)),
        st.tuples(st.just("deliver"), st.integers(0, 2)),
        st.tuples(st.just("checkpoint"), st.just(0)),
        st.tuples(st.just("restart"), st.integers(0, 2)),
    ),
    min_size=8,
    max_size=20,
)


class Run:
    """Ranks that log into buffers, which reach the store in any order."""

    def __init__(self, database, seed, stride):
        self.job, self.random, self.stride = LoggingJob(database), random.Random(seed), stride
        self.iteration, self.checkpoints = 0, []
        self.buffers = [[] for _ in range(self.random.randint(1, 3))]

    def train(self, count):
        for _ in range(count):
            for rank in range(len(self.buffers)):
                for _ in range(self.random.choice([0, 1, 1, 1, 1, 1, 2])):
                    self._log(rank, self.iteration, "loss")
                if self.random.random() < 0.03:
                    # Now and then a little behind, as an end hook is after a start hook.
                    self._log(rank, self.iteration - self.random.choice([0, 0, 40]), "sparse")
            self.iteration += self.stride
        self.deliver(self.random.randrange(3))

    def deliver(self, rank):
        rank %= len(self.buffers)
        while buffer := self.buffers[rank]:
            size = self.random.choice([3, 30, 1000])
            self.job.log(buffer[:size], rank)
            del buffer[:size]

    def checkpoint(self, _=0):
        for rank in range(len(self.buffers)):
            self.deliver(rank)
        self.checkpoints.append((self.iteration, self.job.checkpoint()))
        self._log(0, self.iteration - self.stride, "sparse")  # at the checkpoint's own iteration

    def restart(self, damaged):
        del self.checkpoints[max(len(self.checkpoints) - damaged // 2, 0) :]
        self.iteration, keep = self.checkpoints[-1] if self.checkpoints else (0, None)
        self.job.restart(keep)
        self.buffers = [[] for _ in range(self.random.randint(1, 3))]

    def _log(self, rank, iteration, name):
        odd = self.random.random() < 0.02
        value = self.random.choice(ODD_VALUES) if odd else self.random.uniform(-1, 3)
        weight = self.random.choice([0, 0.5, 1, 64])
        self.buffers[rank].append(Logged(iteration, value, weight, name, epoch=iteration // 50))


def check_history(job, name, rank, points, start, end):
    got = job.history.history(job.id, name, points=points, rank=rank, start=start, end=end)
    curve = {i: p for i, p in job.expected_curve(name, rank).items() if start <= i <= end}
    iterations = list(curve)
    assert len(got.iteration) <= points
    assert got.iteration[:1] == iterations[:1]
    assert set(got.iteration) <= set(iterations)
    if len(iterations) <= points:
        assert got.iteration == iterations
    edges = [*(bisect_left(iterations, first) for first in got.iteration), len(iterations)]
    for index, point in enumerate(got.rows()):
        inside = iterations[edges[index] : edges[index + 1]]
        assert inside[-1] - inside[0] < got.bucket
        finite = [curve[i] for i in inside if math.isfinite(curve[i][0])]
        assert point["nonfinite"] == len(inside) - len(finite)
        values = [value for value, _ in finite]
        drawn = [point["mean"], point["min"], point["max"]]
        if not finite:
            assert drawn == [None] * 3
            continue
        # Where huge values of both signs cancel, what is left is as coarse as they are.
        coarse = 1e295 if max(values) > 1e300 and min(values) < -1e300 else 1e-9
        assert drawn == pytest.approx([mean(finite), min(values), max(values)], 1e-9, coarse)


@RANDOM_RUNS
@given(steps, st.integers(0, 2**32), st.sampled_from([1, 1, 7, 1001]), st.sampled_from([8, 64]))
def test_buckets_equal_what_the_raw_events_give(shared_database, steps, seed, stride, pending):
    run = Run(shared_database, seed, stride)
    with patch.object(ingest, "PENDING_EVENTS", pending):
        for step, argument in [*steps, ("train", 100)]:
            getattr(run, step)(argument)
    choose, last = run.random, run.iteration
    for name in ("loss", "sparse"):
        for rank in (None, choose.randrange(3)):
            check_history(run.job, name, rank, choose.choice([1, 2, 5, 1000]), -100, 10**9)
            for _ in range(3):
                start, end = sorted(choose.randint(-5, last + 5) for _ in range(2))
                check_history(run.job, name, rank, choose.choice([1, 2, 3, 10, 40]), start, end)
        if curve := run.job.expected_curve(name):
            newest = pytest.approx(curve[max(curve)][0], nan_ok=True)
            assert run.job.latest()[Operation.TRAINING][name] == newest


def summary(attempt, rank, iteration, name, value):
    return attempt, rank, iteration, name, repr(float(value))


@RANDOM_RUNS
@given(steps, st.integers(0, 2**32), st.sampled_from([7, 40, 1000]))
def test_a_poller_ends_with_the_stored_events(shared_database, steps, seed, limit):
    run = Run(shared_database, seed, stride=1)
    wanted = {
        Poller(run.job, limit=limit * 3): lambda rank, event: True,
        Poller(run.job, limit=limit, name="sparse"): lambda rank, event: event.name == "sparse",
        Poller(run.job, limit=limit, rank=1, epoch=1): lambda rank, e: (rank, e.epoch) == (1, 1),
    }
    with patch.object(ingest, "PENDING_EVENTS", 24):
        for step, argument in steps:
            getattr(run, step)(argument)
            for poller in wanted:
                for _ in range(run.random.choice([0, 0, 1, 3])):
                    poller.poll()
    for poller, passes in wanted.items():
        held = [
            summary(e["attempt"], e["at"]["rank"], e["at"]["iteration"], e["name"], e["value"])
            for e in poller.catch_up()
        ]
        expected = [
            summary(attempt, rank, e.iteration, e.name, e.value)
            for attempt, rank, _, e in run.job.record
            if passes(rank, e)
        ]
        assert sorted(held) == sorted(expected)
