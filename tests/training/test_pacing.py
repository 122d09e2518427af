"""How often the default takes checkpoints, on a clock of the test's own."""

from itertools import pairwise

import pytest

from tests.support.training_code import job, python
from trainshed import pacing


def taken_in(seconds, cost, monkeypatch, epoch_tenths=None):
    """The times of the regular checkpoints, and of all."""
    now, regular, every = 0.0, [], []
    monkeypatch.setattr(pacing, "monotonic", lambda: now)
    pace = pacing.Pacing(cost)
    for tenth in range(1, 10 * seconds):
        now = tenth / 10
        wanted = bool(epoch_tenths) and tenth % epoch_tenths == 0 and pace.allows_regular()
        if wanted or pace.is_time():
            regular += [] if pace.begin(wanted=wanted) else [now]
            every.append(now)
            pace.pay(cost)
    return regular, every


def test_cheap_checkpoints_come_every_few_seconds_and_one_a_minute_is_regular(monkeypatch):
    regular, every = taken_in(200, 0.001, monkeypatch)
    assert max(later - earlier for earlier, later in pairwise([0, *every])) < 2
    assert regular == pytest.approx([60, 120, 180], abs=5)


@pytest.mark.parametrize("cost", [0.05, 0.3, 5])
@pytest.mark.parametrize("epoch_tenths", [None, 7, 410])
def test_they_take_two_percent_of_the_time(monkeypatch, cost, epoch_tenths):
    _, every = taken_in(5000, cost, monkeypatch, epoch_tenths)
    assert 0.015 < len(every) * cost / 5000 < 0.0215


def test_interim_checkpoints_crowd_out_no_epochs_end(monkeypatch):
    regular, _ = taken_in(200, 0.3, monkeypatch, epoch_tenths=410)
    assert regular == [41, 82, 123, 164]


def without_waiting():
    pacing.INTERIM_SECONDS, pacing.MAX_SHARE_OF_TIME = 0, 1e9


def test_only_the_clocks_checkpoints_are_interim(run):
    config = job(data=python("classes", validation=0), epochs=1)
    saved = run(config, "shared", prepare=without_waiting).finished().checkpoints
    assert [(each.iteration, each.parts[0].interim) for each in saved] == [(1, True), (3, False)]
