"""A node's folder, also where several machines share it and no lock reaches the others."""

import fcntl
import os
import subprocess
import sys
import time

import pytest

from trainshed.data import cache
from trainshed.device import node, workspace
from trainshed.device.workspace import Workspace


@pytest.fixture
def become(monkeypatch):
    """Makes this process one of another machine's."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)

    def become(host):
        for module in (node, workspace, cache):
            monkeypatch.setattr(module, "host_id", lambda: host)

    return become


def test_another_machines_attempt_is_removed_only_when_it_shows_no_life(tmp_path, become):
    become("first")
    theirs = Workspace(tmp_path, "a", 0)
    become("second")
    ours = Workspace(tmp_path, "a", 0)
    assert ours.root != theirs.root
    long_ago = (time.time() - node.ABANDONED_SECONDS - 1,) * 2
    os.utime(theirs.root, long_ago)
    theirs.hold.renew()
    ours.leave()
    assert list(tmp_path.glob("attempts/*")) == [theirs.root]

    os.utime(theirs.root, long_ago)
    node.tidy(tmp_path)
    assert not theirs.root.exists()


def test_the_attempt_of_a_killed_actor_is_removed_at_once(tmp_path):
    code = (
        "import os, pathlib, sys; from trainshed.device.workspace import Workspace;"
        "Workspace(pathlib.Path(sys.argv[1]), 'a', 0); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path])
    live = Workspace(tmp_path, "b", 0)
    assert len(list(tmp_path.glob("attempts/*"))) == 2
    node.tidy(tmp_path)
    assert list(tmp_path.glob("attempts/*")) == [live.root]


def test_two_machines_may_fill_one_cache_entry_at_once(tmp_path, become):
    def fill(folder):
        (folder / "head").touch()
        (folder / "tail").touch()

    def fill_slowly(folder):
        (folder / "head").touch()
        become("second")
        cache.cached(tmp_path, "kind", "key", fill)
        (folder / "tail").touch()

    become("first")
    entry = cache.cached(tmp_path, "kind", "key", fill_slowly)
    assert sorted(file.name for file in entry.iterdir()) == ["head", "tail"]
