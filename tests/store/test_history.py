import math
import sys

import numpy as np
import pytest

from tests.support.events import Logged, LoggingJob, pack_losses
from trainshed_core.at import Operation
from trainshed_service.store.events import rollups
from trainshed_service.store.events.history import latest_values

TRAINING, VALIDATION = Operation.TRAINING, Operation.TRAINING_VALIDATION


@pytest.fixture
def job(logging_job):
    return logging_job


def test_the_jobs_curve_is_the_weighted_mean_over_ranks(job):
    job.log([Logged(0, 1, weight=3), Logged(1, 5)], rank=0)
    job.log([Logged(0, 5, weight=1)], rank=1)
    history = job.history.history(job.id)
    assert (history.iteration, history.bucket) == ([0, 1], 1)
    assert history.mean == history.min == history.max == [2, 5]
    assert history.time == ["2027-01-02T15:04:00.123Z", "2027-01-02T15:04:00.124Z"]
    assert job.history.history(job.id, rank=1).mean == [5]


@pytest.mark.parametrize(
    "query", [{"name": "x\0"}, {"rank": 10**30}, {"start": 10**30}, {"start": 2, "end": 1}]
)
def test_where_nothing_was_logged_there_are_no_points(job, query):
    job.log(Logged(iteration) for iteration in range(3))
    assert job.history.history(job.id, **query).rows() == []


def test_values_that_are_not_finite_are_counted_and_left_out(job):
    job.log(Logged(i, value) for i, value in enumerate([1, math.nan, 3, math.inf]))
    each, whole = (job.history.history(job.id, points=points) for points in (4, 1))
    assert (each.mean, each.nonfinite) == ([1, None, 3, None], [0, 1, 0, 1])
    assert (whole.mean, whole.min, whole.max, whole.nonfinite) == ([2], [1], [3], [2])


def test_huge_values_and_weights_do_not_overflow(job):
    huge = sys.float_info.max
    for rank in range(3):
        job.log((Logged(iteration, huge, weight=huge) for iteration in range(1000)), rank)
    history = job.history.history(job.id, points=3)
    assert set(history.mean) == {huge}
    assert job.latest() == {TRAINING: {"loss": huge}}


def test_an_event_without_weight_counts_only_among_its_like(job):
    job.log([Logged(0, math.nan, 0), Logged(0, 2, 1), Logged(1, 1, 0), Logged(1, 2, 0)])
    assert job.history.history(job.id).mean == [2, 1.5]


def test_a_long_run_keeps_its_spikes_and_is_read_from_rollups(job, monkeypatch):
    values = np.random.default_rng(0).random(70_100)
    values[[12_345, 65_536]] = 50, -50
    for first in range(0, len(values), 10_000):
        part = values[first : first + 10_000]
        job.events.append(job.id, 0, 0, [pack_losses(first, first + np.arange(len(part)), part)])

    fetched, fetch = [], rollups.fetch_records
    monkeypatch.setattr(
        rollups, "fetch_records", lambda *a: fetched.append(fetch(*a)) or fetched[-1]
    )
    for points, start, end in [(1000, 0, 70_099), (1, 0, 70_099), (7, 4095, 65_537), (100, 5, 999)]:
        fetched.clear()
        history = job.history.history(job.id, points=points, start=start, end=end)
        assert points // 2 <= len(history.iteration) <= points
        parts = np.split(values[: end + 1], history.iteration)[1:]
        assert history.iteration[0] == start
        assert history.mean == pytest.approx([part.mean() for part in parts])
        assert history.min == [part.min() for part in parts]
        assert history.max == [part.max() for part in parts]
        assert sum(map(len, fetched)) < 200


def test_a_lone_ranks_curve_stays_its_own_when_another_joins(job):
    job.log(Logged(iteration, 1) for iteration in range(1000))
    job.log((Logged(iteration, 3) for iteration in range(10)), rank=1)
    assert job.history.history(job.id, points=1, rank=0).mean == [1]
    assert job.history.history(job.id, points=1).max == [2]


def test_a_sparse_series_keeps_each_of_its_iterations(job):
    job.log(Logged(iteration, iteration) for iteration in [*range(500), 10**12])
    assert job.history.history(job.id, points=501).iteration == [*range(500), 10**12]


def test_a_superseded_spike_leaves_the_rollups(job):
    job.log(Logged(iteration, 1) for iteration in range(1000))
    keep = job.checkpoint()
    job.log([Logged(500, 99), *(Logged(iteration, 99) for iteration in range(1000, 2000))])
    assert job.history.history(job.id, points=1).max == [99]
    job.restart(keep)
    history = job.history.history(job.id, points=1)
    assert (history.mean, history.max) == ([1], [1])


def test_summaries_follow_a_restart(job):
    def epoch(number, loss):
        last = 2 * number + 1
        return [
            Logged(last - 1, 9, epoch=number),
            Logged(last - 1, 9, name="accuracy", operation=VALIDATION, epoch=number),
            Logged(last, 8 + loss, epoch=number),
            Logged(last, loss / 10, name="accuracy", operation=VALIDATION, epoch=number),
            Logged(last, loss, name="epoch_loss", epoch=number),
        ]

    def epochs():
        found = job.history.epochs(job.id).epochs
        return [(e.epoch, e.training, e.training_validation) for e in found]

    assert (epochs(), job.latest(), job.history.series(job.id).series) == ([], {}, [])
    job.log(epoch(0, 2))
    keep = job.checkpoint()
    job.log([*epoch(1, 1), Logged(3, name="late", epoch=1)])
    job.log([Logged(3, 11, epoch=1)], rank=1)
    first = (0, {"loss": 2}, {"accuracy": 0.2})
    assert epochs() == [first, (1, {"loss": 1}, {"accuracy": 0.1})]
    assert job.latest()[TRAINING] == {"loss": 10, "epoch_loss": 1, "late": 1}

    job.restart(keep)
    assert epochs() == [first]
    assert job.latest() == {TRAINING: {"loss": 10, "epoch_loss": 2}, VALIDATION: {"accuracy": 0.2}}
    assert [tuple(s.model_dump().values()) for s in job.history.series(job.id).series] == [
        ("accuracy", VALIDATION, [0], 2, 0, 1),
        ("epoch_loss", TRAINING, [0], 1, 1, 1),
        ("loss", TRAINING, [0], 2, 0, 1),
    ]


def test_latest_values_of_several_jobs_keep_what_is_not_finite(job):
    other, idle = LoggingJob(job.database), LoggingJob(job.database)
    job.log([Logged(0, 1), Logged(1, math.nan)])
    other.log([Logged(0, -math.inf)])
    with job.database.read() as connection:
        latest = latest_values(connection, [job.key, other.key, idle.key])
        assert latest_values(connection, []) == {}
    assert math.isnan(latest[job.key][TRAINING]["loss"])
    assert (latest[other.key], latest[idle.key]) == ({TRAINING: {"loss": -math.inf}}, {})


def test_curves_of_several_widths_share_one_reading_until_an_event_comes(job, monkeypatch):
    reads, read = [], rollups.Curves.read
    monkeypatch.setattr(rollups.Curves, "read", lambda *given: reads.append(1) or read(*given))
    job.log([Logged(iteration, iteration) for iteration in range(4)])
    assert job.history.history(job.id, points=4).mean == [0, 1, 2, 3]
    assert job.history.history(job.id, points=2).mean == [0.5, 2.5]
    assert len(reads) == 1
    job.log([Logged(3, 5)])
    assert job.history.history(job.id, points=4).mean == [0, 1, 2, 4]
