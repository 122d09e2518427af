"""No fault of the machine or of one job stops or drains the queue, however long it is."""

import asyncio
import errno
import shutil
import tempfile
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.api import CONFIG, raise_, until
from trainshed_core import machine
from trainshed_core.protocol import Failed, Finished
from trainshed_core.storage import Storage
from trainshed_service.errors import DiskFull
from trainshed_service.housekeeping import storage_probe
from trainshed_service.scheduler import disks, endings, inputs, ledger, policy, scheduler
from trainshed_service.store.attempts import AttemptStore

Usage = namedtuple("Usage", "total used free")


def fill(patch, folder, free=0):
    def usage(path):
        return Usage(2**40, 0, free if path == folder else 2**39)

    patch.setattr(shutil, "disk_usage", usage)


def write_protect(patch, folder):
    def refusing(*arguments, dir, **options):
        if dir == folder:
            raise OSError(errno.EROFS, "Read-only file system")
        return temporary_file(*arguments, dir=dir, **options)

    temporary_file, access = tempfile.TemporaryFile, machine.os.access
    patch.setattr(tempfile, "TemporaryFile", refusing)
    patch.setattr(machine.os, "access", lambda path, mode: path != folder and access(path, mode))


@pytest.mark.parametrize("folder", ["", "storage", "node"], ids=["database", "storage", "node"])
@pytest.mark.parametrize(("harm", "words"), [(fill, "is full"), (write_protect, "Read-only")])
def test_the_queue_is_held_while_a_disk_is_unfit(start_scheduler, tmp_path, folder, harm, words):
    (tmp_path / folder).mkdir(exist_ok=True)
    rig = start_scheduler(cpus=1)
    running = rig.submit(max_restarts=0)
    (rank,) = rig.ranks(running)
    with pytest.MonkeyPatch.context() as patch:
        harm(patch, tmp_path / folder)
        rank.send(Failed("SafetensorError: I/O error", retry=False))
        rig.wait(running, "queued", "the queue is held")
        queued = rig.submit()
        assert words in rig.wait(queued, "queued", "the queue is held").reason
        until(lambda: not rig.cluster.ready and words in rig.cluster.reason)

    rig.ranks(running, attempt=1)[0].send(Finished("done"))
    assert rig.wait(running, "succeeded").restarts == 0
    assert rig.wait(queued, "running").attempt == 0
    until(lambda: rig.cluster.ready)


@pytest.mark.parametrize("nodes", [None, {"a": 1}], ids=["embedded", "shared"])
@pytest.mark.parametrize(("free", "tries"), [(2**39, 2), (2**28, 4)], ids=["roomy", "tight"])
def test_a_job_that_never_fits_on_its_disk_fails(
    start_scheduler, monkeypatch, tmp_path, nodes, free, tries
):
    for name, value in {
        "MAX_FILLS": 2,
        "MAX_TIGHT_FILLS": 4,
        "MAX_EXCUSED_BACKOFF_SECONDS": 0,
    }.items():
        monkeypatch.setattr(endings, name, value)
    (tmp_path / "node").mkdir()
    fill(monkeypatch, tmp_path / "node", free)
    rig = start_scheduler(cpus=1, nodes=nodes)
    job_id = rig.submit()
    for attempt in range(tries):
        rig.ranks(job_id, attempt)[0].send(Failed("no room for big.bin", False, no_room=True))
    job = rig.wait(job_id, "failed", f"does not fit on its disk: it ran out of room {tries} times")
    assert (job.restarts, "big.bin" in job.error.message) == (0, True)


def test_reads_that_hang_for_good_do_not_stop_the_queue(start_scheduler, monkeypatch):
    monkeypatch.setattr(inputs, "STORAGE_SECONDS", 0.02)
    monkeypatch.setattr(inputs, "SLOWEST_FILES_PER_SECOND", 100)
    monkeypatch.setattr(endings, "MAX_EXCUSED_BACKOFF_SECONDS", 0)
    rig = start_scheduler(cpus=1)
    rig.loop.set_default_executor(ThreadPoolExecutor(2))
    hung, freed = [], threading.Event()
    monkeypatch.setattr(Storage, "read", lambda *_: hung.append(None) or freed.wait())
    (device,) = until(lambda: rig.ray.devices)
    device.gather = lambda wanted: asyncio.sleep(0, wanted)
    rig.store.uploads.add("0" * 64, 4, "a.npz")
    try:
        rig.submit(data=CONFIG["data"] | {"train": "upload:" + "0" * 64})
        until(lambda: len(hung) > 2)
        rig.wait(rig.submit(priority=1), "running")
    finally:
        freed.set()


def test_a_probe_that_hangs_for_good_does_not_hold_the_queue_for_good(start_scheduler, monkeypatch):
    monkeypatch.setattr(disks, "ANSWER_SECONDS", 0.1)
    monkeypatch.setattr(disks, "NEW_THREAD_SECONDS", 0)
    rig = start_scheduler(cpus=1)
    freed = threading.Event()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(disks, "disk_problem", lambda *_, **__: freed.wait() and None)
            until(lambda: "does not answer" in (rig.cluster.reason or ""))
        rig.wait(rig.submit(), "running")
    finally:
        freed.set()


