from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

from trainshed_client import TrainshedError
from trainshed_client.artifact_paths import local_path, paths_inside
from trainshed_client.draft import Draft


@pytest.mark.parametrize(
    ("name", "on_windows"),
    [
        ("plots/größe 1.png", r"plots\größe 1.png"),
        ("loss:0.5?.png", "loss%3A0.5%3F.png"),
        (r"..\..\up", "..%5C..%5Cup"),
        ("C:/Windows/a", r"C%3A\Windows\a"),
        ("logs/nul.txt", r"logs\%6Eul.txt"),
        ("AUX/console.txt", r"%41UX\console.txt"),
        ("dots./space ", r"dots%2E\space%20"),
    ],
)
def test_an_artifact_gets_a_name_that_windows_allows(name, on_windows):
    assert str(local_path(PureWindowsPath(r"D:\out"), name)) == rf"D:\out\{on_windows}"
    assert str(local_path(PurePosixPath("/out"), name)) == f"/out/{name}"


def test_two_artifacts_never_share_a_file():
    with pytest.raises(TrainshedError, match="would be one file"):
        paths_inside(Path("out"), ["plots/a", "plots//a"])


def test_a_windows_path_in_a_config_means_what_it_does_elsewhere():
    Path("data").mkdir()
    Path("data/a.npz").write_bytes(b"rows")
    data = {"train": PureWindowsPath(r"data\a.npz"), "validation": PureWindowsPath("/srv/b.npz")}
    found = Draft.of({"data": {"type": "npz", **data}}).values["data"]
    assert found["train"].path == Path("data/a.npz").absolute()
    assert found["validation"] == "/srv/b.npz"
