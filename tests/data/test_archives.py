import gzip
import io
import os
import stat
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from trainshed.archives import Limits, unpack
from trainshed.data.cache import cached
from trainshed.data.files import LocalFile
from trainshed_core.errors import JobError


def make_zip(path, members):
    """A member's value is its bytes or, for a link, the text of its target."""
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = (stat.S_IFLNK if isinstance(content, str) else stat.S_IFREG) << 16
            file.writestr(info, content, zipfile.ZIP_DEFLATED)


def make_tar(path, members):
    with tarfile.open(path, "w:gz") as file:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            file.addfile(info, io.BytesIO(content))


@pytest.fixture(params=[make_zip, make_tar])
def unpacked(request, tmp_path):
    def run(members, spoil=lambda content: content):
        path = tmp_path / "archive"
        request.param(path, members)
        path.write_bytes(spoil(path.read_bytes()))
        return unpack(LocalFile(path, "code"), Limits(bytes=2**20, files=5), tmp_path / "cache")

    return run


def files_in(folder):
    """But for the cache's own locks."""
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.name for path in files if not path.match("cache/*.making/lock"))


def test_files_and_links_to_them_become_plain_files(unpacked):
    folder = unpacked({"a/link": "../b/file", "./b/file": b"text", "c\\windows": b""})
    assert (folder / "a/link").read_bytes() == b"text"
    assert not (folder / "a/link").is_symlink()
    assert (folder / "c/windows").is_file()


@pytest.mark.parametrize(
    "members",
    [
        lambda outside: {"../../../out": b""},
        lambda outside: {"..\\..\\..\\out": b""},
        lambda outside: {f"{outside}/out": b""},
        lambda outside: {"link": str(outside), "link/out": b""},
        lambda outside: {"link": "../../../archive"},
    ],
)
def test_nothing_leads_outside_the_folder(unpacked, tmp_path, members):
    with pytest.raises(JobError, match="outside the archive's folder"):
        unpacked(members(tmp_path))
    assert files_in(tmp_path) == ["archive"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a": bytes(2**19), "b": bytes(2**19 + 1)}, "unpacks to more than the limit"),
        (dict.fromkeys("abcdef", b""), "more than the limit of 5 files"),
        ({"a": b"", "a/b": b""}, "cannot unpack"),
        ({"a": "nowhere"}, "not a file of the archive"),
    ],
)
def test_a_refused_archive_leaves_nothing_behind(unpacked, tmp_path, members, message):
    with pytest.raises(JobError, match=message):
        unpacked(members)
    assert files_in(tmp_path) == ["archive"]


def test_an_archive_cut_short_is_refused(unpacked):
    with pytest.raises(JobError, match="cannot unpack"):
        unpacked({"a": os.urandom(100_000)}, spoil=lambda content: content[:50_000])


def test_a_tar_that_ends_between_two_files_is_refused(tmp_path):
    make_tar(path := tmp_path / "archive", {"a": b"1", "b": b"2"})
    path.write_bytes(gzip.decompress(path.read_bytes())[: 2 * tarfile.BLOCKSIZE])
    with pytest.raises(JobError, match="cut short"):
        unpack(LocalFile(path, "code"), Limits(bytes=100, files=5), tmp_path / "cache")


def test_of_ranks_that_race_one_fills_the_entry_and_all_see_it_whole(tmp_path):
    fills, start = [], Barrier(4)

    def fill(folder):
        fills.append(folder)
        for index in range(50):
            (folder / str(index)).touch()

    def rank(_):
        start.wait()
        return len(files_in(cached(tmp_path, "test", "key", fill)))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rank, range(4))) == [50] * 4
    assert len(fills) == 1


def test_an_entry_is_one_folder_that_is_touched_when_used(tmp_path):
    entry = cached(tmp_path, "test", "key", lambda folder: None)
    assert entry.parent == tmp_path
    os.utime(entry, (0, 0))
    cached(tmp_path, "test", "key", pytest.fail)
    assert entry.stat().st_mtime > 0
