"""What becomes of a job whose ranks fail, hang or are frozen."""

import asyncio
import threading
import time

import pytest

from tests.support.api import CONFIG, until
from trainshed_core.at import At
from trainshed_core.events import LogBatch
from trainshed_core.protocol import CheckpointPart, Failed, FileInfo, Finished, Progress, Suspended
from trainshed_service.errors import Unavailable
from trainshed_service.scheduler import attempt, inputs, loop, watchdog
from trainshed_service.store.database import Database

LIB = "/venv/lib/python3.12/site-packages"
LOST = "its work since the last checkpoint is lost"
SCRIPT = {"script": {"path": "train.py"}, "stall_timeout_seconds": None}
IN_LOOP = f'  File "{LIB}/trainshed/training/loop.py", line 9 in run'
WAITING = f'  File "{LIB}/torch/distributed/distributed_c10d.py", line 5 in all_reduce\n{IN_LOOP}'
IN_JOB_CODE = (
    '  File "/usr/lib/python3.12/threading.py", line 3 in wait\n'
    f'  File "/code/mine.py", line 7 in on_batch_end\n{IN_LOOP}'
)
WRITING = f'  File "{LIB}/trainshed/training/checkpoints/writer.py", line 2 in wait\n{IN_LOOP}'


def test_a_job_succeeds_once_all_ranks_have_and_frees_its_devices(start_scheduler):
    rig = start_scheduler()
    job_id = rig.submit(2)
    for rank in rig.ranks(job_id):
        rank.send(Finished("done"))
    assert rig.wait(job_id, "succeeded").reason == "done"
    until(lambda: [device.state for device in rig.cluster.devices] == ["idle", "idle"])


def test_the_traceback_of_a_failure_that_a_restart_got_past_is_kept(start_scheduler):
    rig = start_scheduler()
    job_id = rig.submit(2)
    traceback = 'Traceback (most recent call last):\n  File "mine.py", line 7\nValueError: once\n'
    first, second = rig.ranks(job_id)
    first.send(Failed("lost its peers", retry=True, echo=True))
    second.send(Failed("ValueError: once", retry=True, at=At(0, 1), traceback=traceback))
    for rank in rig.ranks(job_id, attempt=1):
        rank.send(Finished("done"))

    assert rig.wait(job_id, "succeeded").restarts == 1
    (failure,) = rig.failures(job_id)
    assert (failure.reason, failure.rank, failure.traceback) == ("ValueError: once", 1, traceback)
    logged = [line.text for line in rig.store.logs.page(job_id, rank=1, attempt=0).lines]
    assert logged == [*traceback.splitlines(), "Restarting after rank 1: ValueError: once"]


@pytest.mark.parametrize("hung", [0, 1, 2])
def test_a_stall_names_the_rank_that_the_others_wait_for(start_scheduler, hung):
    rig = start_scheduler(cpus=3)
    for number, device in enumerate(until(lambda: rig.ray.devices[2:] and rig.ray.devices)):
        device.stack_text = IN_JOB_CODE if number == hung else WAITING
    job_id = rig.submit(3, stall_timeout_seconds=0.2, max_restarts=0)

    error = rig.wait(job_id, "failed").error
    assert "no batch was finished for 0.2 s" in error.message
    assert error.traceback.count("all_reduce") == 2
    assert f"Rank {error.rank}:\n{IN_JOB_CODE}" in error.traceback


def test_no_rank_is_blamed_when_none_stands_out():
    assert watchdog.culprit([WAITING, WAITING], [7, 7]) is None
    assert watchdog.culprit([IN_JOB_CODE, IN_JOB_CODE, WAITING], [7, 7, 3]) is None
    assert watchdog.culprit([WAITING, ""], [7, 6]) == 1
    assert watchdog.culprit([""], [7]) == 0


