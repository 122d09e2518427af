import os
import time
from pathlib import Path

import pytest

from trainshed.device import artifacts
from trainshed.device.artifacts import ArtifactFolder
from trainshed_core.errors import JobError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "artifacts/plots").mkdir(parents=True)
    return tmp_path / "artifacts"


def snapshot(folder, available=None):
    """The names in it, and the contents that were copied for it."""
    taker = ArtifactFolder(folder, folder.parent)
    taken = taker.describe(taker.copy(available))
    copied = sorted(Path(path).read_text() for path in taken.copies.values())
    return sorted(file.name for file in taken.files), copied


def write(file, text, seconds_ago=10):
    file.write_text(text)
    os.utime(file, (time.time() - seconds_ago,) * 2)


def test_only_changed_files_are_copied_and_links_never(folder):
    write(folder / "plots/one", "1")
    write(folder / "two", "2")
    (folder / "link").symlink_to(__file__)
    (folder / "linked").symlink_to(Path(__file__).parent)
    assert snapshot(folder) == (["plots/one", "two"], ["1", "2"])
    assert snapshot(folder) == (["plots/one", "two"], [])
    write(folder / "two", "3", seconds_ago=5)
    (folder / "plots/one").unlink()
    assert snapshot(folder) == (["two"], ["3"])
    assert snapshot(folder, available=set()) == (["two"], ["3"])


def test_a_file_that_was_away_for_a_snapshot_is_copied_again(folder):
    write(folder / "one", "1")
    snapshot(folder)
    away = (folder / "one").rename(folder.parent / "away")
    assert snapshot(folder) == ([], [])
    away.rename(folder / "one")
    assert snapshot(folder) == (["one"], ["1"])


def test_a_rewrite_within_one_tick_of_the_clock_is_seen(folder):
    tick = (time.time() + 100,) * 2
    for text in "12":
        (folder / "one").write_text(text)
        os.utime(folder / "one", tick)
        assert snapshot(folder) == (["one"], [text])


def test_a_snapshot_keeps_what_the_file_held_when_it_was_copied(folder):
    write(folder / "one", "before")
    taker = ArtifactFolder(folder, folder.parent)
    copies = taker.copy()
    (folder / "one").write_text("")
    taken = taker.describe(copies)
    assert Path(taken.copies[taken.files[0].sha256]).read_text() == "before"


def test_lines_in_the_buffer_of_an_open_file_count(folder):
    with (folder / "log").open("w") as log:
        log.write("a line\n")
        ArtifactFolder(folder, folder.parent).flush_open_files()
        assert snapshot(folder) == (["log"], ["a line\n"])


def test_too_many_files_are_refused(folder, monkeypatch):
    monkeypatch.setattr(artifacts, "MAX_ARTIFACTS", 1)
    write(folder / "one", "1")
    write(folder / "two", "2")
    with pytest.raises(JobError, match="may keep 1 artifacts"):
        snapshot(folder)
