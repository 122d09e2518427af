import hashlib

import pytest

from trainshed.device.node import tidy
from trainshed.device.workspace import Workspace
from trainshed_core.launch import Damaged, Input
from trainshed_core.protocol import FileInfo


def wanted(content, name="uploads/file"):
    return Input(FileInfo(name, len(content), hashlib.sha256(content).hexdigest()), "stored")


def send(workspace, content, as_if=None):
    for chunk in (content, b""):
        workspace.receive(wanted(as_if or content), chunk)


def test_a_file_is_sent_to_a_node_once(tmp_path):
    first = Workspace(tmp_path, "a", 0)
    assert first.gather([wanted(b"rows")], None) == [wanted(b"rows")]
    send(first, b"rows")
    first.leave()
    second = Workspace(tmp_path, "b", 0)
    assert second.gather([wanted(b"rows")], None) == []
    assert (second.root / "uploads/file").read_bytes() == b"rows"


def test_a_changed_file_is_refused_and_not_cached(tmp_path):
    with pytest.raises(Damaged, match="has changed"):
        send(Workspace(tmp_path, "a", 0), b"rews", as_if=b"rows")
    assert not list((tmp_path / "cache").iterdir())


def test_the_cache_drops_the_least_recently_used_and_attempts_keep_theirs(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINSHED_CACHE_BYTES", "8")
    workspace = Workspace(tmp_path, "a", 0)
    for content in (b"1111", b"2222", b"3333"):
        send(workspace, content)
    workspace.gather([wanted(b"2222", "second"), wanted(b"3333"), wanted(b"1111")], None)
    tidy(tmp_path)
    assert {path.read_bytes() for path in (tmp_path / "cache").iterdir()} == {b"1111", b"3333"}
    assert (workspace.root / "second").read_bytes() == b"2222"


def test_an_attempts_folder_goes_with_its_last_device(tmp_path):
    first, second = Workspace(tmp_path, "a", 0), Workspace(tmp_path, "a", 0)
    first.leave()
    assert (first.root / "work").exists()
    second.leave()
    assert not first.root.exists()


def test_only_paths_of_the_attempt_can_be_discarded(tmp_path):
    workspace = Workspace(tmp_path, "a", 0)
    workspace.discard(["work", "..", str(tmp_path / "cache"), "."])
    assert not (workspace.root / "work").exists()
    assert (workspace.root / "artifacts").exists()
    assert (tmp_path / "cache").exists()
