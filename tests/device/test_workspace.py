import hashlib

import pytest

from trainshed.device.workspace import Workspace, tidy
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
    assert Workspace(tmp_path, "b", 0).gather([wanted(b"rows")], None) == []
    assert (tmp_path / "attempts/b-0/uploads/file").read_bytes() == b"rows"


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
    assert (tmp_path / "attempts/a-0/second").read_bytes() == b"2222"


def test_an_attempts_folder_goes_with_its_last_device(tmp_path):
    first, second = Workspace(tmp_path, "a", 0), Workspace(tmp_path, "a", 0)
    first.leave()
    assert (tmp_path / "attempts/a-0/work").exists()
    second.leave()
    assert not (tmp_path / "attempts/a-0").exists()


def test_artifacts_are_handed_over_when_they_change_and_links_never(tmp_path):
    workspace = Workspace(tmp_path, "a", 0)
    artifacts = tmp_path / "attempts/a-0/artifacts"
    (artifacts / "plots").mkdir()
    (artifacts / "plots/one.txt").write_text("1")
    (artifacts / "link").symlink_to(__file__)
    assert [file.name for file, _ in workspace.changed_artifacts()] == ["plots/one.txt"]
    assert workspace.changed_artifacts() == []
    (artifacts / "plots/one.txt").write_text("12")
    assert [file.size for file, _ in workspace.changed_artifacts()] == [2]