def test_a_hung_job_makes_way_long_before_its_stall_timeout(start_scheduler, monkeypatch):
    monkeypatch.setattr(watchdog, "SUSPEND_SECONDS", 0.1)
    rig = start_scheduler(cpus=1)
    hung = rig.submit(max_restarts=0)
    (rank,) = rig.ranks(hung)
    rank.obeys, rank.stack_text = False, IN_JOB_CODE
    urgent = rig.submit(priority=1)

    rig.wait(urgent, "running")
    job = rig.wait(hung, "queued", f"preempted by job {urgent}")
    assert (job.restarts, LOST in job.reason) == (0, True)
    (failure,) = rig.failures(hung)
    assert "mine.py" in failure.traceback


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "UNLIMITED_SUSPEND_SECONDS", 0.1)
    monkeypatch.setattr(attempt, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(loop, "IDLE_PASS_SECONDS", 0.02)


def deaf_job(rig, stored):
    job_id = rig.submit(max_restarts=0, stored=stored)
    (rank,) = rig.ranks(job_id)
    rank.obeys = False
    until(lambda: rig.job(job_id).pausable)
    return job_id, rank


def pause(rig, job_id):
    rig.store.jobs.pause(job_id)
    rig.wake(job_id)


def let_polls_pass(rank, count=30):
    """Each takes a hundredth of a second or more."""
    polls, poll = [], rank.poll
    rank.poll = lambda *arguments: polls.append(None) or poll(*arguments)
    until(lambda: len(polls) >= count)


@pytest.mark.parametrize(
    "stored", [SCRIPT, {"stall_timeout_seconds": None}], ids=["script", "loop"]
)
def test_a_hung_job_without_a_stall_timeout_pauses_and_makes_way(
    start_scheduler, impatient, stored
):
    rig = start_scheduler(cpus=1)
    paused, _ = deaf_job(rig, stored)
    pause(rig, paused)
    assert LOST in rig.wait(paused, "paused").reason

    preempted, _ = deaf_job(rig, stored)
    rig.wait(rig.submit(priority=1), "running")
    assert rig.wait(preempted, "queued", LOST).restarts == 0


def test_a_script_that_prints_is_waited_for_and_both_owners_are_told(start_scheduler, impatient):
    rig = start_scheduler(cpus=1)
    job_id, rank = deaf_job(rig, SCRIPT)
    poll = rank.poll

    def printing(acknowledged, pace_seconds):
        if Suspended() not in rank._messages:
            rank.send(LogBatch(acknowledged, 0, ["still at work"]))
        return poll(acknowledged, pace_seconds)

    rank.poll = printing
    let_polls_pass(rank, 2)
    urgent = rig.submit(priority=1)
    assert LOST in rig.wait(job_id, "running", f"to make way for job {urgent}").reason
    rig.wait(urgent, "queued", f"job {job_id} makes way for it at its next checkpoint")
    let_polls_pass(rank)
    rig.loop.call_soon_threadsafe(rank.send, Suspended())
    assert LOST not in rig.wait(job_id, "queued").reason


def test_another_job_makes_way_for_a_script_that_asks_no_more(start_scheduler, monkeypatch):
    monkeypatch.setattr(attempt, "OVERDUE_SECONDS", 0.1)
    monkeypatch.setattr(loop, "IDLE_PASS_SECONDS", 0.02)
    rig = start_scheduler()
    other = rig.submit()
    rig.ranks(other)
    script, _ = deaf_job(rig, SCRIPT)
    urgent = rig.submit(priority=1)

    rig.wait(urgent, "running")
    assert LOST not in rig.wait(other, "queued", f"preempted by job {urgent}").reason
    assert (rig.job(script).state, rig.job(script).attempt) == ("running", 0)


def test_a_silent_script_is_left_alone_once_nobody_waits(start_scheduler, impatient, monkeypatch):
    monkeypatch.setattr(watchdog.Watchdog, "patience_seconds", 3600)
    rig = start_scheduler(cpus=1)
    job_id, rank = deaf_job(rig, SCRIPT)
    pause(rig, job_id)
    rig.wait(job_id, "running", "to pause; if it makes no progress for 3,600 s")
    rig.store.jobs.resume(job_id)
    rig.wait(job_id, "running", "it will queue again at its next checkpoint")
    monkeypatch.setattr(watchdog.Watchdog, "patience_seconds", 0)
    let_polls_pass(rank)
    assert (rig.job(job_id).attempt, rig.failures(job_id)) == (0, [])


def test_a_script_that_asked_in_an_earlier_attempt_gets_to_checkpoint(start_scheduler):
    rig = start_scheduler(cpus=1)
    job_id, rank = deaf_job(rig, SCRIPT)
    rank.progress = lambda _: rank.send(Progress(At(), None, None, suspendable=False))
    rank.send(Suspended())
    rig.ranks(job_id, attempt=1)
    pause(rig, job_id)
    assert rig.wait(job_id, "paused").reason == "paused by request"
    assert rank._messages[-1] == Suspended()


def test_a_script_stalls_although_one_of_its_ranks_has_finished(start_scheduler):
    rig = start_scheduler()
    _, quick = until(lambda: rig.ray.devices[1:] and rig.ray.devices)
    quick.progress = lambda _: quick.send(Finished("done"))
    job_id = rig.submit(2, max_restarts=0, stored=SCRIPT | {"stall_timeout_seconds": 0.2})
    rig.wait(job_id, "failed", "nothing was printed or logged")


@pytest.mark.parametrize(
    ("stored", "why"),
    [(SCRIPT, "has not called"), ({"operation": "inference"}, "so it starts over")],
    ids=["script", "inference"],
)
def test_a_stop_says_that_a_job_without_checkpoints_loses_its_work(start_scheduler, stored, why):
    rig = start_scheduler(cpus=1)
    (rank,) = until(lambda: rig.ray.devices)
    rank.progress = lambda _: rank.send(Progress(At(), None, None, stored is not SCRIPT))
    job_id = rig.submit(stored=stored)
    rig.ranks(job_id)
    rig.stop()
    assert until(lambda: rig.lost_work) == [job_id]
    assert why in rig.job(job_id).reason


def test_a_database_that_is_away_for_longer_than_the_stall_timeout_costs_no_restart(
    start_scheduler,
):
    rig = start_scheduler(cpus=1)
    (rank,) = until(lambda: rig.ray.devices)

    async def busy(acknowledged, _pace_seconds):
        await asyncio.sleep(0.01)
        rank.progress(acknowledged)
        return rank._messages[acknowledged:]

    rank.poll = busy
    job_id = rig.submit(stall_timeout_seconds=0.5)
    rig.ranks(job_id)
    refusals = []

    def refuse(_database):
        refusals.append(None)
        raise Unavailable("it is away")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Database, "write", refuse)
        until(lambda: len(refusals) > 2)  # Half a second lies between two tries.
    assert (rig.job(job_id).state, rig.failures(job_id)) == ("running", [])


