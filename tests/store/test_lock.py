import subprocess
import sys

import pytest

from trainshed_core.errors import CannotStart
from trainshed_service.store.database import Database
from trainshed_service.store.lock import ServiceLock

HOLD_AND_FORK = """
import os, sys
from trainshed_service.store.database import Database
from trainshed_service.store.lock import ServiceLock
lock = ServiceLock(Database(sys.argv[1]))
lock.acquire()
if os.fork() == 0:
    print("held", flush=True)
sys.stdin.read()
"""


def test_a_second_service_is_refused_until_the_first_lets_go(database_url):
    first, second = ServiceLock(Database(database_url), 0), ServiceLock(Database(database_url), 0)
    first.acquire()
    first.check()
    with pytest.raises(CannotStart, match="Another service already uses"):
        second.acquire()
    first.release()
    third = ServiceLock(Database(database_url))
    third.acquire()
    third.release()


def test_a_killed_service_frees_the_lock_though_its_child_lives(database_url):
    command = [sys.executable, "-c", HOLD_AND_FORK, database_url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as service:
        assert service.stdout.readline() == b"held\n"
        with pytest.raises(CannotStart):
            ServiceLock(Database(database_url), 0).acquire()
        service.kill()
        lock = ServiceLock(Database(database_url), 30)
        lock.acquire()
        lock.release()


def test_the_lock_is_taken_again_after_postgresql_restarts(postgres):
    url = postgres.create_database()
    lock, rival = ServiceLock(Database(url), 0), ServiceLock(Database(url), 0)
    lock.acquire()
    postgres.stop()
    try:
        lock.check()
        lock.check()
        with pytest.raises(CannotStart, match="Cannot reach"):
            rival.acquire()
    finally:
        postgres.start()
    lock.check()
    with pytest.raises(CannotStart, match="Another service"):
        rival.acquire()

    postgres.stop()
    postgres.start()
    rival.acquire()
    with pytest.raises(CannotStart, match="Another service"):
        lock.check()
    rival.release()
