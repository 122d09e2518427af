"""A home folder on NFS, which the tests stand in for with a list of mounts and a boot id."""

import os
from contextlib import closing

import pytest

from tests.support.events import Logged, LoggingJob
from trainshed_client.address import Finder
from trainshed_client.errors import Unreachable
from trainshed_core import file_lock
from trainshed_core.errors import CannotStart
from trainshed_core.home import Home
from trainshed_service.store.database import Database
from trainshed_service.store.lock import ServiceLock
from trainshed_service.store.migrate import upgrade


@pytest.fixture
def mount_nfs(tmp_path, monkeypatch):
    def mount():
        device = tmp_path.stat().st_dev
        line = f"52 28 {os.major(device)}:{os.minor(device)} / /home rw shared:1 - nfs4 nas:/h rw\n"
        (tmp_path / "mounts").write_text(line)
        monkeypatch.setattr(file_lock, "MOUNTS", tmp_path / "mounts")
        monkeypatch.setattr(file_lock, "HEARTBEAT_SECONDS", 0.01)

    return mount


@pytest.fixture
def change_machine(tmp_path, monkeypatch):
    """Go on as another machine, which sees this one's locks only if `locks_reach`."""

    def change(locks_reach):
        (tmp_path / "boot_id").write_text("another\n")
        monkeypatch.setattr(file_lock, "BOOT_ID", tmp_path / "boot_id")
        if not locks_reach:
            monkeypatch.setattr("fcntl.flock", lambda *_: None)

    return change


def journal_mode(database):
    with database.read() as connection:
        return connection.exec_driver_sql("PRAGMA journal_mode").scalar()


def test_sqlite_gives_up_its_write_ahead_log_on_nfs(tmp_path, mount_nfs):
    with closing(Database(f"sqlite:///{tmp_path}/db")) as database:
        upgrade(database)
        assert journal_mode(database) == "wal"
    mount_nfs()
    with closing(Database(f"sqlite:///{tmp_path}/db")) as database:
        upgrade(database)
        job = LoggingJob(database)
        job.log([Logged(0)])
        assert len(job.all_events()) == 1
        assert journal_mode(database) == "delete"
        assert not (tmp_path / "db-shm").exists()


@pytest.mark.parametrize("locks_reach", [True, False])
def test_another_machine_is_kept_out_and_sends_no_token(
    locks_reach, tmp_path, mount_nfs, change_machine, monkeypatch
):
    mount_nfs()
    monkeypatch.setenv("TRAINSHED_HOME", str(tmp_path))
    monkeypatch.delenv("TRAINSHED_URL", raising=False)
    home, database = Home(tmp_path), Database(f"sqlite:///{tmp_path}/db")
    lock = ServiceLock(database)
    lock.acquire()
    with home.hold():
        home.url_file.write_text("http://127.0.0.1:8642")
        assert Finder().find().url == "http://127.0.0.1:8642"

        change_machine(locks_reach)
        named = f"Another service, on {os.uname().nodename},"
        with pytest.raises(CannotStart, match=named):
            ServiceLock(database, 0).acquire()
        with pytest.raises(CannotStart, match=named), home.hold():
            pass
        with pytest.raises(Unreachable):
            Finder().find()
    lock.check()
    lock.release()
    with home.hold():
        assert home.is_held() == locks_reach


def test_a_machine_that_stands_still_loses_the_lock_and_learns_of_it(
    tmp_path, mount_nfs, change_machine, monkeypatch
):
    database = Database(f"sqlite:///{tmp_path}/db")
    frozen, successor = ServiceLock(database), ServiceLock(database)
    frozen.acquire()  # Before the mount, so that it has no heartbeat.
    mount_nfs()
    change_machine(locks_reach=False)
    monkeypatch.setattr(file_lock, "EXPIRY_SECONDS", 0.05)
    successor.acquire()
    with pytest.raises(CannotStart, match="Another service"):
        frozen.check()
    frozen.release()
    assert (tmp_path / "db.lock.holder").exists()
    successor.release()