def test_a_job_that_is_writing_its_checkpoint_is_not_taken_for_hung(start_scheduler, monkeypatch):
    monkeypatch.setattr(watchdog, "SUSPEND_SECONDS", 0.05)
    rig = start_scheduler(cpus=1)
    job_id = rig.submit()
    (rank,) = rig.ranks(job_id)
    asked = []

    async def stack():
        asked.append(True)
        return WRITING

    rank.obeys, rank.stack = False, stack
    rig.submit(priority=1)
    until(lambda: len(asked) > 3)
    assert (rig.job(job_id).state, rig.failures(job_id)) == ("running", [])


def test_a_freeze_of_the_whole_service_costs_no_restart(start_scheduler, monkeypatch):
    rig = start_scheduler()
    job_id = rig.submit(stall_timeout_seconds=60)
    (rank,) = rig.ranks(job_id)
    woken, clock = threading.Event(), time.monotonic

    def sleep_for_an_hour():
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600)
        rig.loop.call_later(0.1, woken.set)

    rig.loop.call_soon_threadsafe(sleep_for_an_hour)
    assert woken.wait(30)
    rank.send(Finished("done"))
    assert rig.wait(job_id, "succeeded").attempt == 0


def test_a_lost_actor_restarts_its_job_on_a_new_one(start_scheduler):
    rig = start_scheduler(cpus=1)
    job_id = rig.submit()
    (lost,) = rig.ranks(job_id)
    lost.dead = True
    assert rig.ranks(job_id, attempt=1) != [lost]
    assert "actor or node died" in rig.failures(job_id)[0].reason


def test_a_device_that_cannot_clear_up_is_replaced(start_scheduler, monkeypatch):
    monkeypatch.setattr(attempt, "LEAVE_SECONDS", 0.05)
    rig = start_scheduler(cpus=1)
    job_id = rig.submit()
    (stuck,) = rig.ranks(job_id)
    stuck.leave = rig.loop.create_future
    stuck.send(Finished("done"))
    rig.wait(job_id, "succeeded")
    assert rig.ranks(rig.submit()) != [stuck]


def test_a_stop_that_cannot_wait_for_a_checkpoint_says_that_work_is_lost(start_scheduler, caplog):
    rig = start_scheduler(stop_timeout_seconds=1)
    job_id = rig.submit()
    (rank,) = rig.ranks(job_id)
    storing = threading.Event()

    async def store_for_ever(_moves):
        storing.set()
        await asyncio.Future()

    rank.store = store_for_ever
    files = [FileInfo("model.safetensors", 1, "0" * 64)]
    rank.send(CheckpointPart(0, At(0, 390), 0, "/work/checkpoint-0", files, False, {}))
    assert storing.wait(30)
    rig.stop()
    rig.wait(job_id, "queued", "its checkpoint of iteration 390 was not stored in time")
    assert f"job {job_id} stored no checkpoint within the stop timeout" in caplog.text
    until(lambda: rig.lost_work == [job_id])


def test_a_start_on_storage_that_hangs_is_given_up_with_no_restart_spent(
    start_scheduler, monkeypatch
):
    monkeypatch.setattr(inputs, "STORAGE_SECONDS", 0.05)
    monkeypatch.setattr(inputs, "SLOWEST_FILES_PER_SECOND", 100)
    rig = start_scheduler(cpus=1)
    (device,) = until(lambda: rig.ray.devices)

    async def hang_once(_inputs):
        del device.gather
        await asyncio.Future()

    device.gather = hang_once
    rig.store.uploads.add("0" * 64, 4, "a.npz")
    job_id = rig.submit(data=CONFIG["data"] | {"train": "upload:" + "0" * 64}, max_restarts=0)
    assert rig.wait(job_id, "running").restarts == 0
    assert "check the storage" in rig.failures(job_id)[0].reason


def test_a_stop_reports_a_job_that_hangs_and_not_one_that_suspends(start_scheduler, monkeypatch):
    monkeypatch.setattr(watchdog, "SUSPEND_SECONDS", 0.1)
    rig = start_scheduler()
    hung, healthy = rig.submit(), rig.submit()
    (rank,), (other,) = rig.ranks(hung), rig.ranks(healthy)
    rank.obeys, rank.stack_text, other.stack_text = False, IN_JOB_CODE, WRITING
    rig.stop()
    assert until(lambda: rig.lost_work) == [hung]
