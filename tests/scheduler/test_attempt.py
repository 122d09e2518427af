"""What becomes of a job whose ranks fail, hang or are frozen."""

import asyncio
import threading
import time

import pytest

from tests.support.api import CONFIG, until
from trainshed_core.at import At
from trainshed_core.protocol import CheckpointPart, Failed, FileInfo, Finished
from trainshed_service.scheduler import attempt, inputs, watchdog

LIB = "/venv/lib/python3.12/site-packages"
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
    assert rig.wait(hung, "queued", f"preempted by job {urgent}").restarts == 0
    (failure,) = rig.failures(hung)
    assert "work since the last checkpoint is lost" in failure.reason
    assert "mine.py" in failure.traceback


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
