import io
import os
import shutil
import tarfile
from pathlib import Path

from trainshed_client.packing import Parcel


def make(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def unpacked(folder):
    with tarfile.open(fileobj=io.BytesIO(b"".join(Parcel(Path(folder)).chunks()))) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def test_a_folder_is_packed_without_secrets_environments_and_caches(monkeypatch):
    kept = {"net.py": b"net", f"größe/{'n' * 200}.bin": os.urandom(2**20 + 1), "empty": b""}
    left_out = [".env", ".git/HEAD", "a/__pycache__/n.pyc", "env/pyvenv.cfg", "env/x.py", "h/token"]
    make(kept | dict.fromkeys(left_out, b"no"))
    monkeypatch.setenv("TRAINSHED_HOME", "h")
    assert unpacked(".") == kept


def test_equal_folders_give_equal_bytes():
    make({"one/b.py": b"b", "one/a/c.py": b"c"})
    shutil.copytree("one", "two")
    os.utime("two/b.py", (0, 0))
    Path("two/b.py").chmod(0o600)
    assert Parcel(Path("one")).sha256() == Parcel(Path("two")).sha256()


def test_links_are_followed_but_not_in_circles():
    make({"shared/a.png": b"a", "images/cat/b.png": b"b"})
    for link, target in {"dog": "../shared", "cat/up": "..", "self": ".", "gone": "no"}.items():
        Path("images", link).symlink_to(target)
    assert unpacked("images") == {"cat/b.png": b"b", "dog/a.png": b"a"}


def test_a_package_keeps_its_name():
    make({"nets/__init__.py": b""})
    assert unpacked("nets") == {"nets/__init__.py": b""}
