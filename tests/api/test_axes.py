import numpy as np
import pytest

from tests.support import events
from tests.support.api import SCRIPT
from tests.support.events import Logged
from trainshed_core.schemas.jobs import State


def axis(api, job, unit):
    answer = api.http.get(f"{job.path}/axis", params={"unit": unit}).json()
    return dict(zip(answer["iteration"], answer["value"], strict=True))


def test_epochs_end_where_their_loss_is_logged_and_a_cut_one_is_left_out(each_api):
    job = each_api.start(each_api.submit(epochs=None, iterations=25))
    assert axis(each_api, job, "epochs") == {}
    job.log(Logged(end, name="epoch_loss", epoch=n) for n, end in enumerate([9, 19, 24]))
    assert axis(each_api, job, "epochs") == {-1: 0, 9: 1, 19: 2}


def test_the_first_epochs_length_follows_from_the_jobs(api):
    job = api.start(api.submit(epochs=4))
    job.progress(3, total=40)
    assert axis(api, job, "epochs") == {-1: 0, 39: 4}


def test_a_script_has_the_epochs_that_it_logs_and_no_samples(api):
    job = api.start(api.submit(**SCRIPT))
    job.log(Logged(i, name="error") for i in range(5))
    assert axis(api, job, "epochs") == axis(api, job, "samples") == {}
    job.log(Logged(i, name="error", epoch=i // 5) for i in range(5, 12))
    assert axis(api, job, "epochs") == {-1: 0, 4: 1, 9: 2}


def test_a_script_may_count_its_epochs_from_1(api):
    job = api.start(api.submit(**SCRIPT))
    job.log(Logged(i, name="error", epoch=1 + i // 5) for i in range(10))
    assert axis(api, job, "epochs") == {-1: 0, 4: 1, 9: 2}


def test_samples_count_short_batches_as_they_are(each_api):
    job = each_api.start(each_api.submit(batch_size=64))
    assert axis(each_api, job, "samples") == {-1: 0, 0: 64}
    # An epoch is 100 rows in two updates, and takes half a second.
    job.log(Logged(2 * n + 1, 200, 0.5, "samples_per_second") for n in range(3000))
    knots = axis(each_api, job, "samples")
    assert len(knots) < 1000
    assert list(knots.values()) == pytest.approx([50 * (i + 1) for i in knots])


def test_seconds_leave_out_pauses_and_superseded_work(each_api, monkeypatch):
    first = each_api.start()
    first.log_losses([1.0] * 5000)  # An update takes a millisecond.
    first.checkpoint(4999)
    first.log_losses([1.0] * 500, first=5000)
    first.end(State.QUEUED)
    monkeypatch.setattr(events, "START", events.START + 3_600_000)
    each_api.start(first.id).log_losses([1.0] * 3000, first=5000)
    knots = axis(each_api, first, "seconds")
    seconds = np.interp([0, 2500, 4999, 7999], list(knots), list(knots.values()))
    assert seconds == pytest.approx([0, 2.5, 5, 8], abs=0.003)