def test_the_queue_is_held_while_the_storage_is_gone(start_scheduler, tmp_path):
    rig = start_scheduler()
    away = (tmp_path / "storage").rename(tmp_path / "away")
    until(lambda: "mount or restore" in (rig.cluster.reason or ""))
    job_id = rig.submit()
    rig.wait(job_id, "queued", "mount or restore")
    assert not (tmp_path / "storage").exists()
    away.rename(tmp_path / "storage")
    assert rig.wait(job_id, "running").attempt == 0


def test_a_storage_that_is_gone_is_neither_written_past_nor_taken_for_empty(tmp_path):
    url = str(tmp_path / "storage")
    storage = Storage(url, storage_probe(Storage(url)))
    (tmp_path / "storage").rename(tmp_path / "away")
    for call in (storage.names_in, storage.remove, lambda path: storage.take(Path(__file__), path)):
        with pytest.raises(OSError, match="mount or restore"):
            call("jobs/j1")


def test_a_node_with_a_full_disk_is_passed_over_until_it_has_room(start_scheduler, fake_ray):
    rig = start_scheduler(nodes={"a": 1, "b": 1})
    job_id = rig.submit(max_restarts=0)
    (before,) = rig.ranks(job_id)
    fake_ray.answers["_node_folder_problem"] = "the disk is full"
    before.send(Failed("RuntimeError: write failed", retry=True, traceback="..."))

    assert rig.ranks(job_id, attempt=1)[0].node != before.node
    other = rig.submit()
    rig.wait(other, "queued", "waiting for 1 cpu device")
    del fake_ray.answers["_node_folder_problem"]
    assert rig.ranks(other)[0].node == before.node


def test_a_database_that_takes_no_writes_is_not_ready(start_scheduler):
    rig = start_scheduler()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AttemptStore, "begin", raise_(DiskFull("the disk of secret-host is full")))
        job_id = rig.submit()
        until(lambda: rig.cluster.reason == "the database has no room; see the service's log")
    rig.wait(job_id, "running")


def breaking_for(job_name, rig, call):
    def broken(*arguments, **options):
        ids = [
            getattr(a, "job_id", a) for a in arguments if isinstance(a, str) or hasattr(a, "job_id")
        ]
        if rig.job(ids[0]).name == job_name:
            raise ZeroDivisionError("a bug")
        return call(*arguments, **options)

    return broken


@pytest.mark.parametrize("where", ["config", "begin", "Attempt", "scale_changes", "end"])
def test_an_unexpected_exception_fails_only_its_own_job(start_scheduler, monkeypatch, where):
    rig = start_scheduler()
    healthy = rig.submit()
    (rank,) = rig.ranks(healthy)
    if where != "config":
        owner = scheduler if where == "Attempt" else AttemptStore
        monkeypatch.setattr(owner, where, breaking_for("bad", rig, getattr(owner, where)))
    stored = {"devices": {"count": "many"}} if where == "config" else {}
    bad = rig.submit(name="bad", max_restarts=0, stored=stored)
    if where == "end":
        rig.ranks(bad)[0].send(Finished("done"))

    assert "Traceback" in rig.wait(bad, "failed").error.traceback
    rig.wait(rig.submit(), "running")
    rank.send(Finished("done"))
    assert rig.wait(healthy, "succeeded").attempt == 0


def test_places_follow_the_queue(start_scheduler):
    rig = start_scheduler(cpus=1)
    running, first, second = rig.submit(priority=1), rig.submit(), rig.submit()
    rig.wait(second, "queued", "number 2 in the queue")
    rig.store.jobs.update(second, priority=1)
    rig.wake(second)
    rig.wait(first, "queued", "number 2 in the queue")
    rig.ranks(running)[0].send(Finished("done"))
    rig.wait(second, "running")
    until(lambda: rig.job(first).reason == "waiting for 1 cpu device; number 1 in the queue")


def test_a_pass_neither_reads_nor_plans_nor_explains_the_whole_queue(start_scheduler, monkeypatch):
    rig = start_scheduler(cpus=1)
    jobs = [rig.submit() for _ in range(4 * policy.MAX_PLACE)]
    rig.wait(jobs[-1], "queued", f"at least {policy.MAX_PLACE} jobs are ahead")
    sizes = {"open_jobs": [], "explain": [], "plan": []}

    def measure(owner, name, size):
        def measured(*arguments):
            result = call(*arguments)
            sizes[name].append(size(arguments, result))
            return result

        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, measured)

    monkeypatch.setattr(ledger, "REREAD_SECONDS", 3600)
    rig.wake()
    rig.wait(rig.submit(), "queued", "jobs are ahead")
    measure(AttemptStore, "open_jobs", lambda _, rows: len(rows))
    measure(AttemptStore, "explain", lambda arguments, _: len(arguments[1]))
    measure(policy, "plan", lambda arguments, _: len(arguments[0]))
    for job_id in jobs[:3]:
        rig.ranks(job_id)[0].send(Finished("done"))
    rig.wait(jobs[3 + policy.MAX_PLACE], "queued", f"number {policy.MAX_PLACE} in the queue")

    assert max(sizes["open_jobs"]) <= 2
    assert max(sizes["explain"]) <= policy.MAX_PLACE + 1
    assert max(sizes["plan"]) <= policy.MAX_PLACE + 1
